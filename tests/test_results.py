"""Recording of measured runs, and the pages that are generated from the records."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from document_results import render_pages
from markdown_pages import ROOT
from published.records import RecordStore, read_records, resolve_non_default_options
from published.studies import StudyResults

import neuralkg_sf
from neuralkg_sf.config.sources import read_yaml
from neuralkg_sf.experiments.study_file import read_study
from neuralkg_sf.training.options import resolve_options

STUDY = """
options: {dataset_name: demo, model_name: CompGCN, emb_dim: 8, max_steps: 2}
grids: [{method: [base, sf], seed: [1]}]
"""


def test_generated_pages_are_up_to_date(monkeypatch):
    monkeypatch.chdir(ROOT)
    for path, expected in render_pages(RecordStore(ROOT / "results")).items():
        assert path.read_text("utf-8") == expected


@pytest.mark.parametrize("path", sorted(ROOT.glob("results/*.jsonl")), ids=lambda path: path.stem)
def test_every_record_belongs_to_its_study(monkeypatch, path):
    monkeypatch.chdir(ROOT)
    runs = read_study(f"config/studies/{path.stem}.yaml", {}).runs.values()
    expected = [resolve_non_default_options(*sources) for sources in runs]
    assert [record for record in read_records(path) if record["options"] not in expected] == []


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("config/[WF]*/*.yaml")), ids=lambda path: str(path.relative_to(ROOT))
)
def test_non_default_options_reproduce_config(path):
    options = read_yaml(path)
    assert resolve_options(resolve_non_default_options(options)) == resolve_options(options)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Make the working directory a git checkout with a copy of the scripts."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "scripts", "scripts")
    for directory in ("results", "config/studies"):
        Path(directory).mkdir(parents=True)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in ("init -q", "commit -q --allow-empty --no-gpg-sign -m Start"):
        subprocess.run([*git, *arguments.split()], check=True)


def test_measure_records_each_run_once_under_its_options(checkout):
    (study_path := Path("config/studies/small.yaml")).write_text(STUDY)
    for flags in (["--only", "sf"], []):
        subprocess.run([sys.executable, "scripts/measure.py", study_path, *flags], check=True)
    store = RecordStore(Path("results"))
    sf_record, base_record = store.records
    assert (base_record["options"]["method"], len(sf_record["open_gates"])) == ("base", 3)
    run = neuralkg_sf.load(next(Path("output/measured").glob("method=sf*")))
    assert sf_record["metrics"]["Test|mrr"] == pytest.approx(run.metrics["Test|mrr"], abs=1e-5)
    study_path.write_text(STUDY.replace("[1]", "[1, 2]"))
    provenance = StudyResults.from_records("small", store).format_provenance()
    assert "2 of 4 runs recorded; seed 1;" in provenance


def test_measure_ensemble_records_its_members_and_metrics(checkout):
    names = ["DistMult", "RGCN"]
    for name in names:
        Path(name).write_text(f"{{dataset_name: demo, model_name: {name}, max_steps: 20}}")
    command = [sys.executable, "scripts/measure_ensemble.py", *names, "--results=out.jsonl"]
    subprocess.run(command, check=True)
    (record,) = read_records(Path("out.jsonl"))
    assert [member["options"]["model_name"] for member in record["members"]] == names
    expected = neuralkg_sf.ensemble(sorted(Path("output/members").iterdir()), "expected")
    assert record["metrics"]["Test|mrr"] == pytest.approx(expected.metrics["Test|mrr"], abs=1e-5)


def test_noisy_training_replaces_triples_and_trains_edge_gate():
    """In a subprocess, because the script registers a model."""
    program = """
from neuralkg_sf.data.demo import build_demo_dataset
from noisy_training import METHODS, corrupt_training_triples, measure

clean = build_demo_dataset()
noisy = corrupt_training_triples(clean, 0.3, 1)
assert (~clean.known.contains(*noisy.train.T)).sum() == round(0.3 * len(clean.train))
assert (noisy.train != clean.train).sum(1).max() == 1 and noisy.test.equal(clean.test)
options = {"model_name": "RGCN", "emb_dim": 8, "max_steps": 3}
names = ("base", "edge gate", "random edge gate")
assert len({measure(noisy, options | METHODS[name])["valid"] for name in names}) == 3
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "scripts")])}
    subprocess.run([sys.executable, "-c", program], check=True, env=environment)
