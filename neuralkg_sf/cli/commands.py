"""The commands. Each imports torch only when it runs; its docstring is its help text."""

from typing import TYPE_CHECKING, Any

import neuralkg_sf
from neuralkg_sf.cli.run_options import (
    INPUT_OPTIONS,
    build_csv_options,
    load_link_run,
    load_run,
    require_link_run,
    select_options,
)
from neuralkg_sf.cli.tables import write_answers
from neuralkg_sf.console import escape_control_characters, format_metrics, log_status
from neuralkg_sf.errors import UserError
from neuralkg_sf.output import choose_format, format_json, write_table

if TYPE_CHECKING:
    from pandas import DataFrame

    from neuralkg_sf import NodeRun, Run

EVALUATION_OPTIONS = ("calc_hits", "eval_bs", "limit_val_batches", "limit_test_batches")
_QUERY_OPTIONS = ("head", "relation", "tail")


def train(load_config: bool = False, config_path: str | None = None, **options: Any) -> None:
    """Train a model, then test its best weights."""
    if load_config and not config_path:
        raise UserError("--load_config needs --config_path FILE.")
    neuralkg_sf.train(config_path, **options)


def evaluate(
    run: str,
    as_json: bool = False,
    by_relation: bool = False,
    ranks: str | None = None,
    **options: Any,
) -> None:
    """Rank a run's validation and test triples, or those of another graph."""
    from neuralkg_sf.evaluation.frequency import log_baseline

    ranks_format = choose_format(None, ranks)
    loaded = load_run(run, options, "evaluate", ranks, split=True)
    settings = select_options(options, *EVALUATION_OPTIONS)
    candidates = _read_candidates(loaded, options)
    if isinstance(loaded, neuralkg_sf.Run):
        metrics = loaded.evaluate(candidates, **settings)
        metrics |= loaded.evaluate_baseline(candidates, **settings)
        protocol = loaded.describe_protocol(candidates)
    else:
        metrics, protocol = loaded.evaluate(), "accuracy on the validation and test nodes"
    table = None
    if by_relation or ranks:
        loaded = require_link_run(loaded)
        test_ranks = loaded.ranks("test", candidates, **settings)
        table = loaded.by_relation(test_ranks, **settings) if by_relation else None
        if ranks:
            write_table(test_ranks, ranks_format, ranks)
    if as_json:
        breakdown = {} if table is None else {"Test|by_relation": table.to_dict("records")}
        print(format_json(metrics | breakdown | {"protocol": protocol}))
        return
    log_status("Protocol", protocol)
    for label, prefix in (("Valid", "Eval"), ("Test", "Test")):
        is_measured = any(key.startswith(f"{prefix}|") for key in metrics)
        log_status(label, format_metrics(metrics, prefix) if is_measured else "no queries")
    log_baseline(metrics)
    if table is not None:
        write_table(table, "table")


def predict(
    run: str, table_format: str | None = None, output: str | None = None, **options: Any
) -> None:
    """List the best heads or tails for queries, score given triples, or label nodes."""
    table_format = choose_format(table_format, output)
    loaded = load_run(run, options, "predict", output, split="split" in options)
    link_options = (*_QUERY_OPTIONS, *INPUT_OPTIONS, "split", "top_k", "entity_type")
    if isinstance(loaded, neuralkg_sf.NodeRun) and options.keys().isdisjoint(link_options):
        write_table(loaded.predict(**select_options(options, "keep_known")), table_format, output)
    else:
        loaded = require_link_run(loaded)
        write_answers(loaded, _predict_links(loaded, options), table_format, output)


def explain(
    run: str, table_format: str | None = None, output: str | None = None, **options: Any
) -> None:
    """Show the paths or the facts that support a triple's score."""
    table_format = choose_format(table_format, output)
    loaded = load_link_run(run, options, "explain", output)
    triple, inverse = select_options(options, *_QUERY_OPTIONS), "head" not in options
    if len(triple) < 3:
        best = loaded.predict(
            **triple, **select_options(options, "entity_type"), top_k=1, probability=False
        )
        if best.empty:
            raise UserError("Every entity is a known answer to this query. Give --head and --tail.")
        triple["head" if inverse else "tail"] = best["entity"][0]
    explanation = loaded.explain(**triple, **select_options(options, "top_k"), inverse=inverse)
    if table_format == "table":
        from pandas import DataFrame

        names = DataFrame([loaded.resolve(**triple)], columns=_QUERY_OPTIONS)
        log_status("Triple", "{} -{}-> {}".format(*loaded.add_labels(names).iloc[0, -3:]))
    write_answers(loaded, explanation, table_format, output)


def export(
    run: str, table_format: str | None = None, output: str | None = None, **options: Any
) -> None:
    """Write names with their vectors, qualities and gates."""
    table_format = choose_format(table_format or (None if output else "csv"), output)
    loaded = load_run(run, options, "export", output)
    selection = select_options(options, "vectors", *_QUERY_OPTIONS)
    table = require_link_run(loaded).export(**selection) if selection else loaded.export()
    write_table(table, table_format, output)


def sweep(file: str, **options: Any) -> None:
    """Run a W&B sweep file on this machine, with no account."""
    from neuralkg_sf.experiments.sweep_file import read_sweep

    settings = {key: options.pop(key) for key in {"output_dir", "storage", "count"} & {*options}}
    plan = read_sweep(file, options)
    from neuralkg_sf.experiments.sweeps import report_best, run_sweep

    trials = run_sweep(plan, **settings)
    write_table(trials.drop(columns="directory"), "table")
    report_best(plan, trials)


def study(file: str, dry_run: bool = False, output_dir: str | None = None, **options: Any) -> None:
    """Run a grid of datasets, models, methods, depths, rates and seeds, and report on it."""
    from neuralkg_sf.experiments.study_file import read_study

    plan = read_study(file, options)
    if dry_run:
        print(*map(escape_control_characters, plan.runs), f"{len(plan.runs):,} runs", sep="\n")
        return
    from neuralkg_sf.experiments.study import run_study

    directory, is_complete = run_study(plan, output_dir)
    if is_complete:
        report(str(directory))


def report(path: str, output_dir: str | None = None) -> None:
    """Turn a run or a study into one HTML page, with its tables and figures beside it."""
    from neuralkg_sf.experiments.reports import write_report

    log_status("Report", str(write_report(path, output_dir)))


def _predict_links(run: "Run", options: dict[str, Any]) -> "DataFrame":
    query = select_options(options, *_QUERY_OPTIONS)
    if bool(query) + len(select_options(options, "queries", "triples", "split")) != 1:
        raise UserError(
            "Give one of: --relation with --head or --tail, --queries FILE, --triples FILE, "
            "or --split test."
        )
    layout, selection = (
        build_csv_options(options),
        select_options(options, "top_k", "keep_known", "entity_type"),
    )
    selection["candidates"] = _read_candidates(run, options)
    if "split" in options:
        if selection.pop("keep_known", False):
            raise UserError("--split lists filtered answers, and does not take --keep_known.")
        return run.predict_split(options["split"], **selection)
    probability = not options.get("no_probability")
    if "queries" in options:
        return run.predict_many(
            options["queries"], layout=layout, probability=probability, **selection
        )
    if "triples" in options:
        return run.score(options["triples"], layout, probability)
    if len(query) == 3:
        return run.score([query], probability=probability)
    return run.predict(**query, **selection, probability=probability)


def _read_candidates(run: "Run | NodeRun", options: dict[str, Any]) -> list[str] | None:
    from neuralkg_sf.data.io.candidates import read_candidates
    from neuralkg_sf.data.io.names import NameIndex

    if "candidates" not in options:
        return None
    entities = NameIndex(require_link_run(run).dataset.entities)
    return read_candidates(options["candidates"], entities, build_csv_options(options))
