"""`ops.block_sum`, forward and backward, with no edges × width tensor."""

from typing import Any

import torch
from torch import Tensor

from neuralkg_sf.data.graph import Graph
from neuralkg_sf.ops.cpu.launch import Kernel, Pointer, get_owner_thread, get_thread_count
from neuralkg_sf.ops.cpu.simd import LANES, fma, load_masked, splat, store_masked, sum_lanes


class BlockSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, messages: Tensor, blocks: Tensor, norm: Tensor, graph: Graph, num_groups: int
    ) -> Tensor:
        group = torch.arange(len(blocks), device="cpu") // (len(blocks) // num_groups)
        ctx.save_for_backward(messages, blocks, norm)
        ctx.edges = (graph.source, graph.relation, graph.target, group)
        out = messages.new_zeros(graph.num_nodes, num_groups, *blocks.shape[2:])
        # Equal ranges of edges, rounded so that one thread has all edges of a target.
        thread_count = get_thread_count()
        bounds = torch.arange(thread_count + 1, device="cpu") * len(norm) // thread_count
        bounds = graph.offsets[torch.searchsorted(graph.offsets, bounds)]
        _forward.launch(thread_count, ctx.edges, bounds, messages, blocks, norm, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        messages, blocks, norm = inputs = ctx.saved_tensors
        grad_messages = messages.new_zeros(messages.shape)
        grad_blocks = blocks.new_zeros(get_thread_count(), *blocks.shape)
        grad_norm = norm.new_empty(len(norm))
        grads = grad_messages, grad_blocks, grad_norm
        _backward.launch(len(grad_blocks), ctx.edges, inputs, grad_output, grads)
        return grad_messages, grad_blocks.sum(0), grad_norm, None, None


@Kernel
def _forward(thread: int, thread_count: int, pointer: Pointer) -> None:
    (source, relation, target, group), bounds, messages, blocks, norm, out = pointer[0]
    _, in_size, out_size, width = blocks.shape
    for edge in range(bounds[thread], bounds[thread + 1]):
        message_start = source[edge] * in_size * width
        block_start = relation[edge] * in_size * out_size * width
        out_start = (target[edge] * out.shape[1] + group[relation[edge]]) * out_size * width
        weight = splat(norm[edge])
        for j in range(out_size):
            for k in range(0, width, LANES):
                count, value = width - k, splat(0.0)
                for i in range(in_size):
                    entry = load_masked(blocks, block_start + (i * out_size + j) * width + k, count)
                    message = load_masked(messages, message_start + i * width + k, count)
                    value = fma(message, entry, value)
                offset = out_start + j * width + k
                value = fma(value, weight, load_masked(out, offset, count))
                store_masked(out, offset, count, value)


@Kernel
def _backward(thread: int, thread_count: int, pointer: Pointer) -> None:
    (source, relation, target, group), (messages, blocks, norm), grad_output, grads = pointer[0]
    grad_messages, grad_blocks, grad_norm = grads[0], grads[1][thread], grads[2]
    (_, in_size, out_size, width), group_count = blocks.shape, grad_output.shape[1]
    for edge in range(len(source)):
        if get_owner_thread(source[edge], thread_count) != thread:
            continue
        block_start = relation[edge] * in_size * out_size * width
        out_start = (target[edge] * group_count + group[relation[edge]]) * out_size * width
        weight, grad_weight = splat(norm[edge]), splat(0.0)
        for i in range(in_size):
            for k in range(0, width, LANES):
                count, message_offset = width - k, (source[edge] * in_size + i) * width + k
                message, grad_weighted = load_masked(messages, message_offset, count), splat(0.0)
                weighted = message * weight
                for j in range(out_size):
                    grad = load_masked(grad_output, out_start + j * width + k, count)
                    offset = block_start + (i * out_size + j) * width + k
                    grad_weighted = fma(grad, load_masked(blocks, offset, count), grad_weighted)
                    value = fma(grad, weighted, load_masked(grad_blocks, offset, count))
                    store_masked(grad_blocks, offset, count, value)
                grad_weight = fma(grad_weighted, message, grad_weight)
                value = load_masked(grad_messages, message_offset, count)
                value = fma(grad_weighted, weight, value)
                store_masked(grad_messages, message_offset, count, value)
        grad_norm[edge] = sum_lanes(grad_weight)
