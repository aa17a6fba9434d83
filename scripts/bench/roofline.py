"""A lower bound on the time of our algorithm on this CPU.

It is the arithmetic of the products and the kernels at the best measured rate, plus Adam's traffic
at the measured bandwidth. Everything else counts as free, so no program reaches it.
"""

from collections import Counter
from contextlib import ExitStack
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.flop_counter import FlopCounterMode

from bench.native import build_workload, sample_test_split
from bench.timing import time_median
from neuralkg_sf.config.options import Config
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.memory import reuse_freed_memory
from neuralkg_sf.models.path_model import MAX_STATE_ELEMENTS
from neuralkg_sf.models.registry import build_model
from neuralkg_sf.ops.cpu import pair_mlp, wide_linear
from neuralkg_sf.ops.cpu.aggregate_project import AggregateProject
from neuralkg_sf.ops.cpu.block_sum import BlockSum
from neuralkg_sf.ops.cpu.norm_update import UpdateState
from neuralkg_sf.ops.cpu.pair_dot import PairDot
from neuralkg_sf.ops.linear import linear
from neuralkg_sf.ops.query_layout import LayerSubgraph


def _count_aggregation_flops(subgraph: LayerSubgraph, *inputs: torch.Tensor) -> int:
    """Five vector instructions for each edge, as multiply-adds, and one matrix for each row."""
    sends_zeros = subgraph.sends_zeros[subgraph.outputs.instance]
    edges = int(subgraph.graph.degree[subgraph.outputs.node[~sends_zeros]].sum())
    return 2 * (
        5 * edges * inputs[0].shape[1] + len(subgraph.input_row) * inputs[-1][:, :, 0].numel()
    )


_KERNEL_FLOPS: dict[tuple[Any, str], Any] = {
    (BlockSum, "apply"): lambda messages, blocks, norm, *_: 2 * len(norm) * blocks[0].numel(),
    (PairDot, "apply"): lambda left, right, rows, _: 2 * len(rows) * left.shape[1],
    (AggregateProject, "apply"): _count_aggregation_flops,
    (UpdateState, "apply"): lambda received, *_: 2 * received.numel() * received.shape[1],
    (pair_mlp, "pair_mlp"): lambda states, rows, hidden, *_: 2 * len(rows) * hidden.numel(),
    (wide_linear, "multiply_wide"): lambda rows, matrix, _: 2 * len(rows) * matrix.numel(),
}


@cache
def measure_peak_rates() -> tuple[float, float]:
    """Return the FLOP/s of a large product, and the bytes/s of a streaming operation."""
    reuse_freed_memory()
    rows, matrix, stream = torch.randn(8192, 512), torch.randn(512, 512), torch.ones(2**27)
    product = min(time_median(lambda: multiply(rows, matrix)) for multiply in (linear, torch.mm))  # noqa: B023
    return 2 * rows.numel() * 512 / product, 2 * stream.nbytes / time_median(stream.neg_)


def describe_machine() -> str:
    flops, bandwidth = measure_peak_rates()
    return (
        f"{torch.get_num_threads()} threads, {flops / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.0f} GB/s"
    )


def estimate_seconds(flop_count: float, byte_count: float) -> float:
    """Return the time of this arithmetic and memory traffic at the peak rates."""
    flops, bandwidth = measure_peak_rates()
    return flop_count / flops + byte_count / bandwidth


def count_work(workload: str, config: Config, dataset: Dataset) -> tuple[float, float]:
    """Return the workload's floating-point operations, and the optimizer's bytes of traffic."""
    (dataset, fraction), counted = sample_test_split(workload, config, dataset), Counter[str]()
    run = build_workload(workload, config, dataset)

    def patch_kernel(kernel: tuple[Any, str]) -> Any:
        apply = getattr(*kernel)

        def count_and_apply(*inputs: Any) -> Any:
            passes = 3 if torch.is_grad_enabled() else 1  # Backward has two products for each one.
            counted["flops"] += passes * _KERNEL_FLOPS[kernel](*inputs)
            return apply(*inputs)

        return patch.object(*kernel, count_and_apply)

    with ExitStack() as stack, FlopCounterMode(display=False) as products:
        if workload == "step":
            # The counter cannot follow a batch that is split into micro-batches.
            stack.enter_context(patch.dict(MAX_STATE_ELEMENTS, cpu=2**40))
        for kernel in _KERNEL_FLOPS:
            stack.enter_context(patch_kernel(kernel))
        run()
    # Adam reads a weight, its gradient and two moments, and writes three of them.
    traffic = 7 * sum(weight.nbytes for weight in build_model(config, dataset).parameters())
    flop_count = (counted["flops"] + products.get_total_flops()) / fraction
    return flop_count, traffic if workload == "step" else 0
