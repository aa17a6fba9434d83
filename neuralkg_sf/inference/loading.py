"""Loads a run directory for inference."""

from pathlib import Path

from neuralkg_sf.data.dataset import merge_generated_splits
from neuralkg_sf.errors import UserError
from neuralkg_sf.evaluation.splits import choose_device
from neuralkg_sf.inference.link_run import Run
from neuralkg_sf.inference.node_run import NodeRun
from neuralkg_sf.inference.stored_run import ReportWriter
from neuralkg_sf.models.registry import build_model
from neuralkg_sf.runs.checkpoint import load_weights
from neuralkg_sf.runs.directory import RunDirectory


def load_run(
    path: str | Path,
    accelerator: str = "auto",
    backend: str = "auto",
    write_report: ReportWriter | None = None,
) -> Run | NodeRun:
    """Implement `neuralkg_sf.load`, which supplies `write_report` from a higher layer."""
    directory = RunDirectory.open(path)
    if not directory.has_tensors("best"):
        raise UserError(f"{path} has not been validated yet. Continue it with --resume.")
    config = directory.read_config().replace(accelerator=accelerator, backend=backend)
    dataset = directory.read_dataset()
    model = build_model(config, dataset)
    load_weights(model, directory.read_tensors("best"))
    device, refit_model = choose_device(config.runtime.accelerator), None
    if directory.has_tensors("refit"):
        refit_model = build_model(config, merge_generated_splits(dataset))
        load_weights(refit_model, directory.read_tensors("refit"))
        refit_model.to(device).eval()
    run_class = NodeRun if config.classifies_nodes else Run
    return run_class(directory, config, dataset, model.to(device), write_report, refit_model)
