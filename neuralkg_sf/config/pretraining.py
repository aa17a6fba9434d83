"""The options that only the `pretrain` command has."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from neuralkg_sf.config.sections import PositiveInt, Section, option

MIN_HOLDOUT = 0.03


class PretrainingOptions(Section):
    """The graphs of a pretraining run, and the sizes of its episodes."""

    graphs: Annotated[list[str], Field(min_length=1)] = option(
        ["demo"], "Files, directories or known datasets, whose training triples are used."
    )
    graph_weights: list[Annotated[float, Field(gt=0)]] | None = option(
        None, "How often each of the graphs is drawn; by default equally often."
    )
    validation_graphs: Annotated[list[str], Field(min_length=1)] | None = option(
        None, "Graphs whose mean validation MRR selects the weights; by default the same graphs."
    )
    steps_per_epoch: PositiveInt = option(500, "Steps that count as one epoch.")
    min_triples: Annotated[int, Field(ge=10)] = option(2000, "Triples in the smallest episode.")
    first_max_triples: PositiveInt = option(12_000, "Triples in the largest episode at the start.")
    max_triples: PositiveInt = option(300_000, "Triples in the largest episode after its growth.")
    growth_fraction: Annotated[float, Field(gt=0, le=1)] = option(
        0.8, "Fraction of the steps over which the largest episode grows."
    )
    max_holdout: Annotated[float, Field(ge=MIN_HOLDOUT, le=0.9)] = option(
        0.45, "The largest fraction of an episode's triples that are held out as targets."
    )
    crawl_rate: Annotated[float, Field(ge=0, le=1)] = option(
        0.25, "Fraction of the episodes that are small and sparse, as from a breadth-first crawl."
    )
    pair_holdout_rates: list[Annotated[float, Field(ge=0, le=1)]] | None = option(
        None,
        "For each graph, how often an episode above first_max_triples holds out all triples "
        "between a target's two entities; by default never.",
    )

    @field_validator("graphs", "validation_graphs", mode="before")
    @classmethod
    def _convert_paths(cls, value: Any) -> Any:
        if not isinstance(value, list | tuple):
            return value
        return [str(each) if isinstance(each, Path) else each for each in value]

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        for name in ("graph_weights", "pair_holdout_rates"):
            if (values := getattr(self, name)) is not None and len(values) != len(self.graphs):
                raise ValueError(f"{name} needs one value for each of graphs")
        if not self.min_triples <= self.first_max_triples <= self.max_triples:
            raise ValueError("expected min_triples ≤ first_max_triples ≤ max_triples")
        return self
