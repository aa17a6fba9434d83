"""Trains the runs of a study that have no record yet, and records each as it ends.

    python scripts/measure.py config/studies/recipes.yaml --only 'WN18RR.*NBFNet'
    python scripts/measure.py config/studies/recipes.yaml --jobs 4 --results results/gpu

With `--jobs`, several runs share the machine and its GPU. Stop it at any time: the same command
resumes from the last checkpoints.
"""

import argparse
import hashlib
import json
import multiprocessing
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch
from inductive import INDUCTIVE_TEST_GRAPHS, evaluate_inductive
from published.records import RecordStore, resolve_non_default_options

import neuralkg_sf
from neuralkg_sf.config.options import QUALITY_GATES
from neuralkg_sf.experiments.reports.run_report import build_open_gate_table
from neuralkg_sf.experiments.study_file import read_study
from neuralkg_sf.runs.directory import Record
from neuralkg_sf.training.options import resolve_options

ROOT = Path(__file__).parent.parent


def get_clean_commit() -> str:
    def run_git(*arguments: str) -> str:
        return subprocess.check_output(["git", "-C", ROOT, *arguments], text=True).strip()

    if run_git("status", "--porcelain", "neuralkg_sf"):
        raise SystemExit("Commit the changes in neuralkg_sf/ first: a record names its commit.")
    return run_git("rev-parse", "--short", "HEAD")


def hash_options(options: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(options).encode()).hexdigest()[:8]


def describe_hardware(run: neuralkg_sf.Run | neuralkg_sf.NodeRun) -> str:
    on_gpu = run.about["device"] == "cuda"
    name = torch.cuda.get_device_name() if on_gpu else torch.cpu.get_capabilities()["cpu_name"]
    return f"{name}, {run.about['threads']} threads"


def round_metrics(metrics: Record) -> Record:
    return {k: round(v, 5) if isinstance(v, float) else v for k, v in metrics.items()}


def measure(options: dict[str, Any], output_directory: Path) -> Record:
    run = neuralkg_sf.train(**options, output_dir=output_directory, resume=True)
    record: Record = {"hardware": describe_hardware(run), "metrics": round_metrics(run.metrics)}
    if run.config.model.gate_mode in QUALITY_GATES:
        last = run.history[-1]
        record["gates"] = {k: round(v, 3) for k, v in last.items() if k.startswith("Gate|")}
    if run.config.model.gate_mode in QUALITY_GATES and run.config.model_name == "CompGCN":
        assert isinstance(run, neuralkg_sf.Run)
        record["open_gates"] = json.loads(
            build_open_gate_table(run).round(4).to_json(orient="records")
        )
    if run.config.data.dataset_name in INDUCTIVE_TEST_GRAPHS:
        record["new_entities"] = evaluate_inductive(
            run, INDUCTIVE_TEST_GRAPHS[run.config.data.dataset_name]
        )
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study")
    parser.add_argument("--only", default="", help="A pattern that a run's name must contain.")
    parser.add_argument("--results", type=Path, default=ROOT / "results")
    parser.add_argument("--output_dir", type=Path, default=Path("output/measured"))
    parser.add_argument("--jobs", type=int, default=1, help="Runs to train at the same time.")
    parser.add_argument("--commit", help="The code's commit, if this is no git checkout.")
    flags = parser.parse_args()
    study, commit = read_study(flags.study, {}), flags.commit or get_clean_commit()
    flags.results.mkdir(parents=True, exist_ok=True)
    records = RecordStore(flags.results)
    # A process for each run, so that the peak memory is its own.
    context = multiprocessing.get_context("forkserver")
    # Imported once, as that takes as long as a run on a small graph.
    modules = ["__main__", "neuralkg_sf.training.session", "torch._dynamo"]
    if any(resolve_options(*sources).classifies_nodes for sources in study.runs.values()):
        modules.append("torch_geometric.nn")
    context.set_forkserver_preload(modules)
    pending: dict[str, tuple[str, dict[str, Any]]] = {}  # Runs with equal options count once.
    for name, sources in study.runs.items():
        if re.search(flags.only, name) and not records.find_record(*sources):
            options = resolve_non_default_options(*sources)
            pending.setdefault(hash_options(options), (name, options))
    failure_count = 0
    with ProcessPoolExecutor(flags.jobs, context, max_tasks_per_child=1) as pool:
        futures = {
            pool.submit(measure, options, flags.output_dir / f"{name},{digest}"): (name, options)
            for digest, (name, options) in pending.items()
        }
        try:
            for future in as_completed(futures):
                name, options = futures[future]
                if error := future.exception():  # The other runs are still recorded.
                    failure_count += 1
                    print(f"{name} failed: {error}", file=sys.stderr)
                    continue
                shared = {"concurrent_runs": flags.jobs} if flags.jobs > 1 else {}
                record = {"options": options, "commit": commit, **shared, **future.result()}
                records.add_record(study.name, record)
        finally:
            pool.shutdown(cancel_futures=True)  # After Ctrl-C, start no further run.
    raise SystemExit(int(failure_count > 0))


if __name__ == "__main__":
    main()
