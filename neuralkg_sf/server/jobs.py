"""Computes long lists in the background, and caches them."""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field

from pandas import DataFrame
from starlette.exceptions import HTTPException

from neuralkg_sf.evaluation.ranking import ProgressCallback

MAX_PENDING_JOBS = 16
_MAX_CACHED_JOBS = 128


@dataclass
class Job:
    """A list's `future`, and the completed fraction of its work, `progress`."""

    future: asyncio.Future[DataFrame] = field(init=False)
    progress: float = 0.0


class JobQueue:
    """Computes one list at a time. Its methods must be called from the event loop's thread."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1)
        self._jobs: dict[Hashable, Job] = {}
        self._is_stopped = False

    def get_job(self, key: Hashable, compute: Callable[[ProgressCallback], DataFrame]) -> Job:
        """Return the job of `key`. If there is none, `compute` is queued as that job.

        Raises:
            HTTPException: With status 429, if `MAX_PENDING_JOBS` jobs are unfinished.
        """
        if key in self._jobs:
            return self._jobs[key]
        finished_keys = [key for key, job in self._jobs.items() if job.future.done()]
        if len(self._jobs) - len(finished_keys) >= MAX_PENDING_JOBS:
            raise HTTPException(429, f"{MAX_PENDING_JOBS} lists are queued already. Retry later.")
        if len(self._jobs) >= _MAX_CACHED_JOBS:
            del self._jobs[finished_keys[0]]
        job = self._jobs[key] = Job()

        def update_progress(completed: int, total: int) -> None:
            if self._is_stopped:
                raise CancelledError
            job.progress = completed / max(total, 1)

        job.future = asyncio.wrap_future(self._executor.submit(compute, update_progress))
        return job

    def remove_job(self, key: Hashable) -> None:
        """Forget the job of `key`, so that the next request computes it again."""
        self._jobs.pop(key, None)

    def cancel_jobs(self) -> None:
        """Cancel the queued jobs, and the running one at its next progress report."""
        self._is_stopped = True
        self._executor.shutdown(wait=False, cancel_futures=True)
