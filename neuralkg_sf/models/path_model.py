"""The base of NBFNet and RuleNBFNet, computed exactly on each query's receptive field."""

import math
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from neuralkg_sf.config.options import ModelOptions
from neuralkg_sf.config.sections import option
from neuralkg_sf.data.graph import Graph
from neuralkg_sf.models.base import LinkPredictor, MicroBatch, Scorer
from neuralkg_sf.nn.gate import GateInput
from neuralkg_sf.nn.layers.nbfnet import QueryContext
from neuralkg_sf.nn.pair_decoder import PairDecoder
from neuralkg_sf.nn.stack import SelfFilteredStack, StackTrace, select_rows
from neuralkg_sf.ops.query_layout import LayerSubgraph, QueryLayout, TabulatedNodeIndex
from neuralkg_sf.ops.receptive_field import plan_fully_adjacent, plan_subgraphs

# The most state elements in memory: of one layer when ranking, and of all layers when training.
MAX_STATE_ELEMENTS = {"cpu": 2**25, "cuda": 2**28}
_GPU_BYTES_PER_ELEMENT = 128  # Training keeps about 40; the rest is for gradients and planning.
_MAX_CACHED_ELEMENTS = 2**27


class PathModel(LinkPredictor):
    """Runs the layers once for each query (s, q), from the boundary: q at s and zero elsewhere.

    Unless `gate_unreached`, a node that s has not reached yet keeps an open gate. That departs
    from the paper, and lets queries of different relations share a base instance.
    """

    class Options(ModelOptions):
        gate_unreached: bool = option(False, "Also gate nodes that the source has not reached.")

    min_epochs, min_steps = 1, 300
    is_inductive = True
    explanation = "paths"
    stack: SelfFilteredStack
    decoder: PairDecoder

    @property
    @abstractmethod
    def has_base_per_relation(self) -> bool:
        """Whether the states outside a query's receptive field depend on its relation."""

    @abstractmethod
    def encode(
        self, graph: Graph, entities: Tensor | None = None, edge_weight: Tensor | None = None
    ) -> "PathScorer": ...

    def compute_entity_states(
        self, graph: Graph, query: Tensor | None, trace: StackTrace
    ) -> Tensor:
        if query is None:
            raise ValueError("A path model's entity states depend on a query")
        return self.encode(graph).compute_pair_states(query[:1], query[1:], trace)


class QueryPlan(NamedTuple):
    """The rows to compute for B queries.

    Attributes:
        relations: [B].
        targets: The entities to score, [B, k]; None for all.
        group_relations: The query relation of each group's base instance, [groups].
        subgraphs: One for each layer.
        all_node_rows: For FA, each query's last input row for every node, [B, N].
    """

    relations: Tensor
    targets: Tensor | None
    group_relations: Tensor
    subgraphs: list[LayerSubgraph]
    all_node_rows: Tensor | None

    def count_rows(self) -> int:
        """Return the number of state rows that the backward pass keeps."""
        pooled_count = 0 if self.all_node_rows is None else self.all_node_rows.numel()
        return pooled_count + sum(len(subgraph.input_row) for subgraph in self.subgraphs)

    def get_instance_relations(self) -> Tensor:
        """Return the query relation of each instance, [C]."""
        layout = self.subgraphs[0].layout
        relations = self.group_relations[layout.group]
        return relations.index_copy_(0, layout.query_instance, self.relations)


class QueryEncoding(NamedTuple):
    """What a model derives from the query relations of a plan.

    Attributes:
        queries: Query vectors, for the boundary and the decoder: [K, d].
        instance_query: Each instance's row of `queries`, [C].
        layer_input: The `queries` of a `QueryContext`.
        features: Its `compute_features`, by layer index.
    """

    queries: Tensor
    instance_query: Tensor
    layer_input: Tensor
    features: Mapping[int, Callable[[LayerSubgraph], Tensor]] = {}


@dataclass(frozen=True)
class PathScorer(Scorer):
    """A `PathModel` on one graph. All its micro-batches share one sample of gate `noise`."""

    model: PathModel
    graph: Graph
    scalers: Tensor
    edge_weight: Tensor | None
    noise: Tensor | None
    _base_states: dict[int, list[Tensor]] = field(default_factory=dict)
    _cache_lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def device(self) -> torch.device:
        return self.scalers.device

    @property
    def max_queries(self) -> int:
        elements_per_query = self.graph.num_nodes * self.model.options.width
        return max(1, self._max_elements // elements_per_query)

    @property
    def _max_elements(self) -> int:
        limit = MAX_STATE_ELEMENTS[self.device.type]
        if self.device.type != "cuda":
            return limit
        memory = torch.cuda.get_device_properties(self.device).total_memory
        return min(limit, memory // _GPU_BYTES_PER_ELEMENT)

    def score(
        self,
        heads: Tensor,
        relations: Tensor,
        candidates: Tensor | None = None,
        shared_candidates: Tensor | None = None,
    ) -> Tensor:
        targets = _join_candidates(candidates, shared_candidates)
        return self._score_plan(self._plan(heads, relations, targets))

    def plan_micro_batches(
        self,
        heads: Tensor,
        relations: Tensor,
        candidates: Tensor | None = None,
        shared_candidates: Tensor | None = None,
    ) -> Iterator[MicroBatch]:
        targets = _join_candidates(candidates, shared_candidates)
        pending: list[Tensor | None] = [None]
        while pending:
            rows = pending.pop()
            part = select_rows(heads, rows), select_rows(relations, rows)
            plan = self._plan(*part, None if targets is None else select_rows(targets, rows))
            part_count = self._count_micro_batches(plan)
            if min(part_count, len(plan.relations)) <= 1:
                yield MicroBatch(rows, partial(self._score_plan, plan))
                continue
            # Queries of one relation share a base instance if they are in one micro-batch.
            rows = relations.argsort(stable=True) if rows is None else rows
            pending += reversed(rows.split(math.ceil(len(rows) / part_count)))

    @abstractmethod
    def encode_queries(self, plan: QueryPlan) -> QueryEncoding:
        """Compute the vectors of the query relations of `plan`."""

    def compute_pair_states(self, head: Tensor, relation: Tensor, trace: StackTrace) -> Tensor:
        """Return every node's final state, [N, d], under one query (`head` [1], `relation` [1])."""
        plan = self._plan(head, relation, None)
        last, nodes = plan.subgraphs[-1], torch.arange(self.graph.num_nodes, device=self.device)
        rows = last.find_output_rows(last.layout.query_instance, nodes)
        return select_rows(self._propagate(plan, self.encode_queries(plan), trace), rows)

    def _count_micro_batches(self, plan: QueryPlan) -> int:
        """Return into how many parts to split `plan`, so that each part's states fit in memory."""
        row_count, max_rows = plan.count_rows(), self._max_elements / self.model.options.width
        if row_count > max_rows and self.device.type == "cpu" and len(plan.group_relations) == 1:
            # Each part repeats the base instance. On a large graph that would be most of the work,
            # so parts may have up to four times the usual number of rows.
            base_count = sum(int(subgraph.outputs.offsets[1]) for subgraph in plan.subgraphs)
            if base_count < 3 * max_rows:
                max_rows = min(max(max_rows, 4 * base_count), 4 * max_rows)
                return math.ceil((row_count - base_count) / (max_rows - base_count))
        return math.ceil(row_count / max_rows)

    def _plan(self, heads: Tensor, relations: Tensor, targets: Tensor | None) -> QueryPlan:
        if self.model.has_base_per_relation:
            group_relations, groups = relations.unique(return_inverse=True)
        else:
            group_relations, groups = relations.new_zeros(1), torch.zeros_like(relations)
        layout = QueryLayout.from_queries(heads, groups, len(group_relations))
        arguments = (self.graph, layout, targets, self.model.options.num_layers)
        if self.model.options.method == "fa":
            subgraphs, all_node_rows = plan_fully_adjacent(*arguments)
        else:
            subgraphs, all_node_rows = plan_subgraphs(*arguments), None
        subgraphs[0] = replace(subgraphs[0], is_first=True)
        return QueryPlan(relations, targets, group_relations, subgraphs, all_node_rows)

    def _score_plan(self, plan: QueryPlan) -> Tensor:
        encoding, last, targets = self.encode_queries(plan), plan.subgraphs[-1], plan.targets
        states = self._propagate(plan, encoding)
        if targets is None and not isinstance(last.outputs, TabulatedNodeIndex):
            return self._score_all_nodes(states, plan, encoding)
        if targets is None:  # On a GPU, decoding every pair costs less than a loop over relations.
            targets = torch.arange(self.graph.num_nodes, device=self.device)
        instances = last.layout.query_instance[:, None]
        rows = last.find_output_rows(instances, targets)
        index = encoding.instance_query[instances].expand_as(rows).flatten()
        return self.model.decoder(states, rows.flatten(), encoding.queries, index).view(rows.shape)

    def _propagate(
        self, plan: QueryPlan, encoding: QueryEncoding, trace: StackTrace | None = None
    ) -> Tensor:
        """Return the states of the last layer's output rows, [rows, d]."""
        model, subgraphs, queries = self.model, plan.subgraphs, encoding.queries
        is_query = subgraphs[0].layout.source >= 0
        boundary = select_rows(queries, encoding.instance_query) * is_query[:, None]
        gated_index = encoding.instance_query
        if not model.options.gate_unreached:
            gated_index = torch.where(is_query, encoding.instance_query, -1)

        def get_gate_input(index: int) -> GateInput:
            # A node is reached if its input state is the query's own, and not the base state.
            subgraph = subgraphs[index]
            query_index = select_rows(gated_index, subgraph.inputs.instance)
            query_index = select_rows(query_index, subgraph.input_row)
            return GateInput(
                lambda state: model.decoder(state, subgraph.input_row, queries, query_index),
                self.graph.num_nodes,
                subgraph.outputs.node,
                query_index >= 0,
            )

        base_states = self._find_base_states(plan, encoding)
        contexts = self._build_contexts(plan, encoding, boundary, base_states)
        # Before the first layer, a query's only row is its source.
        state = select_rows(boundary, subgraphs[0].inputs.instance)
        return model.stack(state, contexts, get_gate_input, self.noise, trace)

    def _build_contexts(
        self,
        plan: QueryPlan,
        encoding: QueryEncoding,
        boundary: Tensor,
        base_states: Sequence[Tensor | None],
    ) -> list[QueryContext]:
        shared = (
            encoding.layer_input,
            boundary,
            self.scalers,
            self.edge_weight,
            plan.all_node_rows,
        )
        return [
            QueryContext(subgraph, *shared, base_states[index], encoding.features.get(index))
            for index, subgraph in enumerate(plan.subgraphs)
        ]

    def _find_base_states(
        self, plan: QueryPlan, encoding: QueryEncoding
    ) -> Sequence[Tensor | None]:
        """Return each layer's cached base state, or Nones if the plan cannot use the cache."""
        model = self.model
        is_constant = not (
            model.training or torch.is_grad_enabled() or model.options.gate_unreached
        )
        # A masked graph serves too few queries to amortize a pass over all nodes.
        is_plain = all(x is None for x in (self.edge_weight, plan.all_node_rows, self.graph.mask))
        if not (is_constant and is_plain and len(plan.group_relations) == 1):
            return [None] * len(plan.subgraphs)
        relation = int(plan.group_relations)
        with self._cache_lock:
            if relation not in self._base_states:
                entry_size = len(plan.subgraphs) * self.graph.num_nodes * model.options.width
                if len(self._base_states) * entry_size > _MAX_CACHED_ELEMENTS:
                    self._base_states.clear()
                self._base_states[relation] = self._compute_base_states(plan, encoding)
            return self._base_states[relation]

    def _compute_base_states(self, plan: QueryPlan, encoding: QueryEncoding) -> list[Tensor]:
        """Return each layer's output without a source, [N, d], for the plan's only group."""
        layer_count, trace = len(plan.subgraphs), StackTrace()
        plan = plan._replace(subgraphs=[LayerSubgraph.for_base(self.graph)] * layer_count)
        state = self.scalers.new_zeros(self.graph.num_nodes, self.model.options.width)
        contexts = self._build_contexts(plan, encoding, state[:1], [None] * layer_count)
        self.model.stack(state, contexts, lambda _: None, trace=trace)
        return trace.states

    def _score_all_nodes(self, states: Tensor, plan: QueryPlan, encoding: QueryEncoding) -> Tensor:
        """Decode the base state once for each relation, then overwrite each query's own rows."""
        outputs, layout = plan.subgraphs[-1].outputs, plan.subgraphs[-1].layout
        decoder, queries, num_nodes = self.model.decoder, encoding.queries, self.graph.num_nodes
        rows = torch.arange(len(states), device=self.device)
        own_scores = decoder(
            states, rows, queries, select_rows(encoding.instance_query, outputs.instance)
        )
        scores = states.new_zeros(len(layout.source), num_nodes)
        offsets = outputs.offsets.tolist()
        for relation in plan.relations.unique():
            instances = layout.query_instance[plan.relations == relation]
            base = int(layout.base[instances[0]])
            base_rows = slice(offsets[base], offsets[base + 1])
            nodes, decoded = outputs.node[base_rows], own_scores[base_rows]
            if not self.model.has_base_per_relation:
                index = encoding.instance_query[instances[0]].expand(len(nodes))
                decoded = decoder(states, rows[base_rows], queries, index)
            scores[instances] = scores.new_zeros(num_nodes).index_copy(0, nodes, decoded)
        # The base instances' own rows of `scores` are written too, but not returned.
        scores[outputs.instance, outputs.node] = own_scores
        return select_rows(scores, layout.query_instance)


def _join_candidates(candidates: Tensor | None, shared: Tensor | None) -> Tensor | None:
    if candidates is None or shared is None:
        return candidates
    return torch.cat([candidates, shared.expand(len(candidates), -1)], dim=1)
