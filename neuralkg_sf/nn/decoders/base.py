"""The decoder interface and its registry."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from neuralkg_sf.config.registry import Registry
from neuralkg_sf.config.sections import Section
from neuralkg_sf.errors import UserError
from neuralkg_sf.nn.stack import select_rows
from neuralkg_sf.ops.linear import linear
from neuralkg_sf.ops.pair_dot import pair_dot


@dataclass(frozen=True)
class Tails:
    """Entities in the form in which a decoder compares them with queries.

    Attributes:
        vectors: [N, d].
        offset: [N], added to the dot product with a query.
    """

    vectors: Tensor
    offset: Tensor | None = None

    def select(self, indices: Tensor) -> list["Tails"]:
        """Return one `Tails` for each row of `indices`.

        Args:
            indices: Row indices into `vectors`, [G, K].
        """
        # One gather serves all rows, because each gather has a gradient of shape [N, d].
        present = (part for part in (self.vectors, self.offset) if part is not None)
        selected = [select_rows(part, indices.flatten()) for part in present]
        if len(indices) == 1:
            return [Tails(*selected)]
        columns = (part.split(indices.shape[1]) for part in selected)
        return [Tails(*parts) for parts in zip(*columns, strict=True)]


class Decoder(nn.Module, ABC):
    """Maps (head, relation) to a query vector, whose dot product with a tail gives the logit.

    The costly part therefore runs once for each query, however many tails are scored. A subclass
    implements `encode_query`, and may declare options in a nested `Options` section.

    Args:
        num_entities: The number of entities.
        width: The width d of entity states and relation embeddings.
        **options: Values for the fields of `Options`.

    Attributes:
        is_complex: Whether a vector's halves are real and imaginary parts, for the N3 penalty.
    """

    Options: ClassVar[type[Section]] = Section
    is_complex: ClassVar[bool] = False
    # Queries to encode at once on a CPU, so that intermediate tensors stay in cache.
    query_chunk_size = 8192

    def __init__(self, num_entities: int, width: int, **options: Any) -> None:
        super().__init__()
        self.options: Any = self.Options(**options)

    @classmethod
    def check_width(cls, width: int) -> None:
        """Check that the decoder supports a width.

        Args:
            width: The width d.

        Raises:
            UserError: If it does not.
        """
        if cls.is_complex and width % 2:
            raise UserError(f"Bad options: {cls.__name__} needs an even width, not {width}.")

    @classmethod
    def predicts_relations(cls) -> bool:
        """Return whether the class implements `encode_pair`, which `relation_loss` needs."""
        return cls.encode_pair is not Decoder.encode_pair

    def get_chunk_size(self, device: torch.device) -> int:
        """Return how many queries to encode at once.

        Args:
            device: The queries' device. A GPU needs larger chunks for full utilization.
        """
        return self.query_chunk_size * (32 if device.type == "cuda" else 1)

    @abstractmethod
    def encode_query(self, heads: Tensor, relations: Tensor, frozen: bool = False) -> Tensor:
        """Encode the queries (h, r, ?).

        Args:
            heads: Head states, [Q, d].
            relations: Relation embeddings, [Q, d].
            frozen: Apply no dropout and update no statistics.

        Returns:
            Query vectors, [Q, d].
        """

    def encode_pair(self, heads: Tensor, tails: Tensor) -> Tensor:
        """Encode the queries (h, ?, t). Optional; `relation_loss` needs it.

        Args:
            heads: Head states, [Q, d].
            tails: Tail states, [Q, d].

        Returns:
            Query vectors, [Q, d], to score against the relation embeddings.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot predict a relation")

    def encode_tails(self, states: Tensor, entities: Tensor | None) -> Tails:
        """Prepare entity states for comparison with query vectors.

        Args:
            states: [N, d].
            entities: Each row's entity, [N]; None if row i is entity i.
        """
        return Tails(states)

    def compute_logits(
        self, products: Tensor, queries: Tensor, broadcast: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Map dot products to logits; by default the identity.

        Args:
            products: Dot products of queries and tails, plus `Tails.offset`: [P] or [Q, N].
            queries: The result of `encode_query`, [Q, d].
            broadcast: Aligns a tensor [Q] with `products`.
        """
        return products

    def score_pairs(
        self, queries: Tensor, tails: Tails, query_index: Tensor, tail_index: Tensor
    ) -> Tensor:
        """Return the logits of P (query, tail) pairs, [P].

        Args:
            queries: The result of `encode_query`, [Q, d].
            tails: The result of `encode_tails`.
            query_index: Each pair's row in `queries`, [P].
            tail_index: Each pair's row in `tails`, [P].
        """
        products = pair_dot(queries, tails.vectors, query_index, tail_index)
        if tails.offset is not None:
            products = products + tails.offset.index_select(0, tail_index)
        return self.compute_logits(products, queries, lambda x: x.index_select(0, query_index))

    def score_all(self, queries: Tensor, tails: Tails) -> Tensor:
        """Return the logit of every query with every tail, [Q, N].

        Args:
            queries: The result of `encode_query`, [Q, d].
            tails: The result of `encode_tails`.
        """
        products = linear(queries, tails.vectors.T, tails.offset)
        return self.compute_logits(products, queries, lambda x: x[:, None])


DECODERS: Registry[type[Decoder]] = Registry("decoder_model", "neuralkg_sf.nn.decoders")


def register_decoder(name: str) -> Callable[[type[Decoder]], type[Decoder]]:
    """Return a class decorator that makes a `Decoder` subclass a value of `decoder_model`.

    A run directory holds no code, so register the class again before loading such a run.

    Args:
        name: The option's value.

    Raises:
        UserError: If `name` is that of a built-in decoder.
    """
    return DECODERS.register(name)
