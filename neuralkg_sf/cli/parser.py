"""The flags of each command."""

import argparse
from collections.abc import Callable, Sequence

from pydantic import ValidationError

import neuralkg_sf
from neuralkg_sf.cli import commands, ensemble, pretrain, review, serve
from neuralkg_sf.cli.run_options import add_output_flags, add_run_flags
from neuralkg_sf.config.flags import SHARED_FIELDS, Parser, add_shared_flags
from neuralkg_sf.config.options import SHARED_SECTIONS, ModelOptions
from neuralkg_sf.config.sections import Section


def check_shared_flags(arguments: Sequence[str]) -> None:
    """Raise `UserError` for a shared option's invalid value, without importing torch.

    Combinations of options, and values that may be in NeuralKG's terms, are validated later.
    """
    parser = Parser(prog="neuralkg-sf train", add_help=False)
    add_shared_flags(parser, SHARED_FIELDS.keys() - {"loss_name"})
    parsed, others = argparse.ArgumentParser.parse_known_args(parser, arguments)
    if any(flag.partition("=")[0] in ("-h", "--help", "--litmodel_name") for flag in others):
        return
    sections: list[type[Section]] = [ModelOptions, *SHARED_SECTIONS.values()]
    for section in sections:
        values = {key: value for key, value in vars(parsed).items() if key in section.model_fields}
        try:
            section.model_validate(values)
        except ValidationError as error:
            if error.errors()[0]["loc"]:
                section.from_options(values)


def build_parser(selected: str) -> Parser:
    """Build the parser. Model options import torch, so only the `selected` command gets them."""
    parser = Parser(prog="neuralkg-sf", description="Link prediction with self-filtered GNNs.")
    parser.add_argument("--version", action="version", version=neuralkg_sf.__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(command: Callable[..., None]) -> Parser:
        summary = command.__doc__
        subparser = subparsers.add_parser(command.__name__, help=summary, description=summary)
        subparser.set_defaults(command=command)
        return subparser

    _add_training_flags(add_command(commands.train), selected == "train")

    flags = add_run_flags(add_command(commands.evaluate), answers=False)
    flags.add_argument("--json", dest="as_json", action="store_true", help="Print one JSON object.")
    flags.add_argument(
        "--by_relation", action="store_true", help="Add test metrics by relation and direction."
    )
    flags.add_argument("--ranks", metavar="FILE", help="Write each test query's rank.")
    flags.add_argument("--candidates", metavar="FILE", help="Entities to rank among, one per line.")
    add_shared_flags(flags, (*commands.EVALUATION_OPTIONS, "holdout", "split_seed"))

    flags = _add_query_flags(add_command(commands.predict))
    flags.add_argument("--top_k", type=int, help="Answers for each query; 10 by default.")
    flags.add_argument("--keep_known", action="store_true", help="Also list facts of any split.")
    flags.add_argument("--candidates", metavar="FILE", help="The allowed answers, one per line.")
    flags.add_argument("--queries", metavar="FILE", help="Triples with one end empty or '?'.")
    flags.add_argument("--triples", metavar="FILE", help="Triples to score.")
    flags.add_argument("--split", choices=("valid", "test"), help="Answer a split's queries.")
    flags.add_argument("--entity_type", metavar="TYPE", help="The type that an answer must have.")
    flags.add_argument("--no_probability", action="store_true", help="Omit it, which is faster.")

    flags = _add_query_flags(add_command(commands.explain), requires_relation=True)
    flags.add_argument("--top_k", type=int, help="Paths or facts to show; 5 by default.")
    flags.add_argument("--entity_type", metavar="TYPE", help="The type of a predicted end.")

    flags = review.add_list_flags(add_command(review.complete))
    flags.add_argument(
        "--min_probability", type=float, metavar="P", help="Omit less probable facts."
    )
    flags = review.add_list_flags(add_command(review.audit))
    flags.add_argument("--triples", metavar="FILE", help="Only these known facts.")
    review.add_calibration_flags(add_command(review.calibrate))

    flags = _add_query_flags(add_command(commands.export))
    flags.add_argument(
        "--vectors",
        choices=("output", "input", "relations"),
        help="The encoder's output (the default), its input, or the relation embeddings.",
    )

    flags = add_command(commands.sweep)
    flags.add_argument("file", metavar="FILE", help="A sweep file. Further flags go to each trial.")
    flags.add_argument("--count", type=int, help="Maximum number of trials in the whole sweep.")
    flags.add_argument("--storage", metavar="URL", help="An Optuna database, instead of a file.")
    _add_training_flags(flags, selected == "sweep")

    flags = add_command(commands.study)
    flags.add_argument("file", metavar="FILE", help="A study file. Further flags go to each run.")
    flags.add_argument("--dry_run", action="store_true", help="Only list the runs.")
    _add_training_flags(flags, selected == "study", with_config_path=False)

    flags = add_command(commands.report)
    flags.add_argument("path", metavar="DIR", help="A run or a study.")
    flags.add_argument("--output_dir", metavar="DIR", help="By default, report/ in that directory.")

    pretrain.add_flags(flags := add_command(pretrain.pretrain))
    _add_training_flags(flags, selected == "pretrain")
    ensemble.add_flags(add_command(ensemble.ensemble))
    serve.add_flags(add_command(serve.serve))
    return parser


def _add_training_flags(flags: Parser, is_selected: bool, with_config_path: bool = True) -> None:
    if is_selected:
        from neuralkg_sf.training.options import add_option_flags, add_training_flags

        (add_training_flags if with_config_path else add_option_flags)(flags)


def _add_query_flags(flags: Parser, requires_relation: bool = False) -> Parser:
    add_run_flags(flags)
    flags.add_argument("--head", metavar="NAME", help="The query's head.")
    flags.add_argument("--relation", metavar="NAME", required=requires_relation)
    flags.add_argument("--tail", metavar="NAME", help="The query's tail.")
    add_output_flags(flags)
    return flags
