"""The base class of loaded runs."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from neuralkg_sf.config.options import Config
from neuralkg_sf.console import format_metrics
from neuralkg_sf.errors import UserError
from neuralkg_sf.runs.directory import RunDirectory

# Maps a run or its path, and an output directory, to the path of the written page.
ReportWriter = Callable[[Any, str | Path | None], Path]


class StoredRun:
    """A run directory with its best weights loaded. Threads may share an instance.

    Attributes:
        config: The run's options.
        dataset: Its names and splits.
        model: The module that its metrics describe, in evaluation mode. Do not modify it.
        prediction_model: The module that predicts: `model`, or its refit on the held-out data.
    """

    _has_stored_graph = True

    def __init__(
        self,
        directory: RunDirectory,
        config: Config,
        dataset: Any,
        model: Any,
        write_report: ReportWriter | None = None,
        prediction_model: Any = None,
    ) -> None:
        self._directory = directory
        self._write_report = write_report
        self.config = config
        self.dataset = dataset
        self.model = model.eval() if model.training else model
        self.prediction_model = self.model if prediction_model is None else prediction_model

    @property
    def path(self) -> Path:
        """The run directory."""
        return self._directory.path

    @property
    def has_stored_graph(self) -> bool:
        """Whether `dataset` is the run directory's own, and not one from `on` or `add_facts`."""
        return self._has_stored_graph

    @property
    def metrics(self) -> dict[str, Any]:
        """The contents of metrics.json: the results of the best weights on the run's own data."""
        return dict(self._directory.read_json("metrics.json"))

    @property
    def about(self) -> dict[str, Any]:
        """The contents of run.json: the format, the data's label, versions and the machine."""
        return self._directory.read_metadata()

    @property
    def history(self) -> list[dict[str, Any]]:
        """One record for each validation."""
        return self._directory.read_history()

    def report(self, output_dir: str | Path | None = None) -> Path:
        """Write an HTML report on this run, as the `report` command does.

        Args:
            output_dir: The report's directory; by default `report` in the run directory. A run
                on another graph has no default.

        Returns:
            The path of the page.

        Raises:
            UserError: If the report cannot be written.
        """
        if self._write_report is None:
            raise UserError("report needs a run from neuralkg_sf.load or neuralkg_sf.train.")
        return self._write_report(self, output_dir)

    def without_held_out(self) -> Self:
        """Return this run with the weights and the graph that its metrics describe.

        Returns:
            A run whose predictions, explanations and exports use no held-out data.
        """
        dataset = replace(self.dataset, generated_splits=())
        run = type(self)(self._directory, self.config, dataset, self.model, self._write_report)
        run._has_stored_graph = self._has_stored_graph
        return run

    def __repr__(self) -> str:
        model = ", ".join([self.config.model_name, *self.model.describe()])
        fields = {"Model": f"{model}, method {self.config.model.method}"} | self._describe()
        lines = (f"  {label:<7}{text}" for label, text in fields.items())
        return "\n".join([f"{type(self).__name__}({str(self.path)!r})", *lines])

    def _describe(self) -> dict[str, str]:
        """Return the labelled lines of `repr` about the data and the metrics."""
        metrics = self.metrics if self._directory.has_metrics() else {}
        return {
            label: format_metrics(metrics, prefix)
            for label, prefix in (("Valid", "Eval"), ("Test", "Test"))
            if any(key.startswith(f"{prefix}|") for key in metrics)
        }
