"""Joins the runs that a study file plans with their records."""

from dataclasses import dataclass
from pathlib import Path

from pandas import DataFrame

from neuralkg_sf.config.sources import read_yaml
from neuralkg_sf.experiments.reports.comparison import ARM_COLUMNS, build_run_row, get_method_label
from neuralkg_sf.experiments.study_file import read_study
from neuralkg_sf.training.options import resolve_options
from published.formatting import format_minutes
from published.records import RecordStore

Arm = tuple[str, str, str]  # (dataset, model, method)


@dataclass(frozen=True)
class StudyResults:
    """The recorded runs of one study.

    Attributes:
        path: The study file, relative to the repository root.
        arms: Every planned arm, in the file's order.
        planned_count: The number of planned runs.
        runs: One row for each run that has a record.
    """

    path: str
    arms: list[Arm]
    planned_count: int
    runs: DataFrame

    @classmethod
    def from_records(cls, study_name: str, store: RecordStore) -> "StudyResults":
        """Look up each run of config/studies/<study_name>.yaml in `store`."""
        path, rows, arms = f"config/studies/{study_name}.yaml", [], []
        study = read_study(path, {})
        for run_name, sources in study.runs.items():
            config = resolve_options(*sources)
            dataset_name = str(config.data.dataset_name)
            arms.append((dataset_name, config.model_name, get_method_label(config)))
            if record := store.find_record(*sources):
                row = build_run_row(run_name, dataset_name, config, record["metrics"])
                rows.append(row | {"seed": config.trainer.seed} | record)
        return cls(path, list(dict.fromkeys(arms)), len(study.runs), DataFrame(rows))

    def select_runs(self, arm: Arm) -> DataFrame:
        """Return the rows of one arm."""
        if self.runs.empty:
            return self.runs
        return self.runs[(self.runs[ARM_COLUMNS] == list(arm)).all(axis=1)]

    def format_provenance(self) -> str:
        """Return the command that records the runs, and their seeds, commits, hardware and cost."""
        command = f"`python scripts/measure.py {self.path}`"
        text = f"{command}: {len(self.runs)} of {self.planned_count} runs recorded"
        if self.runs.empty:
            return f"{text}."
        seeds, commits, hardware = (
            ", ".join(map(str, self.runs[key].unique())) for key in ("seed", "commit", "hardware")
        )
        memory = max(metrics["peak_memory_gb"] for metrics in self.runs["metrics"])
        cost = f"{format_minutes(self.runs['seconds'].sum())} in total, peak memory {memory:.1f} GB"
        return f"{text}; seed {seeds}; commit {commits}; {hardware}; {cost}."


def list_unmeasured_configs(store: RecordStore) -> list[str]:
    """Return the training configs under config/ that have no record as they are."""
    paths = sorted(Path("config").glob("*/**/*.yaml"))
    return [
        path.as_posix()
        for path in paths
        if path.parts[1] not in ("studies", "sweeps") and not store.find_record(read_yaml(path))
    ]
