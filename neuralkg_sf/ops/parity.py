"""Compares the Triton kernels with their torch references, on small seeded inputs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from neuralkg_sf.config.options import Backend
from neuralkg_sf.data.graph import Graph
from neuralkg_sf.ops.aggregate_project import aggregate_project
from neuralkg_sf.ops.backend import autocast, use_backend
from neuralkg_sf.ops.blend import blend
from neuralkg_sf.ops.block_sum import block_sum
from neuralkg_sf.ops.complex_product import complex_product
from neuralkg_sf.ops.cubed_norm import cubed_norm
from neuralkg_sf.ops.incident_mean import incident_mean
from neuralkg_sf.ops.norm_update import gated_message, update_state
from neuralkg_sf.ops.normalize_tanh import normalize_tanh
from neuralkg_sf.ops.pair_dot import pair_dot
from neuralkg_sf.ops.pair_mlp import pair_mlp
from neuralkg_sf.ops.query_layout import QueryLayout
from neuralkg_sf.ops.receptive_field import plan_subgraphs
from neuralkg_sf.ops.sample_gate import sample_gate

# Above what TF32 products in the reference would cause, and far below a wrong result.
TOLERANCE = 5e-3
_NUM_NODES, _NUM_RELATIONS = 9, 4


class ParityCase(NamedTuple):
    """A call of one operation, and the tensors whose gradients to compare."""

    run: Callable[[], Tensor]
    leaves: Sequence[Tensor] = ()


def build_cases(
    device: torch.device, width: int = 32, num_edges: int = 300, seed: int = 0
) -> dict[str, ParityCase]:
    """Return a case for each operation with a Triton kernel.

    The graph has a hub, loops, repeated and masked edges, and a node that receives none.
    """
    generator, nodes = torch.Generator().manual_seed(seed), _NUM_NODES

    def sample_indices(high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=generator, device="cpu").to(device)

    def sample_leaves(*shapes: tuple[int, ...], step: float = 2**-10) -> list[Tensor]:
        values = (torch.randn(shape, generator=generator, device="cpu") for shape in shapes)
        return [(each / step).round().mul(step).to(device).requires_grad_() for each in values]

    sizes = (nodes, _NUM_RELATIONS, nodes - 1)
    triples = torch.stack([sample_indices(size, num_edges) for size in sizes], dim=1)
    triples[: num_edges * 9 // 10, 2] = 0
    graph = Graph.from_triples(triples, nodes).mask_edges(sample_indices(5, num_edges) > 0)
    layout = QueryLayout.from_queries(sample_indices(nodes, 3), torch.arange(3).to(device) % 2, 2)
    targets = sample_indices(nodes, 3, 2) * torch.arange(2).to(device)
    with use_backend("torch"):
        subgraph = plan_subgraphs(graph, layout, targets, 2)[1]

    def plan() -> Tensor:
        # On a sparse graph, a query reads some nodes from its base instance.
        sparse = graph.mask_edges(graph.edge_id % 3 == 0).mask_edges(graph.target > 0)
        subgraphs = plan_subgraphs(sparse, layout, targets, 2)
        columns = [(each.outputs.offsets, each.outputs.node, each.input_row) for each in subgraphs]
        return torch.cat([column for level in columns for column in level])

    rows, other_rows = sample_indices(nodes, 2, num_edges)
    matrix, states, edge_rows = (width, width), (nodes, width), (num_edges, width)
    blocks = sample_leaves((nodes, 2, width), (_NUM_RELATIONS, 2, 2, width), (num_edges,))
    pairs = sample_leaves(states, states)
    paired = sample_leaves((nodes, 2 * width), (nodes, 2 * width))
    blended = sample_leaves(edge_rows, edge_rows, (num_edges, 1))
    logit, noise = sample_leaves((num_edges,), (nodes,))
    normalized = sample_leaves(edge_rows, *[(width,)] * 4)
    normalized[2].data.abs_()
    updated = sample_leaves(edge_rows, states, matrix, (3, width))
    gated = sample_leaves(edge_rows, edge_rows, (num_edges,), (3, width))
    mlp = sample_leaves(states, (width, 2 * width), (nodes, 2 * width), (2 * width,))
    # Coarse values tie for the maximum and the minimum, as ReLU's zeros do.
    messages = (len(subgraph.inputs.node), width), (2, _NUM_RELATIONS, width), (5, width)
    aggregated = [*sample_leaves(*messages, step=1), *sample_leaves((4, width, 3, width))]
    scalers = sample_leaves((num_edges + 1, 3))[0].detach()
    return {
        "block_sum": ParityCase(
            lambda: block_sum(graph, blocks[0], blocks[1], blocks[2], 2), blocks
        ),
        "pair_dot": ParityCase(lambda: pair_dot(pairs[0], pairs[1], rows, other_rows), pairs),
        "cubed_norm": ParityCase(
            lambda: torch.stack([cubed_norm(paired[i], targets[:, 1], i > 0, 2.0) for i in (0, 1)]),
            paired,
        ),
        "complex_product": ParityCase(lambda: complex_product(*paired), paired),
        "blend": ParityCase(lambda: blend(*blended), blended),
        "sample_gate": ParityCase(
            lambda: sample_gate(logit, noise.detach(), rows, other_rows > 2), [logit]
        ),
        "incident_mean": ParityCase(lambda: incident_mean(graph, logit)),
        "normalize_tanh": ParityCase(lambda: normalize_tanh(*normalized, epsilon=0.1), normalized),  # type: ignore[arg-type, misc]
        "update_state": ParityCase(
            lambda: update_state(updated[0], updated[1], rows, *updated[2:]), updated
        ),
        "gated_message": ParityCase(lambda: gated_message(*gated), gated),
        "pair_mlp": ParityCase(
            lambda: pair_mlp(mlp[0], rows, mlp[1], mlp[2], other_rows - 1, mlp[3])
        ),
        "plan_subgraphs": ParityCase(plan),
        "aggregate_project": ParityCase(
            lambda: aggregate_project(subgraph, *aggregated[:3], scalers, aggregated[3]),  # type: ignore[call-arg]
            aggregated,
        ),
        "aggregate_log_mean": ParityCase(
            lambda: aggregate_project(subgraph, *aggregated[:3], scalers, aggregated[3][:2]),  # type: ignore[call-arg]
            aggregated,
        ),
    }


def measure_error(case: ParityCase) -> float:
    """Return the largest ‖kernel - reference‖ / ‖reference‖ among the output and the gradients.

    It is infinite if shapes or integers differ, or if the kernel gives a NaN.
    """
    max_error = 0.0
    for actual, expected in zip(_evaluate(case, "triton"), _evaluate(case, "torch"), strict=True):
        if not torch.equal(actual, expected):
            if actual.shape != expected.shape or not expected.is_floating_point():
                return torch.inf
            max_error = max(
                max_error, float(((actual - expected).norm() / expected.norm()).nan_to_num())
            )
            max_error = torch.inf if actual.isnan().any() else max_error
    return max_error


def _evaluate(case: ParityCase, backend: Backend) -> list[Tensor]:
    with use_backend(backend), autocast(None), torch.set_grad_enabled(bool(case.leaves)):
        output = case.run()
        if not case.leaves:
            return [output]
        probe = torch.arange(1, output.numel() + 1, device=output.device).sin().view_as(output)
        gradients = torch.autograd.grad(output, list(case.leaves), probe, materialize_grads=True)
    return [output.detach(), *gradients]


def find_mismatch(device: torch.device) -> str | None:
    """Return a description of the first kernel that differs from its reference, if any."""
    for name, case in build_cases(device).items():
        if (error := measure_error(case)) > TOLERANCE:
            return f"{name} differs from its reference by a relative error of {error:.2g}"
    return None
