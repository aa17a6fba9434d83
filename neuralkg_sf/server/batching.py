"""Merges concurrent requests into one call of the model."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, NamedTuple, TypeVar

Item = TypeVar("Item")
Options = TypeVar("Options", bound=Hashable)
Result = TypeVar("Result")

MAX_BATCH_ITEMS = 1024
# A batch waits for the clients of the previous one for at most this fraction of its duration.
_WAIT_FRACTION = 0.2
_MAX_WAIT_SECONDS = 0.02


class _Request(NamedTuple):
    items: Sequence[Any]
    options: Any
    future: asyncio.Future[Any]


class Batcher(Generic[Item, Options, Result]):
    """Runs `process` in a worker thread, on the items of all waiting requests with equal options.

    Requests are served in order of arrival. A single client never waits for a batch to fill.

    Args:
        process: Maps items and their options to one result for each item. A result must not
            depend on the other items.
    """

    def __init__(self, process: Callable[[Sequence[Item], Options], list[Result]]) -> None:
        self._process = process
        self._executor = ThreadPoolExecutor(1)
        self._pending: list[_Request] = []
        self._task: asyncio.Task[None] | None = None
        self._expected_count = 0
        self._is_filled = asyncio.Event()
        self._deadline = 0.0

    async def submit(self, items: Sequence[Item], options: Options) -> list[Result]:
        """Return the results of `items`, or raise the error that they would cause on their own."""
        future = asyncio.get_running_loop().create_future()
        self._pending.append(_Request(items, options, future))
        if len(self._pending) >= self._expected_count:
            self._is_filled.set()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain_pending())
        return await future

    async def _drain_pending(self) -> None:
        loop = asyncio.get_running_loop()
        while self._pending:
            # Without this wait, clients split into two groups that alternate in half-size batches.
            if len(self._pending) < self._expected_count:
                self._is_filled.clear()
                timer = loop.call_at(self._deadline, self._is_filled.set)
                await self._is_filled.wait()
                timer.cancel()
            batch, start_time = self._take_batch(), loop.time()
            await self._run_batch(batch)
            wait_seconds = min(_WAIT_FRACTION * (loop.time() - start_time), _MAX_WAIT_SECONDS)
            self._deadline = loop.time() + wait_seconds
            self._expected_count = len(batch) + len(self._pending)

    def _take_batch(self) -> list[_Request]:
        """Remove and return the oldest request, and those that can share its call."""
        first, *others = self._pending
        batch, item_count, self._pending = [first], len(first.items), []
        for request in others:
            fits = item_count + len(request.items) <= MAX_BATCH_ITEMS
            if fits and request.options == first.options:
                batch.append(request)
                item_count += len(request.items)
            else:
                self._pending.append(request)
        return batch

    async def _run_batch(self, batch: list[_Request]) -> None:
        items = [item for request in batch for item in request.items]
        call = self._executor.submit(self._process, items, batch[0].options)
        try:
            results = await asyncio.wrap_future(call)
        except Exception as error:
            if len(batch) > 1:  # One invalid request must not fail the others.
                for request in batch:
                    await self._run_batch([request])
            elif not batch[0].future.cancelled():
                batch[0].future.set_exception(error)
            return
        offset = 0
        for request in batch:
            if not request.future.cancelled():
                request.future.set_result(results[offset : offset + len(request.items)])
            offset += len(request.items)
