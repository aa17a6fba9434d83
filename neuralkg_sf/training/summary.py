"""Prints a run's data, model, method, device and backend before training starts."""

from pathlib import Path

import torch

from neuralkg_sf.config.options import Config
from neuralkg_sf.console import log_status
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.loading import summarize_dataset
from neuralkg_sf.data.nodes import NodeDataset
from neuralkg_sf.models.base import Model
from neuralkg_sf.ops.backend import get_backend_name


def log_run_summary(
    config: Config,
    label: str,
    dataset: Dataset | NodeDataset,
    model: Model,
    run_path: Path,
    start_notes: list[str],
    unused_options: list[str],
) -> None:
    """Print the summary. `start_notes` say where the initial weights came from."""
    counts, *warnings = summarize_dataset(dataset)
    log_status("Data", f"{label}: {counts}")
    for warning in warnings:
        log_status("", warning)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    details = [config.model_name, *model.describe(), f"{parameter_count:,} weights"]
    log_status("Model", ", ".join(details))
    log_status("Method", _describe_method(config, model))
    for note in start_notes:
        log_status("Start", note)
    device = next(model.parameters()).device
    threads = f"cpu, {torch.get_num_threads()} threads"
    hardware = threads if device.type == "cpu" else torch.cuda.get_device_name(device)
    if config.runtime.process_count > 1:
        hardware += f", in {config.runtime.process_count} processes"
    log_status(
        "Device", f"{hardware}; engine {config.runtime.engine}, backend {get_backend_name(device)}"
    )
    if unused_options:
        log_status("Unused", f"by {config.model_name} on this engine: {', '.join(unused_options)}")
    if not config.classifies_nodes:
        log_status(
            "Metrics", "ranks are filtered by all splits, over heads and tails; ties get their mean"
        )
    log_status("Run", str(run_path))


def _describe_method(config: Config, model: Model) -> str:
    if config.model.method != "sf" or model.find_gate() is None:
        return config.model.method
    # The last layer's message is never read, and the decoder cannot score a narrower input.
    gated_count = config.model.num_layers - 1 - (config.model.width != config.model.emb_dim)
    if gated_count < 1:
        return "sf, which equals base here, as no layer's gate is read; add a layer"
    return f"sf, {config.model.gate} gate in {gated_count} of {config.model.num_layers} layers"
