"""Stores a large graph's rule counts in the user's cache directory, for later commands."""

import hashlib
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from platformdirs import user_cache_path
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

MAX_GRAPH_COUNT = 4


class RuleCounts(NamedTuple):
    """The rules q(x, y) ← r1(x, z), r2(z, y) of one relation q. Each tensor is [rules].

    Attributes:
        bodies: r1 · R + r2, sorted.
        precision: The fraction of the body's paths whose ends have q.
        recall: The fraction of q's sampled edges whose ends the body joins.
    """

    bodies: Tensor
    precision: Tensor
    recall: Tensor


class RuleCache:
    """One file for each relation of one graph. A file that cannot be read or written is ignored.

    Only the `MAX_GRAPH_COUNT` most recently opened graphs are kept.

    Args:
        key: Everything that the counts depend on, the graph's edges included.
    """

    def __init__(self, key: Iterable[bytes]) -> None:
        digest = hashlib.sha256()
        for part in key:
            digest.update(part)
        self._directory = user_cache_path("neuralkg_sf") / "rules" / digest.hexdigest()
        with suppress(OSError):
            self._directory.mkdir(parents=True, exist_ok=True)
            self._directory.touch()
            paths = sorted(self._directory.parent.iterdir(), key=lambda path: path.stat().st_mtime)
            for path in paths[:-MAX_GRAPH_COUNT]:
                shutil.rmtree(path, ignore_errors=True)

    def get_counts(self, relation: int, count_rules: Callable[[], RuleCounts]) -> RuleCounts:
        """Return the stored counts of `relation`, or else call `count_rules` and store them."""
        path = self._directory / f"{relation}.safetensors"
        with suppress(OSError, SafetensorError):
            return RuleCounts(**load(path.read_bytes()))
        counts = count_rules()
        # An atomic write would take as long as the counting, and `load` rejects a partial file.
        with suppress(OSError):
            path.write_bytes(save(counts._asdict()))
        return counts
