"""Times ComplEx in this package and in PyKEEN to the same validation MRR, and records the result.

    python scripts/compare_pykeen.py WN18RR --emb_dim 256 --time_limit 1200

PyKEEN trains under each of several settings until `time_limit`, and is validated after every
epoch. The target is the highest MRR that both libraries reach. This package's learning rate decays
to zero, so it trains anew for 1, 2, 4, ... epochs. Each time is that of the fastest run to reach
the target, without loading, compilation or validation. Needs the extra `benchmark`.
"""

import argparse
import json
import tempfile
import time
from contextlib import suppress
from importlib.metadata import version
from itertools import count, product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from measure import ROOT, get_clean_commit

import neuralkg_sf
from neuralkg_sf.config.options import DataOptions
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.loading import load_dataset
from neuralkg_sf.runs.directory import RunDirectory

_PYKEEN_BATCH_SIZE = 1024
_PYKEEN_NEGATIVE_COUNT = 32
_MAX_EPOCHS = 64
_EARLY_STOP_EPOCHS = 5


class Result(NamedTuple):
    """The validation MRR of one setting after `seconds` of training."""

    setting: str
    epochs: int
    seconds: float
    mrr: float


class _TrainingEnded(Exception):
    """Leaves PyKEEN's training loop."""


def train_pykeen(
    dataset: Dataset, emb_dim: int, loop_name: str, lr: float, l2: float, time_limit: float
) -> list[Result]:
    """Train PyKEEN's ComplEx with a softmax loss and inverse triples; a result for each epoch."""
    from pykeen.evaluation import RankBasedEvaluator
    from pykeen.models import ComplEx
    from pykeen.training import TrainingCallback, training_loop_resolver
    from pykeen.triples import CoreTriplesFactory

    sizes = dataset.num_entities, len(dataset.relations)
    triples = CoreTriplesFactory.create(dataset.train, *sizes, create_inverse_triples=True)
    model = ComplEx(
        triples_factory=triples,
        embedding_dim=emb_dim // 2,  # PyKEEN counts complex numbers.
        entity_initializer=lambda weight: torch.nn.init.normal_(weight, std=0.1),
        relation_initializer=lambda weight: torch.nn.init.normal_(weight, std=0.1),
        regularizer_kwargs={"weight": l2, "p": 2.0, "normalize": True},
        loss="crossentropy",
        random_seed=0,
    )
    setting = f"{loop_name}, lr {lr:g}, L2 {l2:g}"
    results: list[Result] = []

    class Validation(TrainingCallback):
        seconds, start_time = 0.0, None

        def pre_batch(self, **_: Any) -> None:
            self.start_time = self.start_time or time.perf_counter()

        def post_epoch(self, epoch: int, *_: Any, **__: Any) -> None:
            self.seconds += time.perf_counter() - (self.start_time or 0)
            metrics = RankBasedEvaluator().evaluate(
                model,
                dataset.valid,
                batch_size=256,
                use_tqdm=False,
                additional_filter_triples=[dataset.train, dataset.test],
            )
            results.append(Result(setting, epoch, self.seconds, metrics.get_metric("mrr")))
            print(f"PyKEEN {results[-1]}", flush=True)
            best_epoch = max(results, key=lambda result: result.mrr).epochs
            if self.seconds > time_limit or epoch - best_epoch >= _EARLY_STOP_EPOCHS:
                raise _TrainingEnded
            self.start_time = time.perf_counter()

    sampler = {"negative_sampler_kwargs": {"num_negs_per_pos": _PYKEEN_NEGATIVE_COUNT}}
    loop = training_loop_resolver.make(
        loop_name,
        sampler if loop_name == "sLCWA" else {},
        model=model,
        triples_factory=triples,
        optimizer=torch.optim.Adam(model.get_grad_params(), lr),
        automatic_memory_optimization=False,
    )
    with suppress(_TrainingEnded):
        loop.train(triples, 10**6, _PYKEEN_BATCH_SIZE, use_tqdm=False, callbacks=Validation())
    return results


def train_native(dataset_name: str, emb_dim: int, epoch_count: int) -> Result:
    """Train the default ComplEx for `epoch_count` epochs."""
    options: dict[str, Any] = {
        "dataset_name": dataset_name,
        "emb_dim": emb_dim,
        "accelerator": "cpu",
    }
    options |= {"max_epochs": epoch_count, "check_per_epoch": epoch_count, "limit_test_batches": 1}
    with tempfile.TemporaryDirectory() as directory:
        run = neuralkg_sf.train(model_name="ComplEx", output_dir=directory, **options)
        seconds = float(
            RunDirectory(run.path).read_tensors("last")["seconds"]
        )  # Before validation.
        return Result("defaults", epoch_count, seconds, run.metrics["Eval|mrr"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset_name")
    parser.add_argument("--emb_dim", type=int, default=256, help="Real numbers per entity.")
    parser.add_argument("--time_limit", type=float, default=600, help="Seconds for each setting.")
    parser.add_argument("--loops", nargs="+", default=["LCWA", "sLCWA"], help="PyKEEN's loops.")
    parser.add_argument("--lr", nargs="+", type=float, default=[0.01, 0.05], help="PyKEEN's.")
    parser.add_argument("--l2", nargs="+", type=float, default=[0.01], help="PyKEEN's penalty.")
    parser.add_argument("--results", type=Path, default=ROOT / "results/measurements/pykeen.jsonl")
    flags = parser.parse_args()
    commit, dataset = get_clean_commit(), load_dataset(DataOptions(dataset_name=flags.dataset_name))
    peer_results = [
        result
        for setting in product(flags.loops, flags.lr, flags.l2)
        for result in train_pykeen(dataset, flags.emb_dim, *setting, flags.time_limit)
    ]
    peer_mrr, native_results = max(result.mrr for result in peer_results), []
    for epoch_count in (2**exponent for exponent in count()):
        native_results.append(train_native(flags.dataset_name, flags.emb_dim, epoch_count))
        if native_results[-1].mrr >= peer_mrr or epoch_count == _MAX_EPOCHS:
            break
    target_mrr = min(peer_mrr, max(result.mrr for result in native_results))
    native, peer = (
        min((each for each in results if each.mrr >= target_mrr), key=lambda each: each.seconds)
        for results in (native_results, peer_results)
    )
    cpu_name = torch.cpu.get_capabilities()["cpu_name"]
    record = {
        "options": {key: value for key, value in vars(flags).items() if key != "results"},
        "commit": commit,
        "hardware": f"{cpu_name}, {torch.get_num_threads()} threads",
        "pykeen_version": version("pykeen"),
        "target_mrr": target_mrr,
        "native": native._asdict(),
        "pykeen": peer._asdict(),
    }
    flags.results.parent.mkdir(parents=True, exist_ok=True)
    with flags.results.open("a", encoding="utf-8") as file:
        print(json.dumps(record), file=file)
    print(json.dumps(record, indent=2))


if __name__ == "__main__":
    main()
