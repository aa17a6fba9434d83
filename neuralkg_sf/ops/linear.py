"""The product of many rows with one matrix."""

import os
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from neuralkg_sf.ops.backend import get_product_dtype, select_backend

# Multiplications below which setting up another form than `mm` takes longer than it saves.
_MIN_WORK = 2**25
# The shapes for `WideLinear`, such as those of queries times all entities.
_MIN_WIDE_ROWS, _MAX_WIDE_DEPTH, _MIN_WIDE_COLUMNS = 64, 1024, 8192


def linear(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return rows [n, a] @ matrix [a, b] + bias [b], with factors rounded as `autocast` says."""
    if (dtype := get_product_dtype()) is not None:
        rounded_bias = None if bias is None else bias.to(dtype)
        return F.linear(rows.to(dtype), matrix.T.to(dtype), rounded_bias).to(rows)
    if rows.numel() * matrix.shape[1] >= _MIN_WORK and select_backend(rows, matrix) == "numba":
        if _is_convolution_faster():
            from neuralkg_sf.ops.cpu.convolution import ConvolutionLinear

            return ConvolutionLinear.apply(rows, matrix, bias)
        is_wide = matrix.shape[1] >= _MIN_WIDE_COLUMNS and len(rows) >= _MIN_WIDE_ROWS
        if is_wide and len(matrix) <= _MAX_WIDE_DEPTH and matrix.T.is_contiguous() and _is_amd():
            from neuralkg_sf.ops.cpu.wide_linear import WideLinear

            return WideLinear.apply(rows, matrix, bias)
    return F.linear(rows, matrix.T, bias)


@cache
def _is_convolution_faster() -> bool:
    """Return whether oneDNN uses AVX-512 while MKL, which runs torch's `mm`, does not.

    MKL uses it only on Intel processors. With equal vector widths, `mm` is the faster form.
    """
    backends = torch.backends
    onednn_limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    return (
        backends.mkl.is_available()
        and backends.mkldnn.is_available()
        and backends.cpu.get_cpu_capability() == "AVX512"  # It follows ATEN_CPU_CAPABILITY.
        and not _excludes_avx512(onednn_limit)
        and (_is_amd() or _excludes_avx512(os.environ.get("MKL_ENABLE_INSTRUCTIONS", "")))
    )


def _is_amd() -> bool:
    from neuralkg_sf.ops.cpu.simd import CPU_FEATURES

    return "+sse4a" in CPU_FEATURES  # No Intel processor has this extension.


def _excludes_avx512(instruction_limit: str) -> bool:
    name = instruction_limit.upper()
    return name == "AVX" or name.startswith(("SSE", "AVX2"))
