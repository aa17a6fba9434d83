"""Runs a study. Workers may share one, and may be killed."""

from pathlib import Path

from neuralkg_sf.console import log_status
from neuralkg_sf.errors import UserError
from neuralkg_sf.experiments.study_file import Study
from neuralkg_sf.experiments.workers import (
    PLAN_LOCK,
    create_shared_directory,
    get_lock,
    try_acquire_lock,
    try_train,
)
from neuralkg_sf.runs.directory import RunDirectory
from neuralkg_sf.training.options import merge_options
from neuralkg_sf.training.resume import resolve_resumed_config


def run_study(study: Study, output_dir: str | None) -> tuple[Path, bool]:
    """Train the runs that are neither finished nor held by another worker.

    Args:
        study: The result of `read_study`.
        output_dir: The study's directory; by default `output/studies/<name>`.

    Returns:
        That directory, and whether every run has finished or failed.

    Raises:
        UserError: If an existing run has other options than the study's, or if all runs fail.
    """
    directory = create_shared_directory(output_dir or Path("output", "studies", study.name))
    for name, sources in study.runs.items():
        if RunDirectory.exists(directory / name):  # This raises if its options have changed.
            resolve_resumed_config(RunDirectory.open(directory / name), merge_options(*sources))
    with get_lock(directory, PLAN_LOCK):
        plan = {"name": study.name, "runs": list(study.runs)}
        RunDirectory(directory).write_json("study.json", plan)

    def is_finished(name: str) -> bool:
        return RunDirectory(directory / name).has_metrics()

    failed: set[str] = set()
    # The second pass resumes the runs of workers that have died during the first.
    for _ in range(2):
        for number, (name, sources) in enumerate(study.runs.items(), 1):
            if name in failed or is_finished(name):
                continue
            if not (lock := try_acquire_lock(directory, name)):
                continue
            try:
                if not is_finished(name):
                    log_status("Study", f"run {number:,} of {len(study.runs):,}: {name}")
                    if not try_train(sources, directory / name):
                        failed.add(name)
            finally:
                lock.release()
    finished_count = sum(map(is_finished, study.runs))
    running_count = sum(not is_finished(name) for name in study.runs if name not in failed)
    log_status(
        "Study",
        f"{finished_count:,} runs finished, {len(failed):,} failed, "
        f"{running_count:,} with other workers",
    )
    if not finished_count and not running_count:
        raise UserError("No run finished.")
    return directory, not running_count
