"""The `ensemble` command."""

from typing import Any

from neuralkg_sf.cli.commands import EVALUATION_OPTIONS
from neuralkg_sf.cli.run_options import RUNTIME_OPTIONS
from neuralkg_sf.config.flags import Parser, add_shared_flags


def ensemble(runs: list[str], output_dir: str, **options: Any) -> None:
    """Combine runs on one graph into a run that adds their logits, weighted on validation."""
    from neuralkg_sf.inference.ensemble import create_ensemble

    create_ensemble(runs, output_dir, **options)


def add_flags(flags: Parser) -> None:
    """Add the command's flags."""
    flags.add_argument("runs", metavar="RUN", nargs="+", help="Two or more runs, or pretrained.")
    flags.add_argument("--output_dir", metavar="DIR", required=True, help="The new run directory.")
    add_shared_flags(flags, EVALUATION_OPTIONS)
    add_shared_flags(flags.add_argument_group("hardware"), RUNTIME_OPTIONS)
