"""Errors whose message is meant for the user, and which the command prints without a traceback."""

import difflib
import shlex
import signal
import threading
from collections.abc import Collection, Iterable
from pathlib import Path

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class UserError(Exception):
    """An error that the user can correct: in an option, an input file or a run directory."""


class DivergedError(UserError):
    """A loss, weight or score is not a finite number."""


class InterruptedRun(SystemExit):
    """One of `STOP_SIGNALS` ended a run. The exit status is 128 plus the signal's number.

    Attributes:
        advice: A message with the command that resumes the run.
    """

    def __init__(self, signal_number: int, run_path: Path) -> None:
        super().__init__(128 + signal_number)
        output_dir = shlex.quote(str(run_path))
        self.advice = f"Stopped. To resume: neuralkg-sf train --output_dir {output_dir} --resume"


def format_suggestions(word: str, known: Iterable[str], limit: int = 1) -> str:
    """Return a sentence with the `limit` known words closest to `word`; empty if none is close."""
    by_casefold = {name.casefold(): name for name in known}
    nearest = difflib.get_close_matches(word.casefold(), by_casefold, n=limit)
    if not nearest:
        return ""
    return f" Did you mean {' or '.join(repr(by_casefold[name]) for name in nearest)}?"


def check_known_options(given: Iterable[str], known: Collection[str]) -> None:
    """Raise `UserError`, with a suggestion, for the first option in `given` that is not `known`."""
    for key in given:
        if key not in known:
            raise UserError(f"Unknown option {key!r}.{format_suggestions(key, known)}")


def ignore_stop_signals() -> None:
    """Ignore `STOP_SIGNALS` from now on. Only the main thread can, so others do nothing."""
    if threading.current_thread() is threading.main_thread():
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, signal.SIG_IGN)
