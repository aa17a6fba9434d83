"""Device functions that several kernels share."""

import triton
import triton.language as tl


@triton.jit
def get_rows(block, row_count, ROWS: tl.constexpr):
    """The indices of one block of rows, and which of them exist: both [ROWS]."""
    rows = block.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return rows, rows < row_count


@triton.jit
def locate_tile(rows, is_row, start, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """The offsets and the mask of `rows` × BLOCK columns from `start`, in a matrix of WIDTH."""
    columns = (start + tl.arange(0, BLOCK))[None, :]
    return rows[:, None] * WIDTH + columns, is_row[:, None] & (columns < WIDTH)


@triton.jit
def load_vector(pointer, start, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """BLOCK elements from `start`, padded with zeros: [1, BLOCK]."""
    columns = (start + tl.arange(0, BLOCK))[None, :]
    return tl.load(pointer + columns, columns < WIDTH, 0.0)


@triton.jit
def add_vector(pointer, values, start, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Atomically add `values` [BLOCK] to the elements from `start`."""
    columns = start + tl.arange(0, BLOCK)
    tl.atomic_add(pointer + columns, values, columns < WIDTH, sem="relaxed")


@triton.jit
def multiply(left, right, ROUNDED: tl.constexpr):
    """left @ right on tensor cores: as accurate as float32, or with bfloat16 factors."""
    if ROUNDED:
        left, right = left.to(tl.bfloat16).to(tl.float32), right.to(tl.bfloat16).to(tl.float32)
        product = tl.dot(left, right, input_precision="tf32")
    else:
        product = tl.dot(left, right, input_precision="tf32x3")
    return product
