"""The whole GPU check and benchmark, most important first.

    python scripts/check_gpu.py [--only REGEX] [--output FILE]

Each result is printed, and appended to the output file as a line of JSON, as soon as it is known.
The exit status is 1 if any check fails.
"""

import argparse
import io
import json
import math
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from bench import native, timing
from bench.cases import CASES
from bench.implementations import time_implementation

import neuralkg_sf
from neuralkg_sf.config.sources import read_yaml
from neuralkg_sf.data.loading import load_dataset
from neuralkg_sf.ops import parity
from neuralkg_sf.runs.revision import get_code_revision
from neuralkg_sf.training.options import resolve_options

ROOT = Path(__file__).resolve().parent.parent
GRAPHS = ("WN18RR", "FB15K237")
_MAX_PASS_STEPS = 500  # A longer pass over the triples is extrapolated from this many steps.
Result = dict[str, Any]


@cache
def load_graph(name: str) -> Any:
    return load_dataset(resolve_options({"dataset_name": name}).data)


def train_quietly(**options: Any) -> Result:
    """Return the metrics of a whole run on the GPU."""
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(io.StringIO()):
        return neuralkg_sf.train(**options, accelerator="gpu", output_dir=directory).metrics


def check_parity() -> Result:
    cases = parity.build_cases(torch.device("cuda"))
    errors = {name: parity.measure_error(case) for name, case in cases.items()}
    if max(errors.values()) > parity.TOLERANCE:
        raise AssertionError(f"relative errors: {errors}")
    return {"max_relative_error": max(errors.values())}


def time_training_pass(case_name: str) -> Result:
    """Time as many queries as the graph has triples, through the trainer, with its checkpoints."""
    options = CASES[case_name].options | {"limit_val_batches": 1, "limit_test_batches": 1}
    pass_steps = math.ceil(len(load_graph(options["dataset_name"]).train) / options["train_bs"])
    train_quietly(**options, eval_bs=8, max_steps=3)
    metrics = train_quietly(**options, eval_bs=8, max_steps=min(pass_steps, _MAX_PASS_STEPS))
    fraction = metrics["steps"] / pass_steps
    return {
        "seconds": metrics["seconds"] / fraction,
        "fraction": fraction,
        "peak_gpu_memory_gb": metrics["peak_gpu_memory_gb"],
    }


def time_test_split(case_name: str) -> Result:
    config = CASES[case_name].build_config("gpu")
    dataset = load_graph(str(config.data.dataset_name))
    native.build_workload("test", config.replace(limit_test_batches=2), dataset)()
    return {"seconds": timing.time_call(native.build_workload("test", config, dataset))}


def compare_steps(case_name: str) -> Result:
    """Return the milliseconds of a step for this library, its variants and the installed peers."""
    case = CASES[case_name]
    config = case.build_config("gpu")
    # DGL's wheels have no CUDA.
    peers = [p for p in case.peers if p != "NeuralKG" and (p != "PyKEEN" or find_spec("pykeen"))]
    variants = ["native", "bf16"] + ([] if "dense" in peers else ["torch"])
    dataset = load_graph(str(config.data.dataset_name))
    return {
        f"{name}_ms": 1000 * time_implementation(name, "step", config, dataset).seconds
        for name in (*variants, *peers)
    }


def run_recipe(path: Path) -> Result:
    metrics = train_quietly(**read_yaml(path))
    return {key: metrics[key] for key in ("seconds", "Eval|mrr", "Test|mrr", "peak_gpu_memory_gb")}


def run_tests() -> Result:
    workers = ["-n", "8"] if find_spec("xdist") else []
    command = [sys.executable, "-m", "pytest", "-q", "--gpu", *workers]
    files = ["tests/test_gpu.py", "tests/test_triton.py"]
    process = subprocess.run([*command, *files], cwd=ROOT, capture_output=True, text=True)
    if process.returncode:
        print(process.stdout[-6000:], file=sys.stderr)
        raise AssertionError(process.stdout.strip().rpartition("\n")[2] or process.stderr[-200:])
    return {"summary": process.stdout.splitlines()[-1]}


def list_checks() -> Iterator[tuple[str, Callable[[], Result]]]:
    yield "Kernel parity", check_parity
    nbfnet_steps = ("NBFNet batch 256 step, WN18RR", "NBFNet batch 64 step, FB15K237")
    for name in nbfnet_steps:
        yield name.replace("step", "pass"), partial(time_training_pass, name)
    for name in ("NBFNet test, FB15K237", "NBFNet test, WN18RR"):
        yield name, partial(time_test_split, name)
    for name in (f"{model} step, {graph}" for model in ("R-GCN", "CompGCN") for graph in GRAPHS):
        yield name, partial(compare_steps, name)
    for path in (f"config/{graph}/{name}.yaml" for graph in GRAPHS for name in ("RGCN", "CompGCN")):
        yield path, partial(run_recipe, ROOT / path)
    for name in nbfnet_steps:
        yield name, partial(compare_steps, name)
    yield "Tests", run_tests


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="The checks to run, by name.")
    parser.add_argument("--output", type=Path, default=Path("output/gpu_check.jsonl"))
    flags = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    warnings.simplefilter("ignore")
    timing.MIN_SECONDS = 0.3
    flags.output.parent.mkdir(parents=True, exist_ok=True)
    environment = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "revision": get_code_revision(),
    }
    failure_count = 0
    for name, check in list_checks():
        if not re.search(flags.only, name):
            continue
        start = time.monotonic()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        try:
            result = {
                k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in check().items()
            }
        except Exception as error:  # The later checks may still pass.
            failure_count += 1
            result = {"error": f"{type(error).__name__}: {error}"[:1000]}
        print(f"{name}: {result} [{time.monotonic() - start:.0f} s]", flush=True)
        record = {"check": name, **result, **environment}
        with flags.output.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
    return int(failure_count > 0)


if __name__ == "__main__":
    raise SystemExit(main())
