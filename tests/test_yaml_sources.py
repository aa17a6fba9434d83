"""Reading YAML files: durations, limits, and the configs that ship in the package."""

import shutil
import subprocess
import sys
import zipfile
from datetime import timedelta
from pathlib import Path

import pytest

from neuralkg_sf import UserError
from neuralkg_sf.config.sources import read_yaml
from neuralkg_sf.training.options import resolve_options

ROOT = Path(__file__).parent.parent


def make_alias_chain(length, template):
    lines = [f"a{i}: &a{i} {template.replace('*', f'*a{i - 1}')}" for i in range(1, length)]
    return "\n".join(["a0: &a0 {x: 1}", *lines])


@pytest.mark.parametrize(
    ("text", "expected"),
    [("10:00:00:00", timedelta(days=10)), ("1:02:03:04", timedelta(1, 7384))],
)
def test_read_yaml_keeps_an_unquoted_duration(tmp_path, text, expected):
    (tmp_path / "a.yaml").write_text(f"max_time: {text}\nseed: 12")
    config = resolve_options(read_yaml(tmp_path / "a.yaml"))
    assert (config.trainer.max_time, config.trainer.seed) == (expected, 12)


INVALID_DOCUMENTS = {
    "bytes": ("# " + "x" * 2**20, "limit of 1,048,576 bytes"),
    "depth": ("lr: " + "[" * 5000 + "]" * 5000, "limit of 50 levels"),
    "aliases": (make_alias_chain(12, "[*, *, *, *, *, *, *, *]"), "limit of 100,000 values"),
    "merge keys": (make_alias_chain(12, "{<<: [*, *, *, *, *, *]}"), "limit of 100,000 values"),
    "aliased text": (f"a: &a {'x' * 10**4}\nb: [{'*a, ' * 200}]", "limit of 1,048,576 bytes"),
    "aliased depth": (make_alias_chain(20, "[[[[*]]]]"), "limit of 50 levels"),
    "cycle": ("a: &a [*a]", "limit of 50 levels"),
    "date": ("seed: 2024-13-01", "not valid YAML: month"),
    "syntax": ("a: 1\nb: [", "not valid YAML.* line 2"),
}


@pytest.mark.parametrize(("text", "message"), INVALID_DOCUMENTS.values(), ids=INVALID_DOCUMENTS)
def test_read_yaml_rejects_an_invalid_document(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        read_yaml(tmp_path / "a.yaml")


def test_read_yaml_prefers_a_local_config_to_the_shipped_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert read_yaml("config/demo/NBFNet.yaml")["dataset_name"] == "demo"
    (tmp_path / "config/demo").mkdir(parents=True)
    (tmp_path / "config/demo/NBFNet.yaml").write_text("seed: 1")
    assert read_yaml("./config/demo/NBFNet.yaml") == {"seed": 1}
    with pytest.raises(UserError, match="Cannot read config/missing.yaml"):
        read_yaml("config/missing.yaml")


def test_wheel_contains_and_finds_the_shipped_configs(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("neuralkg_sf", "config"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    shutil.rmtree(source)
    shipped = list(site.glob("neuralkg_sf/shipped_config/**/*.yaml"))
    assert len(shipped) == len(list(ROOT.glob("config/**/*.yaml")))
    script = (
        "from neuralkg_sf.config import sources\n"
        "print(sources.__file__, sources.read_yaml('config/WN18RR/RGCN.yaml')['model_name'])"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=site, text=True)
    assert output.strip() == f"{site / 'neuralkg_sf/config/sources.py'} RGCN"
