"""The API's requests and responses. Field names are the columns of `Run`'s tables."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from neuralkg_sf.server.decisions import Decision

MAX_ROWS = 1000
MAX_ANSWERS = 10_000
Name = Annotated[str, Field(min_length=1, description="An ID or a label.")]
RowCount = Annotated[int, Field(ge=1, le=MAX_ROWS)]


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Triple(_Request):
    head: Name
    relation: Name
    tail: Name


class Query(_Request):
    """A relation with either a head or a tail."""

    head: Name | None = None
    relation: Name
    tail: Name | None = None

    @model_validator(mode="after")
    def check_ends(self) -> Self:
        if (self.head is None) == (self.tail is None):
            raise ValueError("give either a head or a tail")
        return self


class PredictRequest(_Request):
    queries: list[Query] = Field(min_length=1, max_length=MAX_ROWS)
    top_k: RowCount = 10
    keep_known: bool = Field(False, description="Include the graph's facts.")
    entity_type: Name | None = Field(None, description="The type that answers must have.")
    probability: bool = Field(True, description="False omits probabilities, which is faster.")

    @model_validator(mode="after")
    def check_answer_count(self) -> Self:
        if len(self.queries) * self.top_k > MAX_ANSWERS:
            raise ValueError(f"the number of queries times top_k must be at most {MAX_ANSWERS:,}")
        return self


class ScoreRequest(_Request):
    triples: list[Triple] = Field(min_length=1, max_length=MAX_ROWS)


class ExplainRequest(Triple):
    top_k: int = Field(5, ge=1, le=100)
    inverse: bool = Field(False, description="Explain the head as an answer to the tail.")


class DecisionRequest(Triple):
    decision: Decision | None = Field(description="Whether the fact is true. Null deletes it.")


class SearchParameters(_Request):
    text: str = Field("", max_length=200, description="A part of an ID or a label, in any case.")
    top_k: RowCount = 10
    entity_type: Name | None = None


class PageParameters(_Request):
    top_k: RowCount = 100
    offset: int = Field(0, ge=0, description="The number of rows to skip.")


class FactsParameters(PageParameters):
    entity: Name


class ListParameters(PageParameters):
    relation: Name | None = None
    entity: Name | None = Field(None, description="Only facts with this head or tail.")
    wait_seconds: float = Field(1, ge=0, le=600, description="The longest wait for the list.")


class CompleteParameters(ListParameters):
    min_probability: float = Field(0, ge=0, le=1)


class Error(BaseModel):
    detail: str = Field(description="The cause.")


class Relation(BaseModel):
    relation: str
    label: str
    facts: int


class Graph(BaseModel):
    model: str
    entities: int
    facts: int
    relations: list[Relation]
    calibration: str = Field(description="What the probabilities mean.")


class Entity(BaseModel):
    entity: str
    label: str
    types: list[str]
    facts: int


class SearchResponse(BaseModel):
    entities: list[Entity]


class Answer(BaseModel):
    entity: str
    label: str
    score: float
    rank: int
    known: bool
    probability: float | None = None


class PredictResponse(BaseModel):
    answers: list[list[Answer]] = Field(description="The answers to each query, best first.")


class LabelledTriple(BaseModel):
    """A name without a label is its own label."""

    head: str
    relation: str
    tail: str
    head_label: str
    relation_label: str
    tail_label: str


class ScoredTriple(LabelledTriple):
    score: float
    inverse_score: float
    known: bool
    probability: float


class ScoreResponse(BaseModel):
    triples: list[ScoredTriple]


class Edge(LabelledTriple):
    reversed: bool = Field(description="Whether the path goes from this fact's tail to its head.")


class Evidence(BaseModel):
    edges: list[Edge]
    support: float


class ExplainResponse(BaseModel):
    kind: Literal["paths", "facts"] = Field(description="With `facts`, each item has one edge.")
    evidence: list[Evidence]


class Alternative(LabelledTriple):
    probability: float


class Fact(LabelledTriple):
    probability: float | None = None
    decision: Decision | None = None
    alternative: Alternative | None = Field(None, description="From audit: a more probable fact.")


class FactPage(BaseModel):
    facts: list[Fact]
    total: int = Field(description="The length of the whole list.")
    note: str | None = Field(None, description="Says so if a limit has cut the list short.")


class Progress(BaseModel):
    """The list is still being computed. Repeat the request."""

    progress: float = Field(description="The completed fraction of the work.")
