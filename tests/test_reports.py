"""Reports of runs and studies: their contents, escaping, and which files they replace."""

import shutil

import pandas
import pytest
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from scipy import stats

import neuralkg_sf
from neuralkg_sf.experiments.reports import write_report
from neuralkg_sf.experiments.reports.comparison import (
    ARM_COLUMNS,
    compute_paired_difference,
    select_best_runs,
)
from neuralkg_sf.experiments.reports.page import Page
from neuralkg_sf.experiments.reports.study_report import plot_depth_curves

SPECIAL_NAMES = ["<img src=x onerror=alert(1)>", "=1+1", "a|b_c", "50% $x$ &"]


def write_tables(directory, *names, table=None):
    page = Page(directory)
    for name in names:
        page.add_table(name, pandas.DataFrame({"a": [1]}) if table is None else table, "Caption.")
    return page.write_files()


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_select_best_runs_uses_validation_of_complete_settings():
    rows = [(2, "a", 0.5, 0.1), (2, "a", 0.3, 0.1), (2, "b", 0.3, 0.9), (2, "b", 0.4, 0.9)]
    rows.append((3, "a", 0.9, 0.9))  # This depth has only one of the two repeats.
    runs = pandas.DataFrame(rows, columns=["layers", "setting", "valid", "test"])
    runs = runs.assign(**dict.fromkeys(ARM_COLUMNS, "x"))
    assert select_best_runs(runs, ARM_COLUMNS)["test"].tolist() == [0.1, 0.1]


def test_compute_paired_difference_matches_scipy_and_states_its_conclusion():
    base, near, far = map(pandas.Series, ([0.3, 0.4, 0.5], [0.32, 0.39, 0.5], [0.35, 0.46, 0.55]))
    expected = tuple(stats.ttest_rel(far, base).confidence_interval())
    assert compute_paired_difference(far, base)[1:3] == pytest.approx(expected)
    for first, second, conclusion in [
        (far, base, "SF is better than base."),
        (base, far, "SF is worse than base."),
        (near, base, "no difference"),
        (far[:1], base, "cannot show"),
    ]:
        assert conclusion in compute_paired_difference(first, second).format_conclusion("base")


def test_plot_depth_curves_gives_each_method_its_own_color():
    methods = ["sf", "base", "dense", "fa", "ordered"]
    methods += [f"{gate} gate" for gate in ("random", "closed", "open", "threshold")]
    axes = Figure(layout="constrained").subplots()
    curves = pandas.DataFrame({"method": methods, "layers": 2, "test": 0.5})
    plot_depth_curves([axes], curves, {"test": "MRR"})
    assert len({container.lines[0].get_color() for container in axes.containers}) == 9


@pytest.mark.parametrize("model_name", ["RGCN", "NBFNet"])
def test_run_report_escapes_names(run_cli, tmp_path, model_name):
    rows = ((a, SPECIAL_NAMES[(a + b) % 4], b) for a in range(12) for b in range(12))
    pandas.DataFrame(rows).to_csv(tmp_path / "<b>$.csv", index=False, header=False)
    flags = [f"--model_name={model_name}", "--emb_dim=8", "--max_steps=4", "--backend=torch"]
    run_cli("--data_path=<b>$.csv", "--columns", 1, 2, 3, *flags, "--output_dir=run")
    run_cli("report", "run", "--output_dir=report")
    page = BeautifulSoup((tmp_path / "report/index.html").read_text(), "html.parser")
    assert page.h1.text == f"{model_name} on <b>$"
    assert set(SPECIAL_NAMES) <= {cell.text for cell in page.find_all("td")}
    assert len(page.find_all("img")) == 3
    assert ("over entities' mean ranks" in page.text) == (model_name == "RGCN")
    assert "'=1+1" in (tmp_path / "report/relations.csv").read_text()
    assert r"50\% \$x\$ \&" in (tmp_path / "report/relations.tex").read_text()
    assert r"a\|b\_c" in (tmp_path / "report/relations.md").read_text()


def test_markdown_table_renders_names_as_plain_text(tmp_path):
    names = [*SPECIAL_NAMES, "[a](b)", "*a*", "![a](b)", "~~a~~", "`a`", "a\\", "&amp;", "a\\|b"]
    write_tables(tmp_path, "t", table=pandas.DataFrame({"_name_": names}))
    renderer = MarkdownIt().enable(["table", "strikethrough"])
    page = BeautifulSoup(renderer.render((tmp_path / "t.md").read_text()), "html.parser")
    assert [cell.text for cell in page.find_all(["th", "td"])] == ["_name_", *names]


def test_latex_table_escapes_row_openers_and_commands(tmp_path):
    names = ["[1pt]", "*a", r"\input{x}", "a--b<c", "^^5c"]
    write_tables(tmp_path, "t", table=pandas.DataFrame({"a_b": names}))
    lines = (tmp_path / "t.tex").read_text().splitlines()
    assert [line.removesuffix(r" \\") for line in lines if line.endswith(r"\\")] == [
        r"a\_b",
        "{[}1pt{]}",
        "{*}a",
        r"\textbackslash{}input\{x\}",
        r"a-{}-b\textless{}c",
        r"\textasciicircum{}\textasciicircum{}5c",
    ]


def test_page_escapes_control_characters(tmp_path):
    page = Page(tmp_path)
    page.title = name = "\x1b[2J\x9b\x07"
    page.add_table(name, pandas.DataFrame({name: [name]}), name)
    page.write_files()
    for path in [tmp_path / "index.html", *tmp_path.glob("*.md"), *tmp_path.glob("*.tex")]:
        assert "x1b" in path.read_text() and not {*"\x1b\x9b\x07"} & {*path.read_text()}


@pytest.mark.parametrize("has_earlier_report", [False, True])
@pytest.mark.parametrize("name", ["index.html", "relations.csv", "relations.tex"])
def test_page_refuses_to_replace_a_foreign_file(tmp_path, name, has_earlier_report):
    if has_earlier_report:
        write_tables(tmp_path, "metrics")
    (tmp_path / name).write_text("user data")
    expected = read_files(tmp_path)
    with pytest.raises(neuralkg_sf.UserError, match=f"{name} exists, and is not part of"):
        write_tables(tmp_path, "metrics", "relations")
    assert read_files(tmp_path) == expected


def test_page_replaces_an_earlier_report_and_keeps_other_files(tmp_path):
    (tmp_path / "notes.csv").write_text("user data")
    write_tables(tmp_path, "metrics", "obsolete")
    write_tables(tmp_path, "metrics", "a b", "a/b")
    stems = {path.stem for path in tmp_path.iterdir()}
    assert stems == {"index", "notes", "metrics", "a_b", "a_b_2"}


@pytest.mark.parametrize(("model_name", "figure_count"), [("OrderedGNN", 2), ("VanillaGNN", 1)])
def test_write_report_accepts_a_loaded_node_run(tmp_path, model_name, figure_count):
    options = {"emb_dim": 8, "max_steps": 3, "backend": "torch"}
    run = neuralkg_sf.train(model_name=model_name, output_dir=tmp_path / "run", **options)
    assert write_report(run) == run.path / "report/index.html"
    shutil.move(run.path / "report", tmp_path / "moved")
    write_report(run.path, tmp_path / "moved")
    assert len(list(tmp_path.glob("moved/*.pdf"))) == figure_count
    metrics = pandas.read_csv(tmp_path / "moved/metrics.csv")
    assert metrics["test"][0] == pytest.approx(run.metrics["Test|accuracy"])
