"""Trains a run from each config, combines the runs, and records the ensemble.

    python scripts/measure_ensemble.py config/WN18RR/NBFNet.yaml config/WN18RR/RGCN.yaml

Stop it at any time: the same command resumes, and another ensemble reuses the same members.
"""

import argparse
import tempfile
from pathlib import Path

from measure import describe_hardware, get_clean_commit, hash_options, round_metrics
from published.ensembles import ENSEMBLE_PATH
from published.records import append_record, resolve_non_default_options

import neuralkg_sf
from neuralkg_sf.config.sources import read_yaml


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+", type=Path)
    parser.add_argument("--output_dir", type=Path, default=Path("output/members"))
    parser.add_argument("--results", type=Path, default=ENSEMBLE_PATH)
    flags = parser.parse_args()
    commit, members, member_records = get_clean_commit(), [], []
    for path in flags.configs:
        options = resolve_non_default_options(read_yaml(path))
        directory = flags.output_dir / f"{options['model_name']},{hash_options(options)}"
        # The ensemble's test result is the one that is reported.
        run = neuralkg_sf.train(**options, limit_test_batches=1, output_dir=directory, resume=True)
        members.append(run.path)
        metrics = {key: run.metrics[key] for key in ("Eval|mrr", "Eval|partial", "seconds")}
        member_records.append(
            {"config": path.as_posix(), "options": options, "metrics": round_metrics(metrics)}
        )
    with tempfile.TemporaryDirectory() as ensemble_directory:
        ensemble = neuralkg_sf.ensemble(members, ensemble_directory)
        record = {
            "members": member_records,
            "weights": [round(weight, 4) for weight in ensemble.model.member_weights.tolist()],
            "commit": commit,
            "hardware": describe_hardware(ensemble),
            "metrics": round_metrics(ensemble.metrics),
        }
    append_record(flags.results, record)


if __name__ == "__main__":
    main()
