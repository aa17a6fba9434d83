"""The N3 penalty (Lacroix et al. 2018) of selected rows."""

from torch import Tensor

from neuralkg_sf.ops.backend import select_backend


def cubed_norm(vectors: Tensor, rows: Tensor, is_complex: bool, coefficient: float) -> Tensor:
    """Return `coefficient` times the mean of Σ_k |x_k|³ over the x in vectors[rows].

    With `is_complex`, a vector's halves are real and imaginary parts, and |x_k| is the modulus.

    Shapes: vectors [m, d], rows [n] with n ≥ 1, the result a scalar.
    """
    if select_backend(vectors) == "triton":
        from neuralkg_sf.ops.gpu import cubed_norm as gpu

        return gpu.cubed_norm(vectors, rows, is_complex, coefficient)
    selected = vectors.index_select(0, rows)
    if not is_complex:
        return coefficient * selected.abs().pow(3).sum(1).mean()
    squared_moduli = selected.square().unflatten(1, (2, -1)).sum(1)
    return coefficient * (squared_moduli * squared_moduli.clamp(min=1e-24).sqrt()).sum(1).mean()
