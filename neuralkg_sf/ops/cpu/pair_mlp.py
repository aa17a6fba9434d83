"""`ops.pair_mlp`, with the hidden units of one tile of rows at a time."""

from torch import Tensor

from neuralkg_sf.ops.cpu.buffers import allocate_indices, pad_to_lanes
from neuralkg_sf.ops.cpu.launch import Kernel, Pointer, get_thread_count
from neuralkg_sf.ops.cpu.simd import LANES, fma, load, select_greater, splat, sum_lanes
from neuralkg_sf.ops.cpu.tiles import TILE_ROWS, allocate_tiles, gather_rows, multiply

# Threads take blocks of pairs in turn, because skipped pairs are consecutive.
_BLOCK_SIZE = 16 * TILE_ROWS


def pair_mlp(
    states: Tensor, rows: Tensor, hidden: Tensor, biases: Tensor, bias_index: Tensor, output: Tensor
) -> Tensor:
    """See `ops.pair_mlp`."""
    hidden, thread_count = pad_to_lanes(hidden, -1, -2), get_thread_count()
    operands = pad_to_lanes(states), hidden, pad_to_lanes(biases), pad_to_lanes(output)
    tiles = tuple(allocate_tiles(thread_count, TILE_ROWS, width) for width in hidden.shape)
    indices, out = allocate_indices(thread_count, 3, TILE_ROWS), states.new_zeros(len(rows))
    _forward.launch(thread_count, operands, rows, bias_index, tiles, indices, out)
    return out


@Kernel
def _forward(thread: int, thread_count: int, pointer: Pointer) -> None:
    (states, hidden, biases, output), rows, bias_index, tiles, indices, out = pointer[0]
    inputs, units, width, zero = tiles[0][thread], tiles[1][thread], len(output), splat(0.0)
    pairs, state_rows, bias_rows = indices[thread, 0], indices[thread, 1], indices[thread, 2]
    for block in range(thread * _BLOCK_SIZE, len(out), thread_count * _BLOCK_SIZE):
        pair, stop = block, min(block + _BLOCK_SIZE, len(out))
        while pair < stop:
            count = 0
            while pair < stop and count < TILE_ROWS:
                pairs[count], state_rows[count] = pair, rows[pair]
                bias_rows[count] = bias_index[pair]
                count += bias_index[pair] >= 0
                pair += 1
            gather_rows(inputs, states, state_rows, count)
            gather_rows(units, biases, bias_rows, count)
            multiply(units, inputs, hidden, count, True)
            for i in range(count):
                dot = zero
                for k in range(0, width, LANES):
                    unit = load(units, i * width + k)
                    dot = fma(select_greater(zero, unit, zero, unit), load(output, k), dot)
                out[pairs[i]] = sum_lanes(dot)
