"""Prints the latency of the commands and of the Python API, as a Markdown table.

    python scripts/benchmark_latency.py [--graphs UMLS WN18RR FB15K237]

The models have their default sizes and make one step, since their speed does not depend on what
they have learned.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import torch
from bench.timing import time_call
from pandas import DataFrame

import neuralkg_sf
from neuralkg_sf.data.loading import load_dataset
from neuralkg_sf.inference.names import triples_to_frame
from neuralkg_sf.runs.directory import RunDirectory
from neuralkg_sf.training.options import resolve_options


def build_command(*arguments: object, **environment: str) -> Callable[[], object]:
    line = [sys.executable, "-m", "neuralkg_sf", *map(str, arguments)]
    return lambda: subprocess.run(
        line, env=os.environ | environment, check=True, capture_output=True
    )


def time_data_loading(graph: str, directory: Path) -> dict[str, float]:
    config = resolve_options({"dataset_name": graph})
    dataset, file = load_dataset(config.data), directory / f"{graph}.csv"
    triples_to_frame(dataset, torch.cat([dataset.train, dataset.valid, dataset.test])).to_csv(
        file, index=False
    )
    return {
        "Load the known graph": time_call(lambda: load_dataset(config.data)),
        "Read and split it as one CSV file": time_call(lambda: load_dataset(config.data, file)),
    }


def time_inference(graph: str, model: str, directory: Path) -> dict[str, float]:
    path = directory / graph / model
    limits = {"limit_val_batches": 0.002, "limit_test_batches": 0.002}
    with redirect_stdout(io.StringIO()):
        run = neuralkg_sf.train(
            None, dataset_name=graph, model_name=model, max_steps=1, output_dir=path, **limits
        )
    assert isinstance(run, neuralkg_sf.Run)
    sample = triples_to_frame(run.dataset, run.dataset.test).sample(30, random_state=0).to_numpy()
    head, relation, tail = sample[0]
    run.predict(head=head, relation=relation)
    times, plain_times = (
        [time_call(partial(run.predict, h, r, probability=probability)) for h, r, _ in sample]
        for probability in (True, False)
    )
    stored = RunDirectory(path)
    last = stored.read_tensors("last")
    latencies = {
        "write a checkpoint": time_call(lambda: stored.write_tensors("last", last)),
        "load()": time_call(lambda: neuralkg_sf.load(path)),
        "predict(), median of 30": float(np.median(times)),
        "predict(), slowest of 30": max(times),
        "predict(probability=False), median of 30": float(np.median(plain_times)),
        "the predict command": time_call(
            build_command("predict", path, "--head", head, "--relation", relation)
        ),
        "explain()": time_call(lambda: run.explain(head, relation, tail)),
        "export()": time_call(lambda: run.export(head=head, relation=relation)),
    }
    return {f"{model}: {name}": seconds for name, seconds in latencies.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", nargs="+", default=["UMLS", "WN18RR", "FB15K237"])
    graphs = parser.parse_args().graphs
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, columns = Path(temporary_directory), {}
        print(f"--help: {time_call(build_command('--help')):.2f} s")
        for attempt in ("compiling the kernels", "with them cached"):
            train = build_command(
                "--max_steps=1",
                "--output_dir",
                directory / attempt,
                NUMBA_CACHE_DIR=temporary_directory,
            )
            print(f"One NBFNet step on the demo graph, {attempt}: {time_call(train):.1f} s")
        for graph in graphs:
            columns[graph] = time_data_loading(graph, directory)
            for model in ("RGCN", "CompGCN", "NBFNet"):
                columns[graph] |= time_inference(graph, model, directory)
    print((1000 * DataFrame(columns).rename_axis("Milliseconds")).to_markdown(floatfmt=",.0f"))


if __name__ == "__main__":
    main()
