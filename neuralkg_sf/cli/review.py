"""The commands `calibrate`, `complete` and `audit`."""

from typing import TYPE_CHECKING, Any

from neuralkg_sf.cli.run_options import (
    add_output_flags,
    add_run_flags,
    build_side_options,
    load_link_run,
    select_options,
)
from neuralkg_sf.cli.tables import write_answers
from neuralkg_sf.config.flags import Parser
from neuralkg_sf.console import log_status, log_warnings
from neuralkg_sf.output import choose_format, write_table

if TYPE_CHECKING:
    from pandas import DataFrame

    from neuralkg_sf import Run

_LIST_OPTIONS = ("top_k", "relation", "entity", "entity_type", "max_seconds")


def calibrate(
    run: str, table_format: str | None = None, output: str | None = None, **options: Any
) -> None:
    """Fit a run's probabilities on validation facts, and on your own false facts if given."""
    from pandas import DataFrame

    table_format = choose_format(table_format, output)
    loaded = load_link_run(run, options, "calibrate", output)
    result = loaded.calibrate(
        options.get("negatives"), layout=build_side_options(options)
    ).calibration
    if output or table_format == "table":
        log_status("Fit", result.describe())
        log_status(
            "Quality",
            f"Accuracy {result.accuracy:.3f}  Expected calibration error "
            f"{result.calibration_error:.3f}  (cross-validated)",
        )
    write_table(DataFrame([each.model_dump() for each in result.bins]), table_format, output)


def complete(
    run: str, table_format: str | None = None, output: str | None = None, **options: Any
) -> None:
    """List the most probable missing facts of the whole graph."""
    table_format = choose_format(table_format, output)
    loaded = load_link_run(run, options, "complete", output)
    table = loaded.complete(**select_options(options, *_LIST_OPTIONS, "min_probability"))
    _write_list(loaded, table, table_format, output)


def audit(
    run: str, table_format: str | None = None, output: str | None = None, **options: Any
) -> None:
    """List the known facts that are least probable given the rest, with better candidates."""
    table_format = choose_format(table_format, output)
    loaded = load_link_run(run, options, "audit", output)
    selection = select_options(options, *_LIST_OPTIONS, "triples")
    table = loaded.audit(**selection, layout=build_side_options(options))
    _write_list(loaded, table, table_format, output)


def add_calibration_flags(flags: Parser) -> None:
    """Add the flags of `calibrate`."""
    add_run_flags(flags)
    flags.add_argument(
        "--negatives", metavar="FILE", help="False triples, or decisions: the rejected ones."
    )
    add_output_flags(flags)


def add_list_flags(flags: Parser) -> Parser:
    """Add the flags that `complete` and `audit` share."""
    add_run_flags(flags)
    flags.add_argument("--top_k", type=int, help="Facts to list; 100 by default.")
    flags.add_argument(
        "--relation", metavar="NAME", action="append", help="Only this relation. May be repeated."
    )
    flags.add_argument("--entity", metavar="NAME", help="Only facts with this head or tail.")
    flags.add_argument("--entity_type", metavar="TYPE", help="Only facts with an end of this type.")
    flags.add_argument(
        "--max_seconds", type=float, metavar="S", help="List the result so far after this long."
    )
    add_output_flags(flags)
    return flags


def _write_list(run: "Run", table: "DataFrame", table_format: str, output: str | None) -> None:
    notes, coverage = [f"probabilities are {run.calibration.describe()}"], table.attrs["coverage"]
    if coverage["completed"] < coverage["total"]:
        notes.append(
            "stopped at --max_seconds, with {completed:,} of {total:,} {unit} covered".format(
                **coverage
            )
        )
    log_warnings(notes)
    write_answers(run, table, table_format, output)
