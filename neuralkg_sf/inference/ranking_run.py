"""The part of `Run` that ranks held-out triples."""

from typing import Any

import torch
from pandas import DataFrame
from torch import Tensor

from neuralkg_sf.config.options import EvaluationOptions
from neuralkg_sf.console import track_progress
from neuralkg_sf.errors import UserError, format_suggestions
from neuralkg_sf.evaluation.frequency import evaluate_frequency_baseline
from neuralkg_sf.evaluation.ranking import compute_rank_metrics
from neuralkg_sf.evaluation.splits import METRIC_PREFIXES, Split, select_triples, summarize_ranks
from neuralkg_sf.inference.graph_run import Candidates, GraphRun
from neuralkg_sf.inference.names import answers_to_frame, triples_to_frame
from neuralkg_sf.memory import translate_oom_error


class RankingRun(GraphRun):
    """A run with `evaluate` and its tables."""

    def evaluate(self, candidates: Candidates = None, **options: Any) -> dict[str, Any]:
        """Measure filtered ranking metrics on the validation and test splits.

        Each triple gives a tail query and a head query. Other answers from any split are filtered
        out, and tied entities get their mean rank.

        Args:
            candidates: Rank among these entities only, and skip queries with another answer.
            **options: `calc_hits`, `eval_bs`, `limit_val_batches` and `limit_test_batches`.
                Without a limit, the whole split is ranked.

        Returns:
            Values under the keys of `metrics`, such as `Eval|mrr` and `Test|hits@10`. With
            `candidates`, `Test|queries` counts the ranked queries, and a split that has none is
            omitted.

        Raises:
            UserError: If a split is empty, or no held-out query has an answer in `candidates`.
        """
        settings = self._resolve_options(options)
        candidate_ids = self._encode_candidates(candidates)
        metrics: dict[str, Any] = {}
        for split, prefix in METRIC_PREFIXES.items():
            directed = self.dataset.add_inverse_triples(self._select_triples(split, settings))
            ranks = self._rank(directed, settings, candidate_ids).view(2, -1)
            if query_count := int(ranks.isfinite().sum()):
                metrics |= summarize_ranks(ranks, self.dataset, split, settings)
                if candidate_ids is not None:
                    metrics[f"{prefix}|queries"] = query_count
        if not metrics:
            raise UserError("No validation or test query has its answer among the candidates.")
        return metrics

    def evaluate_baseline(self, candidates: Candidates = None, **options: Any) -> dict[str, Any]:
        """Measure a baseline that ranks entities by how often they answer the query's relation.

        Args:
            candidates: As for `evaluate`.
            **options: As for `evaluate`.

        Returns:
            The test metrics, under keys such as `Baseline|mrr`; empty if no query is ranked.

        Raises:
            UserError: If the test split is empty.
        """
        settings = self._resolve_options(options)
        self._select_triples("test", settings)
        return evaluate_frequency_baseline(
            self.dataset, settings, self._encode_candidates(candidates)
        )

    def describe_protocol(self, candidates: Candidates = None) -> str:
        """State how `evaluate` ranks.

        Args:
            candidates: As for `evaluate`.

        Returns:
            One line of text.
        """
        ids = self._encode_candidates(candidates)
        scope = f"all {self.dataset.num_entities:,} entities"
        if ids is not None:
            scope = f"{len(ids.unique()):,} candidates, skipping queries with another answer"
        return (
            f"head and tail ranks among {scope}; filtered by all splits; ties get their mean rank; "
            "messages use the training triples only"
        )

    def ranks(
        self, split: Split = "test", candidates: Candidates = None, **options: Any
    ) -> DataFrame:
        """List the filtered rank of each query that `evaluate` measures.

        Args:
            split: `valid` or `test`.
            candidates: As for `evaluate`.
            **options: As for `evaluate`.

        Returns:
            The columns head, relation, tail, direction (the ranked end: `tail` or `head`), rank,
            and candidates (the number of entities that the rank is among).

        Raises:
            UserError: If the split is empty.
        """
        settings = self._resolve_options(options)
        candidate_ids = self._encode_candidates(candidates)
        directed, table = self._list_queries(split, settings, candidate_ids)
        ranks = self._rank(directed, settings, candidate_ids)
        counts = self.metrics_predictor.count_candidates(directed[:, :2], candidate_ids)
        return table.assign(rank=ranks.numpy(), candidates=counts.numpy())

    def by_relation(self, ranks: DataFrame | None = None, **options: Any) -> DataFrame:
        """Break the metrics down by relation and direction.

        Args:
            ranks: A result of `ranks`; by default that of the test split.
            **options: As for `evaluate`.

        Returns:
            The columns relation, direction, queries, mrr, hits@k and mr.
        """
        calc_hits, rows = self._resolve_options(options).calc_hits, []
        ranks = self.ranks(**options) if ranks is None else ranks
        for key, group in ranks.groupby(["relation", "direction"]):
            values = torch.tensor(group["rank"].tolist(), dtype=torch.float64)
            metrics = compute_rank_metrics(values[None], calc_hits)
            del metrics["mrr_of_mean_rank"]
            rows.append({"relation": key[0], "direction": key[1], "queries": len(group), **metrics})
        return DataFrame(rows)

    def predict_split(
        self,
        split: Split = "test",
        top_k: int = 10,
        candidates: Candidates = None,
        entity_type: str | None = None,
    ) -> DataFrame:
        """List the top answers to both queries of every held-out triple, filtered as in `ranks`.

        Args:
            split: `valid` or `test`.
            top_k: The maximum number of answers for each query.
            candidates: As for `evaluate`.
            entity_type: Restrict the candidates to this type.

        Returns:
            The columns head, relation, tail, direction (the predicted end), entity, score, rank,
            and correct (whether the entity is the held-out answer).

        Raises:
            UserError: If the split is empty.
        """
        candidate_ids = self._encode_candidates(candidates, entity_type)
        directed, table = self._list_queries(split, self._resolve_options({}), candidate_ids)
        with track_progress("Queries") as on_progress:
            answers = self.metrics_predictor.predict(
                directed[:, :2], top_k, False, candidate_ids, directed[:, 2], on_progress
            )
        # The target is the only known answer that the filter keeps.
        table = answers_to_frame(self.dataset, answers, table).rename(columns={"known": "correct"})
        return self._append_labels(self.add_labels(table), "entity")

    def _resolve_options(self, options: dict[str, Any]) -> EvaluationOptions:
        self.check_graph()
        for key in options.keys() - (names := EvaluationOptions.model_fields.keys()):
            raise UserError(f"Unknown evaluation option {key!r}.{format_suggestions(key, names)}")
        no_limits = {"limit_val_batches": 1.0, "limit_test_batches": 1.0}
        return self.config.replace(**no_limits | options).evaluation

    def _select_triples(self, split: Split, settings: EvaluationOptions) -> Tensor:
        if split not in METRIC_PREFIXES or not len(getattr(self.dataset, split)):
            raise UserError(f"This graph has no {split} split. For a single table, use split=True.")
        return select_triples(self.dataset, split, settings)

    def _list_queries(
        self, split: Split, settings: EvaluationOptions, candidate_ids: Tensor | None
    ) -> tuple[Tensor, DataFrame]:
        """Return the directed triples whose answer is a candidate, and a row of names for each."""
        triples = self._select_triples(split, settings)
        directed = self.dataset.add_inverse_triples(triples)
        table = triples_to_frame(self.dataset, triples.repeat(2, 1))
        table["direction"] = ["tail"] * len(triples) + ["head"] * len(triples)
        if candidate_ids is None:
            return directed, table
        is_kept = torch.isin(directed[:, 2], candidate_ids)
        return directed[is_kept], table[is_kept.numpy()].reset_index(drop=True)

    def _rank(
        self, directed: Tensor, settings: EvaluationOptions, candidate_ids: Tensor | None
    ) -> Tensor:
        predictor = self.metrics_predictor
        with translate_oom_error("eval_bs"), track_progress("Ranking") as on_progress:
            return predictor.rank(directed, settings.eval_bs, candidate_ids, on_progress)
