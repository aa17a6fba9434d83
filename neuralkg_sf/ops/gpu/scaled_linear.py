"""`ops.aggregate_project`'s projection: Σ_s scalers[degree(row), s] · x[row] @ weight[:, s]."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from neuralkg_sf.ops.gpu.launch import ceil_div, define_gradient, define_operator, launch
from neuralkg_sf.ops.gpu.tiles import get_rows, locate_tile, multiply

_PRODUCT = {"ROWS": 128, "BLOCK": 32, "num_warps": 8, "num_stages": 2}
_WEIGHT_GRADIENT = {"ROWS": 32, "BLOCK_IN": 128, "BLOCK": 32, "num_warps": 4}
_MAX_ROW_CHUNKS = 352


@define_operator
def scaled_linear(
    values: Tensor, weight: Tensor, scalers: Tensor, degree: Tensor, node: Tensor, rounded: bool
) -> Tensor:
    """Shapes: values [n, K], weight [K, S, d], scalers [degrees, S], degree [N], node [n]."""
    return _project(values, weight.permute(1, 2, 0), scalers, degree, node, rounded)


@define_gradient(scaled_linear)
def scaled_linear_backward(
    grad_output: Tensor, values: Tensor, weight: Tensor, *others: Any
) -> list[Tensor]:
    ins, count, outs = weight.shape
    grad_weight = torch.zeros_like(weight)
    sizes = _WEIGHT_GRADIENT
    *scale_inputs, rounded = others
    tiles = count * ceil_div(ins, sizes["BLOCK_IN"]) * ceil_div(outs, sizes["BLOCK"])
    chunks = min(_MAX_ROW_CHUNKS, ceil_div(values.shape[0], sizes["ROWS"]))
    launch(
        _add_weight_gradient, (tiles, chunks),
        values, grad_output, *scale_inputs, grad_weight, values.shape[0],
        INS=ins, OUTS=outs, SCALERS=count, ROUNDED=rounded, **sizes,
    )  # fmt: skip
    return [_project(grad_output, weight.transpose(0, 1), *others), grad_weight]


def _project(values: Tensor, weight: Tensor, *others: Any) -> Tensor:
    """`weight` is [S, outputs, inputs], the layout that tensor cores read fastest."""
    (count, outs, ins), row_count = weight.shape, values.shape[0]
    *scale_inputs, rounded = others
    output = values.new_empty(row_count, outs)
    tiles = ceil_div(row_count, _PRODUCT["ROWS"]) * ceil_div(outs, _PRODUCT["BLOCK"])
    launch(
        _multiply_rows, (tiles,),
        values, weight.contiguous(), *scale_inputs, output, row_count,
        INS=ins, OUTS=outs, SCALERS=count, ROUNDED=rounded, **_PRODUCT,
    )  # fmt: skip
    return output


@triton.jit
def _locate_scalers(scalers, degree, node, rows, is_row, SCALERS: tl.constexpr):
    return scalers + tl.load(degree + tl.load(node + rows, is_row, 0)) * SCALERS


@triton.jit(do_not_specialize=["node", "row_count"])
def _multiply_rows(
    values, weight, scalers, degree, node, output, row_count,
    INS: tl.constexpr, OUTS: tl.constexpr, SCALERS: tl.constexpr, ROUNDED: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    column_tiles: tl.constexpr = (OUTS + BLOCK - 1) // BLOCK
    rows, is_row = get_rows(tl.program_id(0) // column_tiles, row_count, ROWS)
    first_column = tl.program_id(0) % column_tiles * BLOCK
    columns = first_column + tl.arange(0, BLOCK)
    row_scalers = _locate_scalers(scalers, degree, node, rows, is_row, SCALERS)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, INS, BLOCK):
        offset, mask = locate_tile(rows, is_row, start, INS, BLOCK)
        tile = tl.load(values + offset, mask, 0.0)
        weight_offset, weight_mask = locate_tile(columns, columns < OUTS, start, INS, BLOCK)
        for s in tl.static_range(SCALERS):
            matrix = tl.load(weight + s * OUTS * INS + weight_offset, weight_mask, 0.0)
            total += tl.load(row_scalers + s)[:, None] * multiply(tile, tl.trans(matrix), ROUNDED)
    output_offset, output_mask = locate_tile(rows, is_row, first_column, OUTS, BLOCK)
    tl.store(output + output_offset, total, output_mask)


@triton.jit(do_not_specialize=["node", "row_count"])
def _add_weight_gradient(
    values, grad_output, scalers, degree, node, grad_weight, row_count,
    INS: tl.constexpr, OUTS: tl.constexpr, SCALERS: tl.constexpr, ROUNDED: tl.constexpr,
    ROWS: tl.constexpr, BLOCK_IN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program sums one tile of the gradient over every `num_programs(1)`-th block of rows."""
    column_tiles: tl.constexpr = (OUTS + BLOCK - 1) // BLOCK
    s, tile = tl.program_id(0) % SCALERS, tl.program_id(0) // SCALERS
    first_input, first_column = tile // column_tiles * BLOCK_IN, tile % column_tiles * BLOCK
    total, block = tl.zeros((BLOCK_IN, BLOCK), tl.float32), tl.program_id(1)
    while block * ROWS < row_count:
        rows, is_row = get_rows(block, row_count, ROWS)
        scale = tl.load(_locate_scalers(scalers, degree, node, rows, is_row, SCALERS) + s)
        offset, mask = locate_tile(rows, is_row, first_input, INS, BLOCK_IN)
        grad_offset, grad_mask = locate_tile(rows, is_row, first_column, OUTS, BLOCK)
        grad = tl.load(grad_output + grad_offset, grad_mask, 0.0) * scale[:, None]
        total += multiply(tl.trans(tl.load(values + offset, mask, 0.0)), grad, ROUNDED)
        block += tl.num_programs(1)
    inputs = first_input + tl.arange(0, BLOCK_IN)
    weight_offset, weight_mask = locate_tile(
        inputs * SCALERS + s, inputs < INS, first_column, OUTS, BLOCK
    )
    tl.atomic_add(grad_weight + weight_offset, total, weight_mask, sem="relaxed")
