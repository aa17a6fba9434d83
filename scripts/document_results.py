"""Writes docs/results.md, its figure and the README's table from the records in results/."""

import re
from pathlib import Path

import jinja2
import matplotlib
from matplotlib.figure import Figure
from published import embeddings, ensembles, noise, review, server, tables, zero_shot
from published.formatting import format_table
from published.records import RecordStore
from published.studies import StudyResults, list_unmeasured_configs

from neuralkg_sf.experiments.reports.page import FIGURE_STYLE
from neuralkg_sf.experiments.reports.study_report import plot_depth_curves

_README_TABLE = re.compile(
    r"^\| Dataset \| Model \| Test MRR .*?(?=\n\n)", re.DOTALL | re.MULTILINE
)


def render_pages(store: RecordStore) -> dict[Path, str]:
    """Return the text of the results page, and of the README with its table updated."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent / "published")
    environment = jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined)
    page = environment.get_template("results.md.jinja").render(
        tables=tables,
        zero_shot=zero_shot,
        embeddings=embeddings,
        ensembles=ensembles,
        noise=noise,
        review=review,
        unmeasured_configs=list_unmeasured_configs(store),
        server=server,
        read_study=lambda name: StudyResults.from_records(name, store),
    )
    columns = (
        "Dataset",
        "Model",
        "Test MRR",
        "The paper's",
        "Best known",
        "Hits@1",
        "Hits@10",
        "Time",
    )
    rows = tables.list_run_rows(StudyResults.from_records("recipes", store))
    table = format_table(rows + ensembles.list_ensemble_rows(), columns)
    readme = _README_TABLE.sub(table, Path("README.md").read_text("utf-8"))
    return {Path("docs/results.md"): page + "\n", Path("README.md"): readme}


def write_depth_figure(store: RecordStore, path: Path) -> None:
    """Plot test metrics against depth, as an SVG file at `path`."""
    curves = tables.select_depth_runs(StudyResults.from_records("laptop_wn18rr", store))
    # A fixed hash salt and no date make the output reproducible.
    with matplotlib.rc_context(FIGURE_STYLE | {"svg.hashsalt": "depth", "svg.fonttype": "none"}):
        figure = Figure(figsize=(8, 3), layout="constrained")
        plot_depth_curves(
            figure.subplots(1, 2), curves, {"test": "Test MRR", "Hits@10": "Test Hits@10"}
        )
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    store = RecordStore(Path("results"))
    for path, text in render_pages(store).items():
        path.write_text(text, "utf-8")
    write_depth_figure(store, Path("docs/depth.svg"))


if __name__ == "__main__":
    main()
