"""Link prediction on ids and tensors."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from neuralkg_sf.config.options import Backend
from neuralkg_sf.data.answer_index import AnswerIndex
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.graph import Graph
from neuralkg_sf.errors import UserError
from neuralkg_sf.evaluation.ranking import (
    ProgressCallback,
    compute_finite_scores,
    ignore_progress,
    limit_batch_size,
    rank_tails,
)
from neuralkg_sf.inference.caching import locked_cached_property
from neuralkg_sf.inference.explanations import (
    SupportingPath,
    collect_gate_columns,
    compute_edge_support,
    find_supporting_paths,
)
from neuralkg_sf.inference.facts import FactIndex
from neuralkg_sf.models.base import LinkPredictor, Scorer
from neuralkg_sf.nn.stack import StackTrace
from neuralkg_sf.ops.backend import use_backend

# A model with entity embeddings encodes the whole graph once for each fold of removed facts.
# The fold count keeps folds × edges near this budget, but is at least the minimum.
_EDGE_BUDGET = 2**27
_MIN_FOLD_COUNT = 256


class Answers(NamedTuple):
    """The top answers to several queries, sorted by query and rank. Each field is [answers].

    Attributes:
        query_index: The index of the answer's query.
        entity: The answer's entity id.
        score: Its logit.
        rank: Its position among the query's answers, from 1.
        is_known: Whether it is a known answer.
    """

    query_index: Tensor
    entity: Tensor
    score: Tensor
    rank: Tensor
    is_known: Tensor


class Predictor:
    """A link-prediction model on one message graph. Threads may share an instance.

    Arguments and results are CPU tensors; the work runs on the model's device. Every query asks
    for a tail: with R relations, the head query (?, r, t) is the tail query (t, r + R, ?). A
    *directed* relation or triple may use these inverse ids. A method raises `UserError` for an
    id that is out of range, and for a score that is not finite.

    Args:
        model: It is put in evaluation mode. Its weights must not change afterwards.
        graph: The message graph, with an inverse edge for each triple.
        known: The known answers in both directions, which filter ranks and predictions.
        num_relations: R, inverses excluded.
        backend: The kernels: `auto`, `torch` or `triton`.
    """

    def __init__(
        self,
        model: LinkPredictor,
        graph: Graph,
        known: AnswerIndex,
        num_relations: int,
        backend: Backend = "auto",
    ) -> None:
        self.model = model.eval() if model.training else model
        self.graph = graph.to(next(model.parameters()).device)
        self.known = known
        self.num_relations = num_relations
        self.backend = backend

    @classmethod
    def from_dataset(
        cls, model: LinkPredictor, dataset: Dataset, backend: Backend = "auto"
    ) -> "Predictor":
        """Build a predictor on the training graph of `dataset`, filtered by all its splits.

        Args:
            model: A model for the ids of `dataset`.
            dataset: The graph and its splits.
            backend: The kernels.

        Returns:
            A new predictor.
        """
        return cls(model, dataset.graph, dataset.known, len(dataset.relations), backend)

    def score(self, triples: Tensor, on_progress: ProgressCallback = ignore_progress) -> Tensor:
        """Score each triple's tail as the answer to its head and relation.

        A fact of the graph is scored without its own edges: its edge, the inverse and any
        duplicates. To bound the time on a graph of more than 8,192 triples, a model with entity
        embeddings removes a fixed random fold of at most 1/256 of the facts along with it.
        A score never depends on the other `triples`.

        Args:
            triples: Directed triples, [n, 3].
            on_progress: Receives the number of scored triples and n.

        Returns:
            Logits, [n].
        """
        scores, completed = torch.empty(len(triples)), 0
        with self._inference_context():
            for members, predictor in self.split_by_fold(triples):
                scorer = predictor._scorer
                for rows in members.split(scorer.max_queries):
                    heads, relations, tails = triples[rows].unbind(1)
                    batch_scores = compute_finite_scores(scorer, heads, relations, tails[:, None])
                    scores[rows] = batch_scores[:, 0].to(scores)
                    completed += len(rows)
                    on_progress(completed, len(triples))
        return scores

    def iterate_scores(self, queries: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Score every entity as the tail of each query, in batches of bounded size.

        Args:
            queries: (head, directed relation), [Q, 2].

        Returns:
            For each batch, the index of its first query, and logits [B, N] on the model's device.
        """
        self._check_ids(queries, 2)
        scorer = self._scorer
        size = limit_batch_size(scorer.max_queries, self.graph.num_nodes, scorer.device)
        for start in range(0, len(queries), size):
            with self._inference_context():
                scores = compute_finite_scores(scorer, *queries[start : start + size].unbind(1))
            yield start, scores

    def split_by_fold(self, triples: Tensor) -> Iterator[tuple[Tensor, "Predictor"]]:
        """Group triples by the edges that `score` removes for them.

        Args:
            triples: Directed triples, [n, 3].

        Returns:
            For each group, the indices of its triples, and a predictor whose graph lacks them.
        """
        self._check_ids(triples, 3)
        fact_ids = self._facts.find_ids(triples)
        folds = torch.where(fact_ids < 0, -1, self._fact_fold[fact_ids])
        unique_folds, counts = folds.unique(return_counts=True)
        groups = folds.argsort(stable=True).split(counts.tolist())
        for fold, members in zip(unique_folds.tolist(), groups, strict=False):
            if fold < 0:
                yield members, self
                continue
            graph = self.graph.mask_edges(self._edge_fold != fold)
            yield members, self._on(graph if self.model.supports_edge_mask else graph.compact())

    def without_facts(self, triples: Tensor) -> "Predictor":
        """Remove facts from the graph: their edges, the inverses and any duplicates.

        Args:
            triples: Directed triples, [n, 3]. Those that the graph lacks are ignored.

        Returns:
            A predictor on the remaining graph, with the same known answers.
        """
        self._check_ids(triples, 3)
        removed = self._facts.find_ids(triples.to(self.graph.source.device))
        return self._on(self.graph.select_edges(~torch.isin(self._facts.edge_fact, removed)))

    def predict(
        self,
        queries: Tensor,
        top_k: int = 10,
        keep_known: bool = False,
        candidates: Tensor | None = None,
        targets: Tensor | None = None,
        on_progress: ProgressCallback = ignore_progress,
    ) -> Answers:
        """Find the highest-scoring tails of each query.

        Args:
            queries: (head, directed relation), [Q, 2].
            top_k: The maximum number of answers for each query.
            keep_known: Include known answers. Those in the graph get the result of `score`.
            candidates: The entity ids that may be answers, [C]; None for all.
            targets: For each query, one known answer that is not filtered out, [Q].
            on_progress: Receives the number of completed items and their total.

        Returns:
            At most `top_k` answers for each query.

        Raises:
            UserError: If `top_k` is less than 1.
        """
        check_top_k(top_k)
        self._check_ids(queries, 2)
        device, batches = self.graph.source.device, []
        is_excluded = None if candidates is None else ~self._build_mask(candidates).to(device)
        if keep_known:
            fact_queries, facts = self._find_graph_answers(queries, candidates)
            fact_scores = self.score(facts, on_progress).to(device)
        for start, scores in self.iterate_scores(queries):
            end = start + len(scores)
            if keep_known:
                members = (fact_queries >= start) & (fact_queries < end)
                scores[fact_queries[members] - start, facts[members, 2]] = fact_scores[members]
            else:
                rows, answers = self.known.find_answers(*queries[start:end].T)
                if targets is not None:
                    is_filtered = answers != targets[start + rows]
                    rows, answers = rows[is_filtered], answers[is_filtered]
                scores[rows, answers] = -math.inf
            if is_excluded is not None:
                scores.masked_fill_(is_excluded, -math.inf)
            values, entities = scores.topk(min(top_k, self.graph.num_nodes))
            batches.append((values.cpu(), entities.cpu()))
            on_progress(end, len(queries))
        empty = torch.empty(0, 0), torch.empty(0, 0, dtype=torch.long)
        values, entities = map(torch.cat, zip(*(batches or [empty]), strict=True))
        rows, columns = values.isfinite().nonzero().T
        entities = entities[rows, columns]
        is_known = self.known.contains(queries[rows, 0], queries[rows, 1], entities)
        return Answers(rows, entities, values[rows, columns], columns + 1, is_known)

    def rank(
        self,
        triples: Tensor,
        batch_size: int = 256,
        candidates: Tensor | None = None,
        on_progress: ProgressCallback = ignore_progress,
    ) -> Tensor:
        """Rank each triple's tail on the whole graph, filtered by the other known answers.

        Args:
            triples: Directed triples that are known, [n, 3].
            batch_size: The maximum number of queries to score at once.
            candidates: The entity ids to rank among, [C]; None for all.
            on_progress: Receives the number of ranked queries and their total.

        Returns:
            Ranks from 1, [n], in float64. Tied entities get their mean rank. The rank is NaN
            where the tail is not among `candidates`.

        Raises:
            UserError: If a triple is not known.
        """
        self._check_ids(triples, 3)
        if not self.known.contains(*triples.T).all():
            raise UserError("triples must all be in the index of known answers.")
        ranks = torch.full((len(triples),), math.nan, dtype=torch.float64)
        mask = None if candidates is None else self._build_mask(candidates)
        rows = slice(None) if mask is None else mask[triples[:, 2]]
        if len(selected := triples[rows]):
            with self._inference_context():
                size = limit_batch_size(batch_size, self.graph.num_nodes, self._scorer.device)
                arguments = (selected, size, on_progress, mask)
                ranks[rows] = rank_tails(self._scorer, self.known, *arguments)
        return ranks

    def count_candidates(self, queries: Tensor, candidates: Tensor | None = None) -> Tensor:
        """Count the entities among which `rank` ranks an answer, that answer included.

        Args:
            queries: (head, directed relation), [Q, 2].
            candidates: Entity ids, [C]; None for all.

        Returns:
            The counts, [Q].
        """
        self._check_ids(queries, 2)
        mask = self._build_mask(candidates)
        rows, answers = self.known.find_answers(*queries.T)
        return mask.sum() + 1 - rows[mask[answers]].bincount(minlength=len(queries))

    def explain_paths(self, triple: Tensor, top_k: int = 5) -> list[SupportingPath]:
        """Find the paths from head to tail that support a triple most, without its own edges.

        Args:
            triple: A directed triple, [3].
            top_k: The maximum number of paths.

        Returns:
            Paths of at most `num_layers` edges, by decreasing support.

        Raises:
            UserError: If `top_k` is less than 1, or the model does not support explanations.
        """
        check_top_k(top_k)
        graph, _, support = self._compute_support(triple)
        columns, max_hops = self._trace_states(graph, triple[:2])[1], self.model.options.num_layers
        gates = [
            columns[key] for index in range(1, max_hops) if (key := f"gate_{index}") in columns
        ]
        node_gates = torch.stack(gates or [torch.ones(graph.num_nodes)]).mean(0)
        graph, endpoints = graph.to(torch.device("cpu")), (int(triple[0]), int(triple[2]))
        return find_supporting_paths(graph, support, node_gates, endpoints, max_hops, top_k)

    def explain_facts(self, triple: Tensor, top_k: int = 5) -> tuple[Tensor, Tensor]:
        """Find the other facts at a triple's head and tail that affect its score most.

        Args:
            triple: A directed triple, [3].
            top_k: The maximum number of facts.

        Returns:
            The facts, [k, 3], and their support, [k], by decreasing magnitude.

        Raises:
            UserError: If `top_k` is less than 1, or the model does not support explanations.
        """
        check_top_k(top_k)
        _, edge_fact, support = self._compute_support(triple)
        facts = self._facts.get_triples().cpu()
        total = support.new_zeros(len(facts)).index_add(0, edge_fact, support)
        is_incident = torch.isin(facts[:, ::2], triple[::2]).any(1)
        incident = edge_fact[is_incident[edge_fact]].unique()
        selected = incident[total[incident].abs().argsort(descending=True, stable=True)[:top_k]]
        return facts[selected], total[selected]

    def compute_states(self, query: Tensor | None = None) -> tuple[Tensor, dict[str, Tensor]]:
        """Compute every entity's final state, and its quality and gate at each layer.

        Args:
            query: (head, directed relation), [2]. Required by a model without entity embeddings,
                and ignored by the others.

        Returns:
            The states, [N, d], and the columns `quality_1`, `gate_1`, …, each [N].
        """
        if query is not None:
            self._check_ids(query[None], 2)
        return self._trace_states(self.graph, query)

    def compute_relation_vectors(self) -> Tensor:
        """Return the vector of each relation and each inverse on this graph, [2R, d]."""
        with self._inference_context():
            return self.model.compute_relation_vectors(self.graph).detach().cpu()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the caches, which hold locks."""
        return type(self), (self.model, self.graph, self.known, self.num_relations, self.backend)

    @locked_cached_property
    def _scorer(self) -> Scorer:
        with self._inference_context():
            return self.model.encode(self.graph)

    @locked_cached_property
    def _facts(self) -> FactIndex:
        return FactIndex(self.graph, self.num_relations)

    @locked_cached_property
    def _fact_fold(self) -> Tensor:
        """Each fact's fold, [facts]. It depends only on the graph and the model's class."""
        if (fold_count := self.model.max_fold_count) is None:
            if not self.model.has_entity_embeddings:  # Each query propagates anyway.
                return torch.arange(len(self._facts))
            fold_count = max(_MIN_FOLD_COUNT, _EDGE_BUDGET // len(self.graph.source))
        generator = torch.Generator().manual_seed(0)
        return torch.randperm(len(self._facts), generator=generator) % fold_count

    @locked_cached_property
    def _edge_fold(self) -> Tensor:
        return self._fact_fold.to(self.graph.source.device)[self._facts.edge_fact]

    def _on(self, graph: Graph) -> "Predictor":
        return type(self)(self.model, graph, self.known, self.num_relations, self.backend)

    def _find_graph_answers(
        self, queries: Tensor, candidates: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the query index, [n], and the triple, [n, 3], of each answer in the graph."""
        rows, answers = self.known.find_answers(*queries.T)
        triples = torch.cat([queries[rows], answers[:, None]], dim=1)
        is_selected = (self._facts.find_ids(triples) >= 0) & self._build_mask(candidates)[answers]
        return rows[is_selected], triples[is_selected]

    def _compute_support(self, triple: Tensor) -> tuple[Graph, Tensor, Tensor]:
        """Return the graph without the triple's edges, and its edges' fact ids and support."""
        if self.model.explanation is None:
            raise UserError(
                "explain needs a model that passes messages along weighted edges, such as NBFNet "
                "or RGCN, and this one does not."
            )
        self._check_ids(triple[None], 3)
        is_kept = self._facts.edge_fact != int(self._facts.find_ids(triple[None]))
        graph = self.graph.select_edges(is_kept)
        with self._inference_context():
            support = compute_edge_support(self.model, graph, triple.to(is_kept.device))
        return graph, self._facts.edge_fact[is_kept].cpu(), support

    def _trace_states(self, graph: Graph, query: Tensor | None) -> tuple[Tensor, dict[str, Tensor]]:
        trace, query = StackTrace(), None if query is None else query.to(graph.source.device)
        with self._inference_context():
            states = self.model.compute_entity_states(graph, query, trace)
        return states.detach().cpu(), collect_gate_columns(trace, graph.num_nodes)

    def _build_mask(self, candidates: Tensor | None) -> Tensor:
        mask = torch.full((self.graph.num_nodes,), candidates is None)
        if candidates is not None:
            self._check_ids(candidates[:, None], 1)
            mask[candidates] = True
        return mask

    def _check_ids(self, ids: Tensor, width: int) -> None:
        """Validate rows of (entity, relation, entity)[:width]. The kernels check no bounds."""
        if ids.dtype != torch.long or ids.shape[1:] != (width,):
            raise UserError(f"Expected int64 ids [n, {width}], not {ids.dtype} {list(ids.shape)}.")
        entity_count, relation_count = self.graph.num_nodes, 2 * self.num_relations
        limits = torch.tensor([entity_count, relation_count, entity_count][:width])
        if ((ids < 0) | (ids >= limits)).any():
            raise UserError(
                f"An id is out of range for {entity_count} entities and {relation_count} directed "
                "relations."
            )

    @contextmanager
    def _inference_context(self) -> Iterator[None]:
        with use_backend(self.backend), torch.no_grad():
            yield


def check_top_k(top_k: int) -> None:
    """Raise `UserError` if `top_k` is less than 1."""
    if top_k < 1:
        raise UserError(f"top_k must be at least 1, not {top_k}.")
