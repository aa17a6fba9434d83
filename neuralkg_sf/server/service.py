"""Answers the API's requests from a `Run`. Every method blocks, and may run in any thread.

`Run` reads a bare string as a path wherever it takes a table, so this module passes only lists.
"""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from pandas import DataFrame

from neuralkg_sf.evaluation.ranking import ProgressCallback
from neuralkg_sf.inference.link_run import Run
from neuralkg_sf.inference.names import TRIPLE_COLUMNS
from neuralkg_sf.output import format_table
from neuralkg_sf.server import schemas
from neuralkg_sf.server.decisions import COLUMNS, DecisionStore
from neuralkg_sf.server.score_cache import add_score_cache

Record = dict[str, Any]
_MAX_ENTITY_ROWS = 50  # A user waits for this list whenever they open an entity.
_LABEL_COLUMNS = {"entity": "label", "candidate": "candidate_label"} | {
    column: f"{column}_label" for column in TRIPLE_COLUMNS
}
_get_triple = itemgetter(*TRIPLE_COLUMNS)


class PredictOptions(NamedTuple):
    """The keywords of `Run.predict_many` that the queries of a batch share."""

    top_k: int
    keep_known: bool
    entity_type: str | None
    probability: bool


class ListKey(NamedTuple):
    """Identifies a result of `Run.complete` or `Run.audit`. Both names are IDs."""

    kind: Literal["complete", "audit"]
    relation: str | None
    entity: str | None


class Service:
    """The operations of the API.

    Args:
        run: The served run. Its calibration is fitted now, unless it has one.
        store: Its decisions.
        list_size: The number of rows that `complete` and `audit` compute.
        max_seconds: Their time limit.
    """

    def __init__(self, run: Run, store: DecisionStore, list_size: int, max_seconds: float) -> None:
        self._run = add_score_cache(run)
        self._store = store
        self._list_size = list_size
        self._max_seconds = max_seconds
        relations = run.list_relations()
        self.graph = schemas.Graph.model_validate(
            {
                "model": run.config.model_name,
                "entities": run.dataset.num_entities,
                "facts": int(relations["facts"].sum()),
                "relations": _to_records(relations),
                "calibration": self._run.calibration.describe(),
            }
        )

    def search_entities(self, parameters: schemas.SearchParameters) -> list[Record]:
        """Return the matching entities, best first."""
        return _to_records(self._run.search(**dict(parameters)))

    def describe_entity(self, name: str) -> Record:
        """Return the label, the types and the fact count of the entity `name`."""
        entity, _, _ = self._run.resolve(head=name)
        matches = self._run.search(str(entity), top_k=self._run.dataset.num_entities)
        return _to_records(matches[matches["entity"] == entity])[0]

    def predict_answers(
        self, queries: Sequence[schemas.Query], options: PredictOptions
    ) -> list[list[Record]]:
        """Return the answers to each query."""
        rows = [
            dict(zip(TRIPLE_COLUMNS, self._resolve_names(query), strict=True), query_index=index)
            for index, query in enumerate(queries)
        ]
        answers: list[list[Record]] = [[] for _ in queries]
        frame = self._run.predict_many(rows, **options._asdict())
        for record in _to_records(frame.drop(columns=TRIPLE_COLUMNS)):
            answers[int(record["query_index"])].append(record)
        return answers

    def score_triples(self, triples: Sequence[schemas.Triple], _options: None) -> list[Record]:
        """Return the scores and the probability of each triple."""
        return _to_records(self._run.score(list(map(self._resolve_names, triples))))

    def explain_triple(self, request: schemas.ExplainRequest) -> Record:
        """Return the paths or the neighbouring facts that support a triple."""
        records = _to_records(self._run.explain_edges(**dict(request)))
        paths = (list(edges) for _, edges in groupby(records, itemgetter("path")))
        evidence = [{"edges": edges, "support": edges[0]["support"]} for edges in paths]
        return {"kind": self._run.model.explanation, "evidence": evidence}

    def list_known_facts(self, parameters: schemas.FactsParameters) -> Record:
        """Return a page of an entity's facts. Only that page is scored."""
        facts = self._run.list_facts(parameters.entity)
        page = _select_page(facts, parameters)
        if len(page):
            page = self._run.score(list(map(_get_triple, _to_records(page))))
        return self._format_page(page, len(facts))

    def resolve_list_key(
        self, kind: Literal["complete", "audit"], parameters: schemas.ListParameters
    ) -> ListKey:
        """Return the key of the requested list, which is the same for an ID and its label."""
        entity, relation, _ = self._run.resolve(parameters.entity, parameters.relation)
        return ListKey(kind, relation, entity)

    def compute_list(self, key: ListKey, on_progress: ProgressCallback) -> DataFrame:
        """Compute a whole list, which may take minutes."""
        compute = self._run.complete
        if key.kind == "audit":  # A client requests the evidence of single facts from `explain`.
            compute = partial(self._run.audit, evidence=False)
        return compute(
            top_k=min(self._list_size, _MAX_ENTITY_ROWS) if key.entity else self._list_size,
            relation=key.relation,
            entity=key.entity,
            max_seconds=self._max_seconds,
            on_progress=on_progress,
        )

    def select_list_page(self, facts: DataFrame, parameters: schemas.ListParameters) -> Record:
        """Return the requested page of a result of `compute_list`."""
        coverage, note = facts.attrs["coverage"], None
        if coverage["completed"] < coverage["total"]:
            note = (
                "The time limit (--max_seconds) ended this list after {completed:,} of {total:,} "
                "{unit}.".format(**coverage)
            )
        if isinstance(parameters, schemas.CompleteParameters):
            facts = facts[facts["probability"] >= parameters.min_probability]
        return self._format_page(_select_page(facts, parameters), len(facts)) | {"note": note}

    def store_decision(self, request: schemas.DecisionRequest) -> Record:
        """Store a decision under the triple's IDs, and return it."""
        triple: Any = (request.head, request.relation, request.tail)
        # A stored decision remains editable after its entities have left the graph.
        if self._store.find_decisions([triple]) == [None]:
            triple = self._resolve_names(request)
        self._store.set_decision(triple, request.decision)
        return dict(zip(TRIPLE_COLUMNS, triple, strict=True), decision=request.decision)

    def list_decisions(self, parameters: schemas.PageParameters) -> Record:
        """Return a page of the decisions, latest first."""
        decisions = self._read_decisions()
        return self._format_page(_select_page(decisions[::-1], parameters), len(decisions))

    def format_decisions(self) -> bytes:
        """Return all decisions as CSV. Without the byte-order mark, Excel misreads UTF-8."""
        return format_table(self._read_decisions(), "csv").encode("utf-8-sig")

    def _read_decisions(self) -> DataFrame:
        return self._run.add_labels(DataFrame(self._store.list_decisions(), columns=COLUMNS))

    def _resolve_names(self, names: schemas.Query | schemas.Triple) -> tuple[str | None, ...]:
        return self._run.resolve(names.head, names.relation, names.tail)

    def _format_page(self, page: DataFrame, total: int) -> Record:
        facts = _to_records(page)
        decisions = self._store.find_decisions(list(map(_get_triple, facts)))
        for fact, decision in zip(facts, decisions, strict=True):
            fact.update(decision=decision, alternative=_build_alternative(fact))
        return {"facts": facts, "total": total}


def _select_page(frame: DataFrame, parameters: schemas.PageParameters) -> DataFrame:
    return frame.iloc[min(parameters.offset, len(frame)) :].head(parameters.top_k)


def _to_records(frame: DataFrame) -> list[Record]:
    """Return the rows of `frame`. Without label columns, each name is its own label."""
    columns = {str(name): values.tolist() for name, values in frame.items()}
    for name, label_name in _LABEL_COLUMNS.items():
        if name in columns:
            columns.setdefault(label_name, columns[name])
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _build_alternative(fact: Record) -> Record | None:
    """Return the audited `fact` with its better candidate in place, if it has one."""
    if not (end := fact.get("replaces")):
        return None
    return fact | {
        end: fact["candidate"],
        f"{end}_label": fact["candidate_label"],
        "probability": fact["candidate_probability"],
    }
