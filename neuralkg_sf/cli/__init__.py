"""The `neuralkg-sf` command."""

import io
import sys
from collections.abc import Sequence

from neuralkg_sf.cli.parser import build_parser, check_shared_flags
from neuralkg_sf.console import log_message
from neuralkg_sf.errors import InterruptedRun, UserError
from neuralkg_sf.memory import reuse_freed_memory


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Flags without a command mean `train`."""
    argv = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if argv[0].startswith("-") and argv[0] not in ("-h", "--help", "--version"):
        argv.insert(0, "train")
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names may be in any script, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    try:
        if argv[0] == "train":
            check_shared_flags(argv[1:])
        options = vars(build_parser(argv[0]).parse_args(argv))
        reuse_freed_memory()
        options.pop("command")(**options)
    except UserError as error:
        log_message(f"Error: {error}")
        return 1
    except InterruptedRun as stop:
        log_message(stop.advice)
        raise
    except KeyboardInterrupt:
        return 130
    return 0
