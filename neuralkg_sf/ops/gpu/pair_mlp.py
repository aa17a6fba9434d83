"""`ops.pair_mlp`, with the hidden units of one tile of rows in registers."""

import triton
import triton.language as tl
from torch import Tensor

from neuralkg_sf.ops.gpu.launch import ceil_div, define_operator, launch
from neuralkg_sf.ops.gpu.tiles import get_rows, load_vector, locate_tile, multiply

_ROWS, _BLOCK = 64, 32


@define_operator
def pair_mlp(
    states: Tensor, rows: Tensor, hidden: Tensor, biases: Tensor, bias_index: Tensor, output: Tensor
) -> Tensor:
    scores, pair_count = states.new_empty(rows.shape), rows.shape[0]
    launch(
        _forward, (ceil_div(pair_count, _ROWS),),
        states, rows, hidden, biases, bias_index, output, scores, pair_count,
        WIDTH=hidden.shape[0], UNITS=hidden.shape[1], ROWS=_ROWS, BLOCK=_BLOCK,
    )  # fmt: skip
    return scores


@triton.jit(do_not_specialize=["rows", "bias_index", "pair_count"])
def _forward(
    states, rows, hidden, biases, bias_index, output, scores, pair_count,
    WIDTH: tl.constexpr, UNITS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    pair, is_pair = get_rows(tl.program_id(0), pair_count, ROWS)
    row, bias_row = tl.load(rows + pair, is_pair, 0), tl.load(bias_index + pair, is_pair, -1)
    is_scored, total = bias_row >= 0, tl.zeros((ROWS,), tl.float32)
    for unit in range(0, UNITS, BLOCK):
        bias_offset, bias_mask = locate_tile(bias_row, is_scored, unit, UNITS, BLOCK)
        summed = tl.load(biases + bias_offset, bias_mask, 0.0)
        for start in range(0, WIDTH, BLOCK):
            offset, mask = locate_tile(row, is_scored, start, WIDTH, BLOCK)
            channel = start + tl.arange(0, BLOCK)
            weight_offset, weight_mask = locate_tile(channel, channel < WIDTH, unit, UNITS, BLOCK)
            weight = tl.load(hidden + weight_offset, weight_mask, 0.0)
            summed += multiply(tl.load(states + offset, mask, 0.0), weight, False)
        activated = tl.where(summed < 0, 0.0, summed)
        total += tl.sum(activated * load_vector(output, unit, UNITS, BLOCK), 1)
    tl.store(scores + pair, total, is_pair)
