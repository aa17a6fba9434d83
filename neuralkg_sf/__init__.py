"""Knowledge-graph link prediction with self-filtered graph neural networks.

Torch is imported on first use, so that the command's help appears at once.
"""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from neuralkg_sf.errors import UserError

if TYPE_CHECKING:
    from neuralkg_sf.inference.link_run import Run
    from neuralkg_sf.inference.node_run import NodeRun
    from neuralkg_sf.inference.predictor import Predictor
    from neuralkg_sf.models.pyg_encoder import register_encoder
    from neuralkg_sf.models.registry import register_model
    from neuralkg_sf.nn.decoders import register_decoder
    from neuralkg_sf.nn.self_filtered import SelfFiltered

__version__ = "0.1.0"
__all__ = [
    "NodeRun",
    "Predictor",
    "Run",
    "SelfFiltered",
    "UserError",
    "ensemble",
    "load",
    "pretrain",
    "register_decoder",
    "register_encoder",
    "register_model",
    "train",
]
_LAZY_MODULES = {
    "NodeRun": "inference.node_run",
    "Predictor": "inference.predictor",
    "Run": "inference.link_run",
    "SelfFiltered": "nn.self_filtered",
    "register_decoder": "nn.decoders",
    "register_encoder": "models.pyg_encoder",
    "register_model": "models.registry",
}


def train(config_path: str | Path | None = None, **options: Any) -> "Run | NodeRun":
    """Train a model, test its best weights, and load the result.

    Args:
        config_path: A YAML file of options.
        **options: Any option, which overrides the file's value. `data_path` and `initial_vectors`
            may be DataFrames.

    Returns:
        A `Run`, or a `NodeRun` if the model classifies nodes.

    Raises:
        UserError: If an option or an input file is invalid, or training diverges.
    """
    from neuralkg_sf.config.sources import read_yaml
    from neuralkg_sf.training.options import resolve_options
    from neuralkg_sf.training.tracking import get_agent_options

    frames = {key: value for key, value in options.items() if hasattr(value, "columns")}
    sources = [
        read_yaml(config_path) if config_path else {},
        options | dict.fromkeys(frames, "DataFrame"),
    ]
    config = resolve_options(*sources)  # Report a bad option before Lightning's slow import.
    from neuralkg_sf.evaluation.splits import choose_device
    from neuralkg_sf.runs.directory import RunDirectory
    from neuralkg_sf.training import session
    from neuralkg_sf.training.devices import get_process_device, use_device

    path = session.train(*sources, get_agent_options(config.runtime.output_dir), frames=frames)
    runtime = RunDirectory(path).read_config().runtime  # A resumed run has options of its own.
    with use_device(get_process_device(runtime, choose_device(runtime.accelerator).type)):
        return load(path, runtime.accelerator, runtime.backend)


def pretrain(config_path: str | Path | None = None, **options: Any) -> "Run":
    """Pretrain a model on several graphs, and load the result.

    Args:
        config_path: A YAML file of options.
        **options: `graphs`, other pretraining options, and those of `train`. They override the
            file's values.

    Returns:
        A `Run` without a graph. `Run.on` applies it to one.

    Raises:
        UserError: If an option or a graph is invalid, or training diverges.
    """
    from neuralkg_sf.config.sources import read_yaml
    from neuralkg_sf.runs.directory import RunDirectory
    from neuralkg_sf.training import pretraining_session

    path = pretraining_session.pretrain(read_yaml(config_path) if config_path else {}, options)
    runtime = RunDirectory(path).read_config().runtime
    return cast("Run", load(path, runtime.accelerator, runtime.backend))


def ensemble(runs: Sequence[str | Path], output_dir: str | Path, **options: Any) -> "Run":
    """Combine link-prediction runs on one graph into a run that adds their weighted logits.

    Args:
        runs: Two or more run directories with the same splits. One may be `pretrained`.
        output_dir: The directory of the new run, which needs no member's directory.
        **options: `accelerator`, `backend`, and the options of `Run.evaluate`.

    Returns:
        The ensemble, with member weights fitted on the validation split.

    Raises:
        UserError: If the names or the splits of the runs differ, or `output_dir` is not empty.
    """
    from neuralkg_sf.inference.ensemble import create_ensemble
    from neuralkg_sf.runs.directory import RunDirectory

    path = create_ensemble(runs, output_dir, **options)
    runtime = RunDirectory(path).read_config().runtime
    return cast("Run", load(path, runtime.accelerator, runtime.backend))


def load(path: str | Path, accelerator: str = "auto", backend: str = "auto") -> "Run | NodeRun":
    """Load a run directory with its best weights. No process-wide setting changes.

    Args:
        path: The run directory, or `pretrained` for the weights in this package.
        accelerator: `auto`, `cpu` or `gpu`, whichever device the run was trained on.
        backend: The kernels: `auto`, `torch` or `triton`.

    Returns:
        A `Run`, or a `NodeRun` if the model classifies nodes.

    Raises:
        UserError: If `path` is not a run directory, is damaged, or has no validated weights yet.
    """
    from neuralkg_sf.inference.loading import load_run

    return load_run(path, accelerator, backend, _write_report)


def _write_report(path: Path, output_dir: str | Path | None) -> Path:
    from neuralkg_sf.experiments.reports import write_report

    return write_report(path, output_dir)


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
