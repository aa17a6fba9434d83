"""Times this library and its peers on a CPU, and prints the ratios as a Markdown table.

    python scripts/benchmark.py [--only REGEX] [--baseline CHECKOUT]

Each measurement has its own process, so that none inherits another's memory or settings. The
table ends with the operations that a default step dispatches on the Triton backend.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
Result = dict[str, Any]


def measure(case_name: str, implementation: str) -> Result:
    """Return the seconds, the fraction that was run, the peak memory, and our counted work."""
    from bench.cases import CASES
    from bench.implementations import time_implementation
    from bench.native import get_refresh_period
    from bench.roofline import count_work

    from neuralkg_sf.data.loading import load_task_dataset
    from neuralkg_sf.memory import get_peak_memory_gb

    warnings.simplefilter("ignore")
    case = CASES[case_name]
    config = case.build_config("cpu")
    dataset: Any = load_task_dataset(config.data, config.task)
    result: Result = time_implementation(implementation, case.workload, config, dataset)._asdict()
    result["gb"] = get_peak_memory_gb()
    if implementation == "native" and get_refresh_period(config) == 1:
        result["work"] = count_work(case.workload, config, dataset)
    return result


def measure_in_subprocess(case_name: str, implementation: str, checkout: Path = ROOT) -> Result:
    """Run `measure` with the code of `checkout`."""
    script = checkout / "scripts/benchmark.py"
    command = [sys.executable, str(script), "--measure", case_name, implementation]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    if process.returncode:
        return {"error": (process.stderr.strip() or "out of memory").splitlines()[-1][:80]}
    return dict(json.loads(process.stdout.splitlines()[-1]))


def format_result(result: Result) -> str:
    if "error" in result:
        return f"not run: {result['error']}"
    marker = "*" if result.get("fraction", 1) < 1 else ""
    return f"{format_number(result['seconds'])} s{marker}, {result['gb']:.1f} GB"


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def print_timings(pattern: str, baseline: Path | None) -> None:
    from bench.cases import CASES
    from bench.roofline import describe_machine, estimate_seconds

    print(describe_machine(), end="\n\n")
    print("| Workload | Ours | Roofline | Peer | Peer's cost | Speed-up |\n" + "| --- " * 6 + "|")
    for name, case in CASES.items():
        candidates = ["baseline"] * bool(baseline) + list(case.peers)
        if not (peers := [peer for peer in candidates if re.search(pattern, f"{name}: {peer}")]):
            continue
        native_result = measure_in_subprocess(name, "native")
        roofline = ""
        if "work" in native_result:
            bound = estimate_seconds(*native_result["work"])
            roofline = f"{bound:.2g} s ({bound / native_result['seconds']:.0%})"
        first_cells = f"{name} | {format_result(native_result)} | {roofline}"
        for peer in peers:
            if baseline and peer == "baseline":
                peer_result = measure_in_subprocess(name, "native", baseline.resolve())
            else:
                peer_result = measure_in_subprocess(name, peer)
            has_failed = "error" in native_result | peer_result
            ratio = (
                ""
                if has_failed
                else format_number(peer_result["seconds"] / native_result["seconds"])
            )
            print(
                f"| {first_cells} | {peer} | {format_result(peer_result)} | {ratio} |", flush=True
            )
            first_cells = "| |"


def print_dispatch_counts() -> None:
    from bench.dispatch_counts import LIMITS, count_default_step

    print("\n| Default step on Triton | Operations | Synchronizations |\n" + "| --- " * 3 + "|")
    for model_name in LIMITS:
        operations, synchronizations = count_default_step(model_name)
        print(f"| {model_name} | {operations.total()} | {synchronizations.total()} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="Rows, as 'workload: peer'.")
    parser.add_argument("--baseline", type=Path, help="Another checkout, to time as a peer.")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.measure:
        print(json.dumps(measure(*flags.measure)))
        return
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.
    print_timings(flags.only, flags.baseline)
    if find_spec("triton"):
        print_dispatch_counts()


if __name__ == "__main__":
    main()
