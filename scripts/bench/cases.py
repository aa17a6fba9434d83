"""The benchmark's workloads, their sizes, and the peers that can run them."""

from dataclasses import dataclass
from typing import Any, Literal

from neuralkg_sf.bridge.stock_models import SAMPLERS
from neuralkg_sf.config.options import Config
from neuralkg_sf.training.options import resolve_options

Workload = Literal["step", "test"]


@dataclass(frozen=True)
class Case:
    """A training step, or the ranking of the whole test split, under the given options."""

    name: str
    workload: Workload
    options: dict[str, Any]
    peers: tuple[str, ...]

    def build_config(self, accelerator: str) -> Config:
        return resolve_options(self.options, {"accelerator": accelerator, "max_epochs": 1000})


def _build_link_cases(graph: str) -> list[Case]:
    is_wordnet = graph == "WN18RR"
    rgcn = SAMPLERS["RGCN"] | {
        "model_name": "RGCN",
        "num_layers": 2,
        "emb_dim": 300 if is_wordnet else 500,
        "num_blocks": 100,
        "init_std": 1,
        "dropout": 0.2,
        "encoder_drop": 0,
        "decoder_model": "DistMult",
        "num_neg": 10,
        "regularization": 1e-5,
        "weight_decay": 0,
        "lr": 1e-4,
        "train_bs": 10_000 if is_wordnet else 40_000,
    }
    compgcn = SAMPLERS["CompGCN"] | {
        "model_name": "CompGCN",
        "num_layers": 1,
        "emb_dim": 100,
        "out_dim": 200,
        "init_std": 0.1,
        "dropout": 0.1,
        "encoder_drop": 0.3,
        "decoder_model": "ConvE",
        "weight_decay": 0,
        "lr": 1e-4,
        "train_bs": 2048,
    }
    nbfnet = {"num_layers": 6, "emb_dim": 32, "loss_name": "adversarial", "num_neg": 32}
    nbfnet |= {} if is_wordnet else {"query_dependent": True, "message_graph": "without_pairs"}
    deep_compgcn = compgcn | {"num_layers": 4, "emb_dim": 200, "quality_refresh": 50}
    rows: list[tuple[str, Any, dict[str, Any], tuple[str, ...]]] = [
        ("R-GCN", "step", rgcn, ("NeuralKG", "PyG", "PyKEEN")),
        ("R-GCN", "test", rgcn, ("NeuralKG", "PyG", "PyKEEN")),
        ("CompGCN", "step", compgcn, ("NeuralKG", "PyKEEN")),
        ("CompGCN", "test", compgcn, ("NeuralKG", "PyKEEN")),
        *(
            (f"NBFNet batch {size}", "step", nbfnet | {"train_bs": size}, ("dense", "base"))
            for size in ((32, 256) if is_wordnet else (64,))
        ),
        ("NBFNet", "test", nbfnet, ("dense",)),
        ("R-GCN 4 layers", "step", rgcn | {"num_layers": 4}, ("base",)),
        ("CompGCN 4 layers", "step", deep_compgcn, ("base",)),
    ]
    return [
        Case(f"{name} {workload}, {graph}", workload, options | {"dataset_name": graph}, peers)
        for name, workload, options, peers in rows
    ]


def _build_node_case(graph: str) -> Case:
    options = {"model_name": "OrderedGNN", "method": "base", "dataset_name": graph}
    return Case(f"Ordered GNN step, {graph}", "step", options, ("PyG",))


CASES = {
    case.name: case
    for case in (
        *_build_link_cases("WN18RR"),
        *_build_link_cases("FB15K237"),
        *map(_build_node_case, ("Texas", "Actor")),
    )
}
