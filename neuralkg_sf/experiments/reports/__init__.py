"""Turns a run or a study into one HTML page, with its tables and figures as separate files."""

from pathlib import Path

from neuralkg_sf.errors import UserError
from neuralkg_sf.experiments.reports.page import Page
from neuralkg_sf.experiments.reports.run_report import add_run_sections
from neuralkg_sf.experiments.reports.study_report import add_study_sections
from neuralkg_sf.inference.link_run import Run
from neuralkg_sf.inference.loading import load_run
from neuralkg_sf.inference.node_run import NodeRun
from neuralkg_sf.runs.directory import PRETRAINED_PATH, RunDirectory, find_run_path


def write_report(source: str | Path | Run | NodeRun, output_dir: str | Path | None = None) -> Path:
    """Write the report of a run or a study.

    Args:
        source: A run directory, a study directory, or a loaded run.
        output_dir: The report's directory; by default `report/` in the source's directory.

    Returns:
        The path of `index.html`.

    Raises:
        UserError: If `source` is neither a run nor a study, or if the report would replace a file
            that is not part of an earlier report. Nothing is written then.
    """
    if not isinstance(source, Run | NodeRun) and find_run_path(source) == PRETRAINED_PATH:
        source = load_run(source)
    if isinstance(source, Run):
        source.check_graph()
        if not (source.has_stored_graph or output_dir):
            raise UserError("A run on another graph has no directory of its own. Give output_dir.")
    directory = source.path if isinstance(source, Run | NodeRun) else Path(source).expanduser()
    page = Page(Path(output_dir).expanduser() if output_dir else directory / "report")
    if isinstance(source, Run | NodeRun):
        add_run_sections(page, source)
    elif (directory / "study.json").is_file():
        add_study_sections(page, directory)
    elif RunDirectory.exists(directory):
        add_run_sections(page, load_run(directory))
    else:
        raise UserError(f"{source} is neither a run nor a study: it has no run.json or study.json.")
    return page.write_files()
