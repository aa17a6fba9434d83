"""Terminal output: labelled status lines on stdout, and warnings and progress on stderr."""

import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

# C0, DEL, C1, the line and paragraph separators, and bidirectional overrides and isolates.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_LOG_INTERVAL_SECONDS = 30


def escape_control_characters(text: str, keep: str = "") -> str:
    """Replace each control character that is not in `keep` by its Python escape sequence."""
    return CONTROL_CHARACTERS.sub(lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], text)


def log_status(label: str, text: str) -> None:
    """Print a labelled line on stdout. Control characters are escaped, so `text` may hold names."""
    print(escape_control_characters(f"{label:<8} {text}"), flush=True)


def log_message(text: str) -> None:
    """Print a warning or an error on stderr, with control characters escaped."""
    print(escape_control_characters(text), file=sys.stderr, flush=True)


def log_warnings(warnings: Iterable[str]) -> None:
    """Print each of `warnings` as a note on stderr."""
    for warning in warnings:
        log_message(f"Note: {warning}")


def format_duration(seconds: float) -> str:
    """Return `seconds` as H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))


def format_metrics(record: Mapping[str, Any], prefix: str) -> str:
    """Return the metrics whose keys start with `prefix`, such as "Test", as one line."""
    values = {key.split("|")[1]: v for key, v in record.items() if key.startswith(f"{prefix}|")}
    if "accuracy" in values:
        return f"Accuracy {values['accuracy']:.4f}"
    hits = [f"H{key[1:]} {value:.4f}" for key, value in values.items() if key.startswith("hits@")]
    line = "  ".join([f"MRR {values['mrr']:.4f}", *hits, f"MR {values['mr']:.1f}"])
    if values["partial"]:
        line += f"  (a sample of {values['triples']:,} triples)"
    if "queries" in values:
        line += f"  ({values['queries']:,} of {2 * values['triples']:,} queries)"
    return line


@contextmanager
def track_progress(title: str) -> Iterator[Callable[..., None]]:
    """Yield `update(completed, total, note="")`.

    It draws a progress bar if stderr is a terminal, and otherwise logs a line every 30 seconds.
    Only the main thread of rank 0 prints, as a bar replaces the process's standard streams.
    """
    if os.environ.get("RANK", "0") != "0" or threading.current_thread() != threading.main_thread():
        yield lambda completed, total, note="": None
        return
    console = Console(stderr=True)
    bar = Progress(
        TextColumn("{task.description:<8}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("left  {task.fields[note]}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not console.is_terminal,
    )
    task = bar.add_task(title, total=None, note="")
    last_log_time = time.monotonic()

    def update(completed: int, total: int, note: str = "") -> None:
        nonlocal last_log_time
        bar.update(task, completed=completed, total=total, note=escape_control_characters(note))
        remaining = bar.tasks[0].time_remaining
        is_due = time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS
        if bar.disable and remaining and is_due:
            last_log_time = time.monotonic()
            counts = f"{completed:,} of {total:,}, {format_duration(remaining)} left"
            log_message(f"{title:<9}{counts}  {note}".rstrip())

    with bar:
        yield update
