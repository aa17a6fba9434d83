"""Trains and evaluates each link-prediction encoder on generated power-law graphs of two sizes.

    python scripts/large_graphs.py [--models RGCN NBFNet] [--scales 0.1 1] [--datasets YAGO3-10]

Scale 1 has 3 million triples, 400,000 entities and 50 relations. The models have their defaults.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
from pandas import DataFrame

_STEPS, _RANKED_TRIPLES = 1, 16


def generate_power_law_graph(scale: float) -> DataFrame:
    """Every entity is some triple's head. The k-th is sampled in proportion to k^-0.7."""
    generator = np.random.default_rng(0)
    entities = int(400_000 * scale)
    triples = int(3_000_000 * scale)
    weights = np.arange(1, entities + 1) ** -0.7
    heads, tails = generator.choice(entities, (2, triples), p=weights / weights.sum())
    heads[:entities] = np.arange(entities)
    return DataFrame(
        {"head": heads, "relation": generator.integers(50, size=triples), "tail": tails}
    )


def measure(data_flag: str, model: str, directory: Path) -> str:
    limits = [f"--eval_bs={_RANKED_TRIPLES}", "--limit_val_batches=1", "--limit_test_batches=1"]
    flags = [
        data_flag,
        "--holdout=0.001",
        f"--model_name={model}",
        f"--max_steps={_STEPS}",
    ]
    command = [sys.executable, "-m", "neuralkg_sf", *flags, *limits, f"--output_dir={directory}"]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        return f"failed: {(process.stderr.strip() or 'killed').splitlines()[-1]}"
    metrics = json.loads((directory / "metrics.json").read_text())
    return f"{metrics['seconds']:.1f} s, {metrics['peak_memory_gb']:.1f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["RGCN", "CompGCN", "SEGNN", "NBFNet"])
    parser.add_argument("--scales", nargs="+", type=float, default=[0.1, 1])
    parser.add_argument("--datasets", nargs="*", default=["YAGO3-10"], help="Known datasets.")
    flags = parser.parse_args()
    print(f"{_STEPS} step, checkpoints, and twice the ranking of {_RANKED_TRIPLES} triples:")
    with tempfile.TemporaryDirectory() as temporary_directory:
        data_flags = {name: f"--dataset_name={name}" for name in flags.datasets}
        for scale in flags.scales:
            graph = generate_power_law_graph(scale)
            graph.to_csv(file := Path(temporary_directory, f"{len(graph)}.csv"), index=False)
            data_flags[f"{len(graph):,} triples"] = f"--data_path={file}"
        for (name, data_flag), model in product(data_flags.items(), flags.models):
            result = measure(data_flag, model, Path(temporary_directory, f"{name}-{model}"))
            print(f"{name}, {model}: {result}", flush=True)


if __name__ == "__main__":
    main()
