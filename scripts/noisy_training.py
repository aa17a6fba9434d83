"""Compares the gates on WN18RR when some of its training triples are replaced by false ones.

    python scripts/noisy_training.py

The noise depends on its rate and the seed, so all methods with one seed train on the same graph.
A run that has a record is skipped, so the same command resumes.
"""

import argparse
import itertools
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measure import get_clean_commit
from published.noise import METHODS, NOISE_PATH
from published.records import append_record, find_records
from torch import Tensor, nn

import neuralkg_sf
from neuralkg_sf.config.options import DataOptions, GateMode
from neuralkg_sf.config.sections import option
from neuralkg_sf.config.sources import read_yaml
from neuralkg_sf.data.dataset import SPLITS, Dataset
from neuralkg_sf.data.loading import load_dataset
from neuralkg_sf.models.registry import register_model
from neuralkg_sf.models.rgcn import RGCN
from neuralkg_sf.nn.gate import Gate, GateInput
from neuralkg_sf.nn.layers.context import LayerContext
from neuralkg_sf.nn.quality import score_edges

_CONFIG = Path(__file__).parents[1] / "config"


@register_model("EdgeGatedRGCN")
class EdgeGatedRGCN(RGCN):
    """An R-GCN whose messages are scaled by g_e = gumbel(w · f(u, r, v)), [E], at each layer.

    f is the decoder's logit on the layer's input states: one term of Eq. 11.
    """

    class Options(RGCN.Options):
        edge_gate: GateMode = option("learned", "The gate on each edge, or a control.")

    has_static_shapes = False

    def __init__(self, *sizes: Any, **options: Any) -> None:
        super().__init__(*sizes, **options)
        self.edge_gate = Gate(self.options.num_layers, self.options.edge_gate)
        for layer in self.stack.layers:
            layer.register_forward_pre_hook(self._gate_edges)

    def _gate_edges(self, layer: nn.Module, inputs: Any) -> tuple[Tensor, Tensor, LayerContext]:
        (state, message, context), index = inputs, list(self.stack.layers).index(layer)

        def compute_confidence(state: Tensor) -> Tensor:
            tails = self.decoder.encode_tails(state, None)
            return score_edges(self.decoder, tails, context.relations, context.graph)

        noise = self.edge_gate.sample_noise(len(context.norm))
        gate_input = GateInput(compute_confidence, len(context.norm))
        gates = self.edge_gate(index, state, gate_input, None if noise is None else noise[index])
        return state, message, context._replace(norm=context.norm * gates.value)


def corrupt_training_triples(dataset: Dataset, rate: float, seed: int) -> Dataset:
    """Make a fraction `rate` of the training triples false, with a random head or tail."""
    generator, train = np.random.default_rng(seed), dataset.train.clone()
    rows = torch.from_numpy(generator.permutation(len(train))[: round(rate * len(train))])
    while len(rows):
        columns, entities = (
            torch.from_numpy(generator.integers(limit, size=len(rows)))
            for limit in (2, dataset.num_entities)
        )
        train[rows] = dataset.train[rows]
        train[rows, 2 * columns] = entities
        rows = rows[dataset.known.contains(*train[rows].T)]
    return replace(dataset, train=train)


def measure(dataset: Dataset, options: dict[str, Any]) -> dict[str, float]:
    """Return the validation and test MRR of one run on `dataset`."""
    with tempfile.TemporaryDirectory() as directory:
        for split in SPLITS:
            lines = (
                f"{dataset.entities[h]}\t{dataset.relations[r]}\t{dataset.entities[t]}\n"
                for h, r, t in getattr(dataset, split).tolist()
            )
            Path(directory, f"{split}.txt").write_text("".join(lines), "utf-8")
        run = neuralkg_sf.train(**options, data_path=directory, output_dir=Path(directory, "run"))
        keys = {"valid": "Eval|mrr", "test": "Test|mrr", "seconds": "seconds"}
        return {name: round(run.metrics[key], 4) for name, key in keys.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=float, nargs="+", default=[0.1, 0.3])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--output", type=Path, default=NOISE_PATH)
    flags = parser.parse_args()
    commit, dataset = get_clean_commit(), load_dataset(DataOptions(dataset_name="WN18RR"))
    recipe = read_yaml(_CONFIG / "WN18RR/RGCN.yaml")
    recipe |= read_yaml(_CONFIG / "studies/laptop_our_recipe.yaml")["options"]
    for seed, rate, method in itertools.product(flags.seeds, flags.rates, METHODS):
        identity = {"rate": rate, "method": method, "seed": seed}
        if not find_records(flags.output, **identity):
            noisy = corrupt_training_triples(dataset, rate, seed)
            metrics = measure(noisy, recipe | METHODS[method] | {"seed": seed})
            environment = {"threads": torch.get_num_threads(), "commit": commit}
            append_record(flags.output, identity | metrics | environment)


if __name__ == "__main__":
    main()
