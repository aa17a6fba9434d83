"""What the workers of sweeps and studies share: a directory, file locks, and training one run."""

from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from neuralkg_sf.config.sources import Source
from neuralkg_sf.console import log_message
from neuralkg_sf.errors import UserError
from neuralkg_sf.runs.directory import Record
from neuralkg_sf.training.session import train

PLAN_LOCK = "plan"  # Held while a worker changes the list of runs.


def create_shared_directory(path: str | Path) -> Path:
    """Create the directory of a sweep or a study if it is missing, and return it.

    Raises:
        UserError: If it cannot be created.
    """
    directory = Path(path).expanduser()
    try:
        (directory / ".locks").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create {directory}: {error.strerror}.") from error
    return directory


def get_lock(directory: Path, name: str) -> BaseFileLock:
    """Return the lock `name` of a shared directory. The system releases it if its holder dies."""
    return FileLock(directory / ".locks" / name)


def try_acquire_lock(directory: Path, name: str) -> BaseFileLock | None:
    """Acquire and return the lock `name`; None if another worker holds it."""
    lock = get_lock(directory, name)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return None
    return lock


def try_train(
    sources: Sequence[Source],
    run_path: Path,
    on_validation: Callable[[Record, Record], None] = lambda record, best: None,
    reraise: tuple[type[Exception], ...] = (),
) -> bool:
    """Start or resume a run, and return whether it finished. A failure is printed on stderr.

    Args:
        sources: The run's options.
        run_path: Its directory.
        on_validation: As in `train`.
        reraise: The exception types that reach the caller instead.
    """
    try:
        train(*sources, {"output_dir": str(run_path), "resume": True}, on_validation=on_validation)
    except reraise:
        raise
    except Exception as error:  # The remaining runs may succeed, whatever ended this one.
        log_message(f"{run_path.name} failed: {str(error) or type(error).__name__}")
        return False
    return True
