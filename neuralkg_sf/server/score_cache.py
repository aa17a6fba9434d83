"""Keeps the scores of recent queries.

An answer's probability needs the query in the other direction, and popular answers recur. One large
call of `predict_many` scores each such query once; with this cache, a series of requests does too.
"""

import copy
import threading
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from neuralkg_sf.evaluation.ranking import limit_batch_size
from neuralkg_sf.inference.link_run import Run
from neuralkg_sf.inference.predictor import Predictor

MAX_CACHE_BYTES = 2**28
_ROW_OVERHEAD_BYTES = 1024


class CachingPredictor(Predictor):
    """A `Predictor` with a least-recently-used cache of each query's scores."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._rows: OrderedDict[tuple[int, ...], Tensor] = OrderedDict()
        self._rows_lock = threading.Lock()
        self._max_row_count = MAX_CACHE_BYTES // (4 * self.graph.num_nodes + _ROW_OVERHEAD_BYTES)

    def iterate_scores(self, queries: Tensor) -> Iterator[tuple[int, Tensor]]:
        """See `Predictor.iterate_scores`. The caller may modify the yielded scores."""
        size = limit_batch_size(self._scorer.max_queries, self.graph.num_nodes, self._scorer.device)
        for start in range(0, len(queries), size):
            keys = list(map(tuple, queries[start : start + size].tolist()))
            with self._rows_lock:
                rows = {key: self._rows[key] for key in keys if key in self._rows}
            if missing := [key for key in dict.fromkeys(keys) if key not in rows]:
                for offset, scores in super().iterate_scores(torch.tensor(missing)):
                    # A view would keep its whole batch in memory.
                    rows.update(zip(missing[offset:], map(torch.clone, scores), strict=False))
            self._store_rows(rows)
            yield start, torch.stack([rows[key] for key in keys])

    def _store_rows(self, rows: dict[tuple[int, ...], Tensor]) -> None:
        with self._rows_lock:
            for key, row in rows.items():
                self._rows[key] = row
                self._rows.move_to_end(key)
            while len(self._rows) > self._max_row_count:
                self._rows.popitem(last=False)


def add_score_cache(run: Run) -> Run:
    """Return `run`, which has answered no query yet, with a cache if that makes it faster."""
    if run.model.explanation != "paths":  # Without a propagation for each query, copies cost more.
        return run
    cached_run, source = copy.copy(run), run.predictor
    cached_run.predictor = CachingPredictor(
        source.model, source.graph, source.known, source.num_relations, source.backend
    )
    return cached_run
