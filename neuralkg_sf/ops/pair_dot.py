"""Dot products of selected pairs of rows: a decoder's scores of given triples."""

from torch import Tensor

from neuralkg_sf.ops.backend import select_backend


def pair_dot(left: Tensor, right: Tensor, left_rows: Tensor, right_rows: Tensor) -> Tensor:
    """Return left[left_rows[p]] · right[right_rows[p]] for each p.

    Shapes: left [A, d], right [B, d], left_rows, right_rows and the result [P].
    """
    backend = select_backend(left, right)
    if backend == "numba":
        from neuralkg_sf.ops.cpu.pair_dot import PairDot

        return PairDot.apply(left, right, left_rows, right_rows)
    if backend == "triton":
        from neuralkg_sf.ops.gpu import pair_dot as gpu

        return gpu.pair_dot(left, right, left_rows, right_rows)
    return (left.index_select(0, left_rows) * right.index_select(0, right_rows)).sum(1)
