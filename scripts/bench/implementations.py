"""Runs a benchmark case on this library, on a variant of it, or on a peer."""

from typing import Any

from bench import native
from bench.timing import Timing
from neuralkg_sf.config.options import Config

# This library with other options.
VARIANTS: dict[str, dict[str, Any]] = {
    "native": {},
    "base": {"method": "base"},
    "bf16": {"precision": "bf16"},
    "torch": {"backend": "torch"},
}


def time_implementation(name: str, workload: str, config: Config, dataset: Any) -> Timing:
    """Time one of `VARIANTS`, `dense`, `NeuralKG`, `PyG` or `PyKEEN`."""
    if name in VARIANTS:
        return native.time_native(workload, config.replace(**VARIANTS[name]), dataset)
    if name == "dense":
        return native.time_dense(workload, config, dataset)
    if name == "NeuralKG":
        from bench.neuralkg_peer import time_neuralkg

        return time_neuralkg(workload, config, dataset)
    if config.classifies_nodes:
        from bench.node_peer import time_node_peer

        return time_node_peer(config, dataset)
    from bench.layer_peers import time_layer_peer

    return time_layer_peer(name, workload, config, dataset)
