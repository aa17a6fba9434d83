"""Reads the run directories of earlier formats."""

import re
from collections.abc import Mapping

from torch import Tensor

# Format 1's names of weights, as patterns for a whole part of a key, with the present names.
_FORMAT_1_KEYS = {
    "entity_vectors": "entity_embeddings",
    "relation_vectors": "relation_embeddings",
    "query_vectors": "query_embeddings",
    "remedy": "skip_connection",
    "mixers": "projections",
    "splitter": "gate_linear",
    "from_everyone": "fully_adjacent",
    "added": "fully_adjacent",
    "added_relation": "fully_adjacent",
    "after": "activation",
    "memory": "caches",
    "inputs": "input_linears",
    "from_node": "node_linear",
    "from_edge": "edge_matrix",
}

# Options that early runs did not store, with the values that describe how they were trained.
IMPLICIT_OPTIONS = {"identity_init": False, "n3": 0.0, "rm_rate": 1.0, "layer_lr_scale": 1.0}
IMPLICIT_PRETRAINING_OPTIONS = {"max_holdout": 0.2, "crawl_rate": 0.0, "pair_holdout_rates": None}


def migrate_weight_keys(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename format 1's weights and optimizer states. Keys inside a user's PyG layer are kept."""

    def rename_key(key: str) -> str:
        prefix, *user_parts = key.partition(".conv.")
        renamed = re.sub(r"\w+", lambda part: _FORMAT_1_KEYS.get(part[0], part[0]), prefix)
        return renamed + "".join(user_parts)

    return {rename_key(key): tensor for key, tensor in tensors.items()}
