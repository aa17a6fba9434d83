"""`ops.block_sum`. A program takes a tile of edges, so many programs share a hub."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from neuralkg_sf.ops.gpu.launch import (
    MAX_REGISTERS,
    ceil_div,
    define_gradient,
    define_operator,
    get_block_size,
    launch,
    make_shards,
)
from neuralkg_sf.ops.gpu.tiles import get_rows

_TILE_ELEMENTS = 512


@define_operator
def block_sum(
    messages: Tensor,
    blocks: Tensor,
    norm: Tensor,
    source: Tensor,
    relation: Tensor,
    target: Tensor,
    num_nodes: int,
    num_groups: int,
    norm_requires_grad: bool,
) -> Tensor:
    output = messages.new_zeros(num_nodes, num_groups, *blocks.shape[2:])
    _launch(_forward, (messages, blocks, norm, source, relation, target), num_groups, output)
    return output


@define_gradient(block_sum)
def block_sum_backward(grad_output: Tensor, *arguments: Any) -> list[Tensor]:
    *inputs, _, num_groups, norm_requires_grad = arguments
    messages, blocks, norm = inputs[:3]
    grad_messages, shards = messages.new_zeros(messages.shape), make_shards(blocks)
    grads = [grad_messages, shards, norm.new_zeros(norm.shape) if norm_requires_grad else None]
    _launch(_backward, inputs, num_groups, grad_output, *grads, len(shards), blocks.numel())
    return [grad_messages, shards.sum(0), *grads[2 : 2 + norm_requires_grad]]  # type: ignore[list-item]


def _launch(kernel: Any, inputs: Any, num_groups: int, *others: Any) -> None:
    (num_relations, ins, outs, width), edge_count = inputs[1].shape, inputs[2].shape[0]
    block = get_block_size(width, maximum=64)
    edges = min(128, _TILE_ELEMENTS // block)
    launch(
        kernel, (ceil_div(edge_count, edges), ceil_div(width, block)),
        *inputs, *others, edge_count, num_relations // num_groups,
        GROUPS=num_groups, INS=ins, OUTS=outs, WIDTH=width, EDGES=edges, BLOCK=block,
        maxnreg=MAX_REGISTERS,
    )  # fmt: skip


@triton.jit
def _locate_edges(
    norm, source, relation, target, edge_count, group_size, GROUPS, INS, OUTS, WIDTH, EDGES, BLOCK
):
    """This program's edges, mask and weights, and the offsets into each of the three tensors."""
    edge, is_edge = get_rows(tl.program_id(0), edge_count, EDGES)
    k = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    relation_id = tl.load(relation + edge, is_edge, 0)[:, None]
    row = tl.load(target + edge, is_edge, 0)[:, None] * GROUPS + relation_id // group_size
    message_offset = tl.load(source + edge, is_edge, 0)[:, None] * (INS * WIDTH) + k
    block_offset = relation_id * (INS * OUTS * WIDTH) + k
    weight, mask = tl.load(norm + edge, is_edge, 0.0)[:, None], is_edge[:, None] & (k < WIDTH)
    return edge, mask, weight, message_offset, block_offset, row * (OUTS * WIDTH) + k


@triton.jit(do_not_specialize=["edge_count", "group_size"])
def _forward(
    messages, blocks, norm, source, relation, target, output, edge_count, group_size,
    GROUPS: tl.constexpr, INS: tl.constexpr, OUTS: tl.constexpr, WIDTH: tl.constexpr,
    EDGES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    _edge, mask, weight, message_offset, block_offset, output_offset = _locate_edges(
        norm, source, relation, target, edge_count, group_size,
        GROUPS, INS, OUTS, WIDTH, EDGES, BLOCK,
    )  # fmt: skip
    for j in range(OUTS):
        total = tl.zeros((EDGES, BLOCK), tl.float32)
        for i in range(INS):
            entry = tl.load(blocks + block_offset + (i * OUTS + j) * WIDTH, mask, 0.0)
            total += tl.load(messages + message_offset + i * WIDTH, mask, 0.0) * entry
        tl.atomic_add(output + output_offset + j * WIDTH, total * weight, mask, sem="relaxed")


@triton.jit(do_not_specialize=["edge_count", "group_size", "shard_count"])
def _backward(
    messages, blocks, norm, source, relation, target, grad_output, grad_messages, grad_blocks,
    grad_norm, shard_count, shard_size, edge_count, group_size,
    GROUPS: tl.constexpr, INS: tl.constexpr, OUTS: tl.constexpr, WIDTH: tl.constexpr,
    EDGES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    edge, mask, weight, message_offset, block_offset, output_offset = _locate_edges(
        norm, source, relation, target, edge_count, group_size,
        GROUPS, INS, OUTS, WIDTH, EDGES, BLOCK,
    )  # fmt: skip
    shard = grad_blocks + (edge % shard_count)[:, None] * shard_size
    grad_weight = tl.zeros((EDGES, BLOCK), tl.float32)
    for i in range(INS):
        message = tl.load(messages + message_offset + i * WIDTH, mask, 0.0)
        total = tl.zeros((EDGES, BLOCK), tl.float32)
        for j in range(OUTS):
            offset = block_offset + (i * OUTS + j) * WIDTH
            grad = tl.load(grad_output + output_offset + j * WIDTH, mask, 0.0)
            total += grad * tl.load(blocks + offset, mask, 0.0)
            tl.atomic_add(shard + offset, grad * message * weight, mask, sem="relaxed")
        pointer = grad_messages + message_offset + i * WIDTH
        tl.atomic_add(pointer, total * weight, mask, sem="relaxed")
        grad_weight += total * message
    if grad_norm is not None:
        tl.atomic_add(grad_norm + edge, tl.sum(grad_weight, 1), edge < edge_count, sem="relaxed")
