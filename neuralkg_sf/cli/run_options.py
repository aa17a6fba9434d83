"""The flags that select a run and its graph, and the function that loads them."""

import os
from typing import TYPE_CHECKING, Any

import neuralkg_sf
from neuralkg_sf.cli.output_paths import check_output_path
from neuralkg_sf.config.flags import Parser, add_shared_flags
from neuralkg_sf.config.options import CSV_OPTIONS, DataOptions
from neuralkg_sf.errors import UserError
from neuralkg_sf.output import FORMATS

if TYPE_CHECKING:
    from neuralkg_sf import NodeRun, Run
    from neuralkg_sf.data.io.tables import CsvOptions

INPUT_OPTIONS = (
    "data_path",
    "queries",
    "triples",
    "candidates",
    "entity_table",
    "add_facts",
    "negatives",
)
RUNTIME_OPTIONS = ("accelerator", "backend")


def add_run_flags(flags: Parser, *, answers: bool = True) -> Parser:
    """Add RUN and the flags of `load_run`. `answers` adds those for labels and new facts."""
    flags.add_argument("run", metavar="RUN", help="A run directory, or pretrained.")
    group = flags.add_argument_group("another graph, and file formats")
    add_shared_flags(group, ("dataset_name", "data_path", *CSV_OPTIONS))
    if answers:
        group.add_argument("--entity_table", metavar="FILE", help="Columns id, label and type.")
        group.add_argument(
            "--add_facts", metavar="FILE", help="Further triples, or decisions: the accepted ones."
        )
    add_shared_flags(flags.add_argument_group("hardware"), RUNTIME_OPTIONS)
    return flags


def add_output_flags(flags: Parser) -> None:
    """Add the flags that say where a table goes."""
    flags.add_argument("--output", metavar="FILE", help="A file; its extension gives the format.")
    flags.add_argument("--format", dest="table_format", choices=FORMATS)


def load_run(
    path: str,
    options: dict[str, Any],
    command: str = "",
    output: str | None = None,
    split: bool = False,
) -> "Run | NodeRun":
    """Load a run, check that `command` may write `output`, and apply the flags in `options`."""
    run = neuralkg_sf.load(path, **select_options(options, *RUNTIME_OPTIONS))
    if output:
        inputs = filter(None, select_options(options, *INPUT_OPTIONS).values())
        config = run.config
        paths = (config.data.data_path, config.trainer.initial_vectors, config.runtime.entity_table)
        check_output_path(output, command, [*inputs, *filter(os.path.isfile, filter(None, paths))])
    if source := select_options(options, "data_path", "dataset_name"):
        data_options = select_options(options, *CSV_OPTIONS, "holdout", "split_seed")
        run = require_link_run(run).on(split=split, **source, **data_options)
    if "entity_table" in options:
        encoding = build_csv_options(options).encoding
        run = require_link_run(run).with_entity_table(options["entity_table"], encoding)
    if "add_facts" in options:
        run = require_link_run(run).add_facts(options["add_facts"], build_side_options(options))
    if isinstance(run, neuralkg_sf.Run):
        run.check_graph()
    return run


def load_link_run(
    path: str, options: dict[str, Any], command: str = "", output: str | None = None
) -> "Run":
    """Call `load_run`, and refuse a run that classifies nodes."""
    return require_link_run(load_run(path, options, command, output))


def require_link_run(run: "Run | NodeRun") -> "Run":
    """Return `run`, or raise `UserError` if it classifies nodes."""
    if not isinstance(run, neuralkg_sf.Run):
        raise UserError(f"{run.path} classifies nodes, and this request is for link prediction.")
    return run


def build_csv_options(options: dict[str, Any]) -> "CsvOptions":
    """Return the parser overrides among `options`."""
    from neuralkg_sf.data.loading import get_csv_options

    return get_csv_options(DataOptions.from_options(select_options(options, *CSV_OPTIONS)))


def build_side_options(options: dict[str, Any]) -> "CsvOptions":
    """Return the overrides for added or false facts. With `data_path`, its layout is its own."""
    return build_csv_options(
        select_options(options, "encoding") if "data_path" in options else options
    )


def select_options(options: dict[str, Any], *names: str) -> dict[str, Any]:
    """Return the entries of `options` that have one of `names`."""
    return {name: options[name] for name in names if name in options}
