"""Compares each Numba kernel with its torch reference, by relative error."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from graphs import assert_all_close, compute_gradients, make_random_dataset

from neuralkg_sf.data.graph import Graph
from neuralkg_sf.errors import UserError
from neuralkg_sf.ops import linear
from neuralkg_sf.ops.aggregate_project import aggregate_project
from neuralkg_sf.ops.backend import use_backend
from neuralkg_sf.ops.bce_gradient import replace_with_bce_gradient
from neuralkg_sf.ops.blend import blend
from neuralkg_sf.ops.block_sum import block_sum
from neuralkg_sf.ops.count_higher_scores import count_higher_scores
from neuralkg_sf.ops.cpu import aggregate_tiles
from neuralkg_sf.ops.cpu.buffers import allocate_output
from neuralkg_sf.ops.cpu.launch import Kernel
from neuralkg_sf.ops.cpu.tiles import TILE_ROWS
from neuralkg_sf.ops.dropout import sample_dropout
from neuralkg_sf.ops.norm_update import gated_message, update_state
from neuralkg_sf.ops.pair_dot import pair_dot
from neuralkg_sf.ops.pair_mlp import pair_mlp
from neuralkg_sf.ops.query_layout import LayerSubgraph, QueryLayout
from neuralkg_sf.ops.receptive_field import plan_subgraphs

WIDTHS = [1, 7, 32, 45]
TOLERANCE = 1e-4


def make_leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def make_graph(seed):
    """Return a graph with 6 relations. Seed 0 gives one without edges."""
    graph = make_random_dataset(seed, num_entities=70, num_triples=90).graph
    return graph.select_edges(torch.rand(len(graph.source)) < (0.9 if seed else 0))


def make_graph_with_hub(num_nodes, num_edges, hub_degree):
    triples = torch.randint(num_nodes, (num_edges, 3)) % torch.tensor([num_nodes, 6, num_nodes])
    triples[:hub_degree, 2] = 0
    return Graph.from_triples(triples, num_nodes)


def make_layout(graph, num_queries, num_groups):
    sources = torch.randint(graph.num_nodes, (num_queries,))
    return QueryLayout.from_queries(sources, torch.arange(num_queries) % num_groups, num_groups)


@contextmanager
def expect_kernel_launch(is_expected):
    with patch.object(Kernel, "launch", autospec=True, side_effect=Kernel.launch) as launch:
        yield
    assert launch.called == is_expected


def run_both_backends(operation):
    """Return `operation()` from the kernels and from the reference, and check the dispatch."""
    with expect_kernel_launch(True):
        actual = operation()
    with use_backend("torch"), expect_kernel_launch(False):
        return actual, operation()


def assert_backends_agree(operation, inputs, atol=0.0):
    actual, expected = run_both_backends(lambda: compute_gradients(operation(), inputs))
    assert_all_close(actual, expected, TOLERANCE, atol)


def assert_aggregation_agrees(subgraph, width, num_statistics=4, num_scalers=3):
    *operands, weight = make_leaves(
        (len(subgraph.inputs.node), width),
        (2, 6, width),
        (len(subgraph.layout.source), width),
        (num_statistics, width, num_scalers, width),
    )
    for tensor in operands:  # Integers tie for the maximum and minimum, as ReLU's zeros do.
        tensor.data.round_()
    messages, relations, boundary = operands
    scalers = torch.rand(subgraph.graph.max_degree + 1, num_scalers)
    is_sender = ~subgraph.sends_zeros[subgraph.inputs.instance, None]
    assert_backends_agree(
        lambda: aggregate_project(
            subgraph, messages * is_sender, relations, boundary, scalers, weight
        ),
        [*operands, weight],
    )


def plan_layers(graph, num_queries, num_candidates):
    targets = torch.randint(graph.num_nodes, (num_queries, num_candidates))
    first, *others = plan_subgraphs(graph, make_layout(graph, num_queries, 2), targets, 3)
    return [replace(first, is_first=True), *others]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(
    ("in_size", "out_size", "num_groups"), [(1, 1, 2), (3, 3, 1), (1, 4, 1), (2, 1, 2)]
)
def test_block_sum_matches_reference(thread_count, seed, width, in_size, out_size, num_groups):
    graph = make_graph(seed)
    inputs = make_leaves(
        (graph.num_nodes, in_size, width), (6, in_size, out_size, width), (len(graph.source),)
    )
    assert_backends_agree(lambda: block_sum(graph, *inputs, num_groups), inputs)


@pytest.mark.parametrize("pair_count", [0, 200])
@pytest.mark.parametrize("width", WIDTHS)
def test_pair_dot_matches_reference(thread_count, pair_count, width):
    inputs = make_leaves((9, width), (14, width))
    rows = torch.randint(9, (pair_count,)), torch.randint(14, (pair_count,))
    assert_backends_agree(lambda: pair_dot(*inputs, *rows), inputs)


@pytest.mark.parametrize("shape", [(1000, 301, 203), (77, 3001, 150), (2**19, 64, 1)])
def test_linear_as_convolution_matches_reference(monkeypatch, shape):
    monkeypatch.setattr(linear, "_is_convolution_faster", lambda: True)
    inputs = make_leaves(shape[:2], shape[1:], shape[2:])
    actual, expected = linear.linear(*inputs), inputs[0] @ inputs[1] + inputs[2]
    assert actual.grad_fn.name() == "ConvolutionLinearBackward"
    assert_all_close(*(compute_gradients(out, inputs) for out in (actual, expected)), TOLERANCE)


@pytest.mark.parametrize("has_bias", [False, True])
def test_linear_with_many_columns_matches_reference(monkeypatch, thread_count, has_bias):
    monkeypatch.setattr(linear, "_is_convolution_faster", lambda: False)
    monkeypatch.setattr(linear, "_is_amd", lambda: True)
    rows, transposed, *bias = inputs = make_leaves((131, 37), (8201, 37), (8201,))[: 2 + has_bias]
    assert_backends_agree(lambda: linear.linear(rows, transposed.T, *bias), inputs)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(("mean", "std"), [(0, 1), (-10, 1), (0, 100)])
@pytest.mark.parametrize("label", [0, 0.01])
def test_bce_gradient_matches_reference(thread_count, width, mean, std, label):
    scores = torch.randn(50, width) * std + mean

    def compute_total_and_gradient():
        gradient = scores.clone()
        return replace_with_bce_gradient(gradient, label), gradient

    assert_all_close(*run_both_backends(compute_total_and_gradient), 2e-6)


def test_bce_gradient_propagates_nan():
    assert replace_with_bce_gradient(torch.tensor([[0.0, torch.nan]]), 0).isnan()


@pytest.mark.parametrize(
    ("features", "capability", "variables", "expected"),
    [
        ("+sse4a", "AVX512", {}, True),
        ("+sse4a", "AVX2", {}, False),
        ("+sse4a", "AVX512", {"ONEDNN_MAX_CPU_ISA": "avx2_vnni"}, False),
        ("+sse4a", "AVX512", {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE"}, True),
        ("-sse4a", "AVX512", {}, False),
        ("-sse4a", "AVX512", {"MKL_ENABLE_INSTRUCTIONS": "AVX2"}, True),
    ],
)
def test_linear_selects_form_by_processor(monkeypatch, features, capability, variables, expected):
    monkeypatch.setattr("neuralkg_sf.ops.cpu.simd.CPU_FEATURES", features)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    with patch.dict("os.environ", variables, clear=True):
        is_selected = linear._is_convolution_faster.__wrapped__()
    assert is_selected == (expected and torch.backends.mkldnn.is_available())


@pytest.mark.parametrize("column_count", [1, 37, 1000])
def test_count_higher_scores_matches_reference(thread_count, column_count):
    scores, rows = torch.randint(5, (6, column_count)).float(), torch.randint(6, (20,))
    actual, expected = run_both_backends(lambda: count_higher_scores(scores, rows, scores[rows, 0]))
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("num_queries", "num_groups"), [(1, 1), (5, 2), (150, 7)])
@pytest.mark.parametrize("num_candidates", [None, 3])
def test_plan_subgraphs_matches_reference(seed, num_queries, num_groups, num_candidates):
    graph = make_graph(seed)
    layout = make_layout(graph, num_queries, num_groups)
    targets = num_candidates and torch.randint(graph.num_nodes, (num_queries, num_candidates))
    plans = run_both_backends(lambda: plan_subgraphs(graph, layout, targets, 3))
    for actual, expected in zip(*plans, strict=True):
        assert torch.equal(actual.inputs.node, expected.inputs.node)
        assert torch.equal(actual.outputs.offsets, expected.outputs.offsets)
        assert torch.equal(actual.outputs.node, expected.outputs.node)
        assert torch.equal(actual.input_row, expected.input_row)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(("num_statistics", "num_scalers"), [(1, 1), (2, 1), (4, 3)])
def test_aggregate_project_matches_reference(
    thread_count, seed, width, num_statistics, num_scalers
):
    for subgraph in plan_layers(make_graph(seed), 9, 20):
        assert_aggregation_agrees(subgraph, width, num_statistics, num_scalers)


@pytest.mark.parametrize("width", [7, 45])
def test_aggregate_project_with_full_tiles_and_a_hub(thread_count, width):
    graph = make_graph_with_hub(300, 3000, hub_degree=2300)
    assert graph.degree.bincount().max() > TILE_ROWS
    assert graph.max_degree > aggregate_tiles._TILE_EDGES
    for subgraph in plan_layers(graph, 2, 600):
        assert_aggregation_agrees(subgraph, width)


def test_aggregate_project_with_several_sorted_blocks(thread_count):
    graph = make_graph_with_hub(2 * aggregate_tiles._SORTED_ROWS + 99, 50_000, hub_degree=200)
    assert_aggregation_agrees(LayerSubgraph.for_base(graph), 3)


def test_aggregate_project_refuses_offsets_beyond_limit(monkeypatch):
    monkeypatch.setattr("neuralkg_sf.ops.cpu.aggregate_project._MAX_ELEMENTS", 100)
    with pytest.raises(UserError, match="70 rows"):
        assert_aggregation_agrees(LayerSubgraph.for_base(make_graph(1)), 7)


def test_aggregate_project_skips_masked_edges():
    graph = make_graph(1)
    masked = graph.mask_edges(torch.rand(len(graph.source)) < 0.5)
    assert_aggregation_agrees(LayerSubgraph.for_base(masked), 7)


@pytest.mark.parametrize("row_count", [0, 1, 150])
@pytest.mark.parametrize("width", WIDTHS)
def test_update_state_matches_reference(thread_count, row_count, width):
    inputs = make_leaves((row_count, width), (2000, width), (width, width), (3, width))
    input_row = torch.randint(40, (row_count,)) * 50  # With many duplicates.
    assert_backends_agree(
        lambda: update_state(*inputs[:2], input_row, *inputs[2:]),
        inputs,
        atol=1e-3 if width == 1 else 0,  # LayerNorm of one channel is constant.
    )


@pytest.mark.parametrize("row_count", [0, 1, 150])
@pytest.mark.parametrize("width", WIDTHS)
def test_gated_message_matches_reference(thread_count, row_count, width):
    inputs = make_leaves((row_count, width), (row_count, width), (row_count,), (3, width))
    assert_backends_agree(lambda: gated_message(*inputs), inputs, atol=1e-3 if width == 1 else 0)


@pytest.mark.parametrize("row_count", [0, 1, 150])
@pytest.mark.parametrize(("width", "gate_count"), [(1, 1), (45, 1), (64, 1), (20, 5), (7, 7)])
def test_blend_matches_reference(thread_count, row_count, width, gate_count):
    inputs = make_leaves((row_count, width), (row_count, width), (row_count, gate_count))
    assert_backends_agree(lambda: blend(*inputs), inputs)


@pytest.mark.parametrize("row_count", [0, 1, 2000])
@pytest.mark.parametrize("width", WIDTHS)
@torch.no_grad()
def test_pair_mlp_matches_reference(thread_count, row_count, width):
    states, hidden, biases, output = make_leaves((9, width), (width, 50), (4, 50), (50,))
    rows, bias_index = torch.randint(9, (row_count,)), torch.randint(-1, 4, (row_count,))
    bias_index[100:900] = -1
    actual, expected = run_both_backends(
        lambda: pair_mlp(states, rows, hidden, biases, bias_index, output)
    )
    assert_all_close([actual], [expected], TOLERANCE)


@pytest.mark.parametrize("part_count", [3, 16])
def test_kernels_match_references_with_more_parts_than_cores(monkeypatch, part_count):
    for module in ("aggregate_project", "block_sum", "norm_update"):
        monkeypatch.setattr(f"neuralkg_sf.ops.cpu.{module}.get_thread_count", lambda: part_count)
    graph = make_graph(1)
    for subgraph in plan_layers(graph, 3, 20):
        assert_aggregation_agrees(subgraph, 7)
    inputs = make_leaves((graph.num_nodes, 2, 7), (6, 2, 2, 7), (len(graph.source),))
    assert_backends_agree(lambda: block_sum(graph, *inputs), inputs)
    inputs = make_leaves((150, 7), (9000, 7), (7, 7), (3, 7))
    input_row = torch.randint(9000, (150,))
    assert_backends_agree(lambda: update_state(*inputs[:2], input_row, *inputs[2:]), inputs)


@pytest.mark.parametrize("shape", [(3, 5), (2**16 + 1, 17)])
def test_allocate_output_is_contiguous_and_aligned(shape):
    out = allocate_output(*shape)
    assert out.shape == shape and out.is_contiguous() and out.data_ptr() % 64 == 0


def test_sample_dropout_keeps_the_mean_and_reuses_its_mask():
    ones = torch.ones(999, 101)
    apply_mask = sample_dropout(ones, 0.3, training=True)
    assert (apply_mask(ones) == 0).float().mean() == pytest.approx(0.3, abs=0.01)
    assert apply_mask(ones).mean() == pytest.approx(1, abs=0.01)
    assert torch.equal(apply_mask(2 * ones), 2 * apply_mask(ones))
    assert torch.equal(sample_dropout(ones, 0.3, training=False)(ones), ones)
