"""Runs or validates every code block of the README and of docs/, and checks their links.

A block's label selects the check:

    python, sh    Runs, in page order, in a temporary directory with a copy of config/.
    bash          Needs a network or special hardware. Each command is parsed and validated.
    yaml, json    Must parse.
    text, csv     Not checked, and must not contain commands.

CoDEx-S is a small generated graph in the same files. `serve` runs on a free port until the page
ends, and its URL replaces the default one in later blocks.
"""

import json
import re
import runpy
import shlex
import shutil
import subprocess
from contextlib import ExitStack
from urllib.parse import urlparse

import pytest
import yaml
from graphs import make_random_dataset, write_dataset_directory
from markdown_pages import PAGES, ROOT, parse_page, read_code_blocks
from mirror_files import write_codex_stand_in
from servers import start_server
from torch.distributed.run import get_args_parser as build_torchrun_parser

from neuralkg_sf import UserError
from neuralkg_sf.cli.parser import build_parser
from neuralkg_sf.config.options import ALL_DEVICES
from neuralkg_sf.config.sources import read_yaml
from neuralkg_sf.experiments.study_file import read_study
from neuralkg_sf.experiments.sweep_file import read_sweep
from neuralkg_sf.training.options import resolve_options

DATA_PARSERS = {"yaml": yaml.safe_load, "json": json.loads}
LABELS = {"python", "sh", "bash", "text", "csv", *DATA_PARSERS}
CLI_COMMAND = re.compile(r"^(?:neuralkg-sf|python main\.py) (.*)\n", re.MULTILINE)
DEFAULT_SERVER_URL = "http://127.0.0.1:8000"


def parametrize_pages(*labels):
    """Parametrize `path` over the pages that have a block with one of `labels`, or over all."""
    paths = [
        path
        for path in PAGES
        if not labels or any(block.language in labels for block in read_code_blocks(path))
    ]
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


def validate_cli_arguments(arguments):
    """Parse a command's flags and resolve its options, without running it. Returns its config."""
    arguments = ["train", *arguments] if arguments[0].startswith("-") else arguments
    options = vars(build_parser(arguments[0]).parse_args(arguments))
    del options["command"]
    if arguments[0] == "train":
        options.pop("load_config", None)
        path = options.pop("config_path", "")
        # A path outside config/ stands for the reader's own file.
        return resolve_options(read_yaml(path) if path.startswith("config/") else {}, options)
    if reader := {"study": read_study, "sweep": read_sweep}.get(arguments[0]):
        for name in ("dry_run", "output_dir", "storage", "count"):
            options.pop(name, None)
        reader(options.pop("file"), options)
    return None


def validate_command(line):
    """Raise an error if the shell command `line` would fail on its arguments."""
    arguments = shlex.split(line, comments=True)
    while arguments and re.match(r"[A-Z_]+=", arguments[0]):
        del arguments[0]
    match arguments:
        case ["neuralkg-sf", *flags] | ["python", "main.py", *flags]:
            validate_cli_arguments(flags)
        case ["torchrun", *flags]:
            launch = build_torchrun_parser().parse_args(flags)
            assert launch.training_script == ("neuralkg_sf" if launch.module else "main.py")
            runtime = validate_cli_arguments(launch.training_script_args).runtime
            assert str(runtime.num_nodes) == launch.nnodes.split(":")[-1]
            assert str(runtime.devices) in (str(ALL_DEVICES), launch.nproc_per_node)
        case ["wandb", "sweep", path]:
            read_sweep(path, {})
        case ["python", path, *flags] if path.startswith("scripts/"):
            source = (ROOT / path).read_text("utf-8")
            names = [flag.partition("=")[0] for flag in flags if flag.startswith("--")]
            assert [name for name in names if f'"{name}"' not in source] == []
        case ["make", *targets]:
            subprocess.run(["make", "--dry-run", *targets], check=True, capture_output=True)
        case [] | ["pip", "install", *_] | ["wandb", "agent" | "login" | "sync", *_]:
            pass
        case _:
            raise AssertionError(f"validate_command has no check for: {line}")


def list_anchors(path):
    """Return the fragments that GitHub generates for the page's headings."""
    tokens = parse_page(path)
    titles = (
        tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open"
    )
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def run_python_block(source, directory):
    (script := directory / "example.py").write_text(source, "utf-8")
    runpy.run_path(str(script))


@parametrize_pages()
def test_every_code_block_is_labelled(path):
    for language, source in read_code_blocks(path):
        assert language in LABELS, f"Use sh to run this block, or bash to only parse it:\n{source}"
        assert language not in ("text", "csv") or not CLI_COMMAND.search(source), source
        if language in DATA_PARSERS:
            DATA_PARSERS[language](source)


def write_tutorial_facts(directory):
    """Write the tutorial's facts.csv, which the README refers to."""
    sources = (source for _, source in read_code_blocks(ROOT / "docs/tutorial.md"))
    run_python_block(next(s for s in sources if 'open("facts.csv", "w"' in s), directory)


@pytest.mark.filterwarnings("ignore")
@parametrize_pages("sh", "python")
def test_examples_run(path, run_cli, tmp_path, monkeypatch):
    if path.name == "neuralkg.md":
        pytest.importorskip("dgl")
    shutil.copytree(ROOT / "config", tmp_path / "config")
    write_dataset_directory(make_random_dataset(0), tmp_path / "dataset/mine")
    write_codex_stand_in(monkeypatch)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server_url = None
    with ExitStack() as servers:
        for language, source in read_code_blocks(path):
            if language in ("python", "sh") and DEFAULT_SERVER_URL in source:
                assert server_url, f"An earlier block must start the server for:\n{source}"
                source = source.replace(DEFAULT_SERVER_URL, server_url)
            if language == "python":
                run_python_block(source, tmp_path)
            if language != "sh":
                continue
            # CLI commands run in this process, which has already imported torch; others in a shell.
            for index, part in enumerate(CLI_COMMAND.split(source.replace("\\\n", ""))):
                if index % 2 == 0:
                    subprocess.run(["sh", "-ec", part], check=True)
                    continue
                arguments = shlex.split(part, comments=True)
                if path.name == "README.md" and "--load_config" in arguments:
                    validate_cli_arguments(arguments)
                    arguments += ["--dataset_name=demo", "--train_bs=256", "--max_steps=2"]
                elif path.name == "README.md" and "facts.csv" in arguments:
                    arguments += ["--max_steps=2"] * (arguments[0] == "train")
                    write_tutorial_facts(tmp_path)
                if arguments[0] == "serve":
                    server_url = servers.enter_context(start_server(*arguments[1:]))
                else:
                    run_cli(*arguments)


@parametrize_pages("bash", "")
def test_commands_that_cannot_run_offline_are_valid(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    for language, source in read_code_blocks(path):
        if language in ("bash", ""):
            for line in source.replace("\\\n", "").splitlines():
                validate_command(line)


@pytest.mark.parametrize(
    "line",
    [
        "neuralkg-sf train --num_layer 3",
        "neuralkg-sf predict run --heads a",
        "neuralkg-sf study config/studies/missing.yaml",
        "python main.py --load_config --config_path config/WN18RR/Missing.yaml",
        "python main.py --config_path config/WN18RR/RGCN.yaml --emb_dim 7",
        "torchrun --nproc-per-node 1 -m neuralkg_sf train --lr=-1",
        "torchrun --nproc-per-node 4 -m neuralkg_sf train --devices 2",
        "torchrun --nproc-per-node 1 -m neuralkg train",
        "wandb sweep config/sweeps/missing.yaml",
        "python scripts/measure.py config/studies/recipes.yaml --just RGCN",
        "make missing-target",
        "neuralkg_sf train",
    ],
)
def test_validate_command_rejects_invalid_command(line, monkeypatch):
    monkeypatch.chdir(ROOT)
    with pytest.raises((UserError, AssertionError, subprocess.CalledProcessError)):
        validate_command(line)


@parametrize_pages()
def test_relative_links_resolve(path):
    tokens = (child for token in parse_page(path) for child in token.children or ())
    urls = [token.attrGet("href") or token.attrGet("src") for token in tokens]
    broken = []
    for url in map(urlparse, filter(None, urls)):
        target = path.parent / url.path if url.path else path
        if not url.scheme and not (
            target.exists() and (not url.fragment or url.fragment in list_anchors(target))
        ):
            broken.append(url.geturl())
    assert broken == []
