"""The part of `Run` that shows a model's reasons and vectors."""

from typing import Literal

import torch
from pandas import DataFrame
from torch import Tensor

from neuralkg_sf.errors import UserError
from neuralkg_sf.inference.graph_run import GraphRun
from neuralkg_sf.inference.names import paths_to_frame, triples_to_frame, vectors_to_frame


class ExplainingRun(GraphRun):
    """A run with `explain` and `export`."""

    def explain(
        self, head: str, relation: str, tail: str, top_k: int = 5, inverse: bool = False
    ) -> DataFrame:
        """Explain a triple's score. A fact of the graph is explained without its own edges.

        Args:
            head: The triple's head.
            relation: Its relation.
            tail: Its tail.
            top_k: The maximum number of rows.
            inverse: Explain the head as an answer to the tail, instead of the reverse.

        Returns:
            For a path-based model, the columns path, support, hops and gates. For the others, the
            most influential facts at either end: head, relation, tail and support.

        Raises:
            UserError: If the model does not support explanations.
        """
        triple = self._encode_directed(head, relation, tail, inverse)
        if self.model.explanation == "paths":
            return paths_to_frame(self._vocabulary, self.predictor.explain_paths(triple, top_k))
        facts, support = self.predictor.explain_facts(triple, top_k)
        return self.add_labels(
            triples_to_frame(self.dataset, facts).assign(support=support.numpy())
        )

    def explain_edges(
        self, head: str, relation: str, tail: str, top_k: int = 5, inverse: bool = False
    ) -> DataFrame:
        """List the edges of `explain`'s result, for drawing it.

        Args:
            head: The triple's head.
            relation: Its relation.
            tail: Its tail.
            top_k: The maximum number of paths.
            inverse: As for `explain`. A path then starts at the tail.

        Returns:
            The columns path and step (both from 0), the fact's head, relation and tail, reversed
            (whether the path goes from that tail to that head), and the path's support. For a
            model that is not path-based, each fact is a path of one step.

        Raises:
            UserError: If the model does not support explanations.
        """
        triple, rows = self._encode_directed(head, relation, tail, inverse), []
        if self.model.explanation == "paths":
            for index, path in enumerate(self.predictor.explain_paths(triple, top_k)):
                edges = torch.stack([path.nodes[:-1], path.relations, path.nodes[1:]], dim=1)
                rows += [(index, *pair, path.support) for pair in enumerate(edges.tolist())]
        else:
            facts, support = (each.tolist() for each in self.predictor.explain_facts(triple, top_k))
            rows = [
                (index, 0, *pair) for index, pair in enumerate(zip(facts, support, strict=True))
            ]
        table = DataFrame(rows, columns=["path", "step", "edge", "support"])
        edges = torch.tensor(table["edge"].tolist(), dtype=torch.long).view(-1, 3)
        is_reversed = edges[:, 1] >= len(self.dataset.relations)
        facts = self.dataset.invert_triples(edges).where(is_reversed[:, None], edges)
        names = triples_to_frame(self.dataset, facts).assign(reversed=is_reversed.numpy())
        return self.add_labels(table[["path", "step"]].join(names).join(table["support"]))

    def export(
        self,
        vectors: Literal["output", "input", "relations"] = "output",
        head: str | None = None,
        relation: str | None = None,
        tail: str | None = None,
    ) -> DataFrame:
        """Export vectors by name. A model without entity embeddings needs a query for `output`.

        Args:
            vectors: The encoder's `output`, its `input` embeddings, or those of the `relations`.
            head: The query's head; give this or `tail`.
            relation: The query's relation.
            tail: The query's tail.

        Returns:
            The columns name; for entities, quality_1, gate_1, … of the layers; and x0, x1, ….

        Raises:
            UserError: If the model has no such vectors.
        """
        model, relations = self.predictor.model, self.dataset.relations
        if vectors not in ("output", "input", "relations"):
            raise UserError(f"vectors must be output, input or relations, not {vectors!r}.")
        if vectors == "relations":
            names = [*relations, *(f"{name} (inverse)" for name in relations)]
            return vectors_to_frame(names, self.predictor.compute_relation_vectors(), {})
        if not model.has_entity_embeddings and (relation is None or vectors == "input"):
            raise UserError(
                "This model has no entity embeddings, only entity states under a query. Give a "
                "relation with a head or a tail, or export the vectors of relations."
            )
        query = self._vocabulary.encode_query(head, relation, tail) if relation else None
        states, columns = self.predictor.compute_states(query)
        values = model.get_entity_embeddings() if vectors == "input" else states
        return vectors_to_frame(self.dataset.entities, values, columns)

    def _encode_directed(self, head: str, relation: str, tail: str, inverse: bool) -> Tensor:
        ids = self._vocabulary.encode_triple(head, relation, tail)[None]
        return (self.dataset.invert_triples(ids) if inverse else ids)[0]
