"""What the commands print and write: names stay text, and no output replaces another file."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openpyxl
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl.utils.escape import unescape

import neuralkg_sf
from neuralkg_sf.console import track_progress
from neuralkg_sf.output import format_table, format_workbook

FORMULAS = ["=1+1", "+x", "-y", "@z", "'=quoted"]
CONTROL_NAMES = ["\x1b[31mred", "\x9b2Jclear", "bell\x07", "\u202eoverride"]
NAMES = [*FORMULAS, *CONTROL_NAMES, "007", "nan", "a;=2+2", "東京", "[bold]x[/red]"]
RELATION = "\x1b]0;title\x07r"
TRIPLES = pandas.DataFrame(
    [(head, RELATION, tail) for head in NAMES for tail in NAMES if head != tail],
    columns=["head", "relation", "tail"],
)
QUERY = ["--head", "007", "--relation", RELATION]
WRITERS = {
    "predict": [*QUERY, "--keep_known", "--output"],
    "explain": [*QUERY, "--tail", "nan", "--output"],
    "export": ["--output"],
    "evaluate": ["--ranks"],
}


@pytest.fixture(scope="module")
def trained_path(tmp_path_factory):
    options = {"model_name": "RGCN", "emb_dim": 4, "num_blocks": 2, "max_steps": 1}
    output_dir = tmp_path_factory.mktemp("output") / "run"
    return neuralkg_sf.train(data_path=TRIPLES, output_dir=output_dir, **options).path


@pytest.fixture
def run_path(trained_path, tmp_path):
    return shutil.copytree(trained_path, tmp_path / "run")


def assert_printable(text):
    assert text.replace("\n", "").replace("\t", "").isprintable()


@pytest.mark.parametrize("table_format", ["table", "csv", "tsv", "json"])
def test_stdout_has_no_control_characters(run_path, run_cli, table_format):
    for command in ("predict", "explain", "export"):
        flags = [*WRITERS[command][:-1], "--format", table_format]
        stdout = run_cli(command, run_path, *flags, *["--top_k=99"] * (command != "export"))
        assert_printable(stdout)
        assert "[bold]x[/red]" in stdout and "[31mred" in stdout


def test_metrics_errors_and_summary_have_no_control_characters(run_path, run_cli, tmp_path):
    assert_printable(run_cli("evaluate", run_path, "--by_relation"))
    assert_printable(run_cli("evaluate", run_path, "--by_relation", "--json"))
    assert_printable(run_cli("predict", run_path, "--queries", "\x1b[2J.csv", fails=True))
    (tmp_path / "\x1b[1m.csv").write_text("\x1b[2Jtitle\n" + TRIPLES.to_csv(index=False), "utf-8")
    flags = ["--model_name=CompGCN", "--emb_dim=4", "--max_steps=1"]
    summary = run_cli("train", "--data_path", "\x1b[1m.csv", *flags)
    assert_printable(summary)
    assert "\\x1b[2Jtitle" in summary


def test_progress_bar_does_not_parse_markup(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with track_progress("Title") as update:
        update(1, 2, "[/red]")
    assert "[/red]" in capsys.readouterr().err


def test_progress_bar_leaves_streams_alone_in_other_threads(monkeypatch):
    def get_stderr():
        with track_progress("Title") as update:
            update(1, 2)
            return sys.stderr

    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(get_stderr).result() is sys.stderr


def test_json_and_csv_preserve_names(run_path, run_cli, tmp_path):
    query = ["predict", run_path, *QUERY, "--keep_known", "--top_k=99"]
    assert {row["entity"] for row in json.loads(run_cli(*query, "--format=json"))} == set(NAMES)
    run_cli(*query, "--output", "out.csv")
    text = (tmp_path / "out.csv").read_text("utf-8-sig")
    cells = {row["entity"] for row in csv.DictReader(io.StringIO(text))}
    assert cells == {f"'{name}" if name in FORMULAS else name for name in NAMES}
    assert '"a;=2+2"' in text


def test_xlsx_keeps_names_as_text(run_path, run_cli):
    run_cli("predict", run_path, *QUERY, "--keep_known", "--top_k=99", "--output=out.xlsx")
    entities, scores, *_ = openpyxl.load_workbook("out.xlsx").active.iter_cols(min_row=2)
    assert {cell.data_type for cell in entities} == {"s"}
    assert {cell.data_type for cell in scores} == {"n"}
    assert {unescape(cell.value) for cell in entities} == set(NAMES)


def test_xlsx_refuses_a_cell_that_it_would_truncate():
    with pytest.raises(neuralkg_sf.UserError, match="32,767 characters"):
        format_workbook(pandas.DataFrame({"name": ["x" * 2**15]}))


def test_stdout_is_utf8_in_any_locale(run_path):
    command = [sys.executable, "-m", "neuralkg_sf", "export", run_path, "--backend=torch"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert "東京".encode() in subprocess.check_output(command, env=environment)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text("=+-@;,'\"a \t\r\n\x1b\x9b", min_size=1, max_size=6))
def test_format_table_keeps_any_cell_and_heading_as_text(text):
    frame = pandas.DataFrame({text: [text], "score": [1.0]})
    assert json.loads(format_table(frame, "json")) == [{text: text, "score": 1}]
    assert_printable(format_table(frame, "table"))
    for table_format, delimiter in (("csv", ","), ("tsv", "\t")):
        content = io.StringIO(format_table(frame, table_format), newline="")
        for cell, _ in csv.reader(content, delimiter=delimiter):
            assert cell in (text, f"'{text}") and not cell.startswith(tuple("=+-@"))


def assert_refused(run_cli, arguments, protected, message):
    content = Path(protected).read_bytes()
    assert message in run_cli(*arguments, fails=True)
    assert Path(protected).read_bytes() == content


@pytest.mark.parametrize("extension", ["csv", "tsv", "json", "parquet", "xlsx"])
@pytest.mark.parametrize("command", WRITERS)
def test_command_replaces_only_its_own_output(run_path, run_cli, command, extension):
    path = Path(f"out.{extension}")
    path.touch()
    for _ in range(2):
        run_cli(command, run_path, *WRITERS[command], path)
    for other in WRITERS.keys() - {command}:
        assert_refused(run_cli, [other, run_path, *WRITERS[other], path], path, "earlier output")


@pytest.mark.parametrize(
    "content",
    [b"notes", b"entity,score,rank,known,reviewed\n", b"[\n  {}]", b"PAR1", b"\xff\x00", b",\n1"],
)
def test_output_does_not_replace_unrelated_file(run_path, run_cli, content):
    Path("mine.csv").write_bytes(content)
    arguments = ["predict", run_path, *WRITERS["predict"], "mine.csv"]
    assert_refused(run_cli, arguments, "mine.csv", "earlier output")


@pytest.mark.parametrize("output", ["in/train.csv", "in/../in/train.csv", "soft.csv", "hard.csv"])
def test_output_does_not_replace_input(run_path, run_cli, output):
    Path("in").mkdir()
    TRIPLES.head(3).to_csv("triples.csv", index=False)
    # An earlier output of the same command, so that only its use as an input protects it.
    run_cli("predict", run_path, "--triples", "triples.csv", "--output", "in/train.csv")
    Path("soft.csv").symlink_to("in/train.csv")
    Path("hard.csv").hardlink_to("in/train.csv")
    flags = [f"--{name}=in/train.csv" for name in ("triples", "queries", "candidates", "data_path")]
    for flag in [*flags, "--data_path=in"]:
        arguments = ["predict", run_path, flag, "--output", output]
        assert_refused(run_cli, arguments, "in/train.csv", "replace the input")


def test_output_does_not_replace_file_of_any_run(run_path, run_cli, tmp_path):
    other = shutil.copytree(run_path, tmp_path / "other")
    (other / "history.json").write_text("[]")
    for path in [*run_path.iterdir(), *other.iterdir()]:
        arguments = ["export", run_path, "--format=json", "--output", path]
        assert_refused(run_cli, arguments, path, "a file of the run")
    (other / "metrics.json").unlink()
    error = run_cli("evaluate", run_path, "--ranks", other / "metrics.json", fails=True)
    assert "a file of the run" in error
    run_cli("evaluate", run_path, "--ranks", other / "ranks.json")
