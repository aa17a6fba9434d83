"""The parts of `engine: neuralkg`: a model, its LitModel class, and NeuralKG's data module."""

import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import dgl
import numpy as np
import torch
from neuralkg.data import CompGCNSampler, GraphSampler, KGDataModule
from torch import nn

from neuralkg_sf.bridge.lit_models import SFCompGCNLitModel, SFRGCNLitModel
from neuralkg_sf.bridge.models import SFRGCN, SFCompGCN, SFNBFNet
from neuralkg_sf.config.options import Config
from neuralkg_sf.data.dataset import SPLITS, Dataset
from neuralkg_sf.data.sampling import BatchSampler, derive_seed
from neuralkg_sf.errors import DivergedError

# The model, the sampler, the LitModel, and NeuralKG's name of the loss.
_CLASSES: dict[str, tuple[Any, Any, type, str]] = {
    "RGCN": (SFRGCN, GraphSampler, SFRGCNLitModel, "RGCN_Loss"),
    "CompGCN": (SFCompGCN, CompGCNSampler, SFCompGCNLitModel, "Cross_Entropy_Loss"),
    "NBFNet": (SFNBFNet, CompGCNSampler, SFCompGCNLitModel, "Cross_Entropy_Loss"),
}


class StepDataModule(KGDataModule):
    """Samples each batch from its step's index alone, and keeps an epoch's last, short batch.

    Attributes:
        get_remaining_steps: Returns the indices of the steps to sample. Set it before training.
    """

    get_remaining_steps: Callable[[], range]

    def __init__(self, args: Namespace, sampler: Any) -> None:
        super().__init__(args, sampler)
        self.setup()
        self.batch_sampler = BatchSampler(len(self.data_train), args.train_bs, args.seed)
        args.train_bs = self.batch_sampler.batch_size

    def train_dataloader(self) -> Iterator[dict[str, Any]]:
        for step in self.get_remaining_steps():
            np.random.seed(derive_seed(self.args.seed, "negatives", step))
            indices = self.batch_sampler.get_indices(step).tolist()
            yield self.train_sampler.sampling([self.data_train[index] for index in indices])


class EngineParts(NamedTuple):
    """What trains a model in NeuralKG: `lit_model_class(model, args)`, fitted on `data`."""

    lit_model_class: type
    model: nn.Module
    args: Namespace
    data: StepDataModule


def build_parts(config: Config, dataset: Dataset) -> EngineParts:
    """Build a new model for `config`, and a data module for the training split of `dataset`."""
    model_class, sampler_class, lit_model_class, loss_name = _CLASSES[config.model_name]
    fixed = {"loss_name": loss_name, "optim_name": "Adam", "num_workers": 0, "use_weight": False}
    args = Namespace(
        **config.as_options() | fixed, sf_config=config, num_edges=2 * len(dataset.train)
    )
    # NeuralKG's samplers divide by each degree, and then replace the infinities.
    with tempfile.TemporaryDirectory() as args.data_path, np.errstate(divide="ignore"):
        write_ids(dataset, Path(args.data_path), ["train"])
        data = StepDataModule(args, sampler_class(args))
    torch.default_generator.manual_seed(config.trainer.seed)
    return EngineParts(lit_model_class, model_class(args), args, data)


@contextmanager
def translate_nan_error(step: int) -> Iterator[None]:
    """Raise `DivergedError` instead of the error that NeuralKG's BCELoss raises for a NaN."""
    try:
        yield
    except RuntimeError as error:
        if "between 0 and 1" not in str(error):
            raise
        raise DivergedError(f"Training diverged at step {step}. Lower lr.") from error


def dgl_has_cuda() -> bool:
    """Return whether the installed DGL can use a GPU."""
    try:
        dgl.graph(([0], [0])).to("cuda:0")
    except dgl.DGLError:
        return False
    return True


def write_ids(dataset: Dataset, directory: Path, splits: Sequence[str]) -> None:
    """Write `dataset` in NeuralKG's layout, with IDs as names. Splits not in `splits` are empty."""
    for name, count in (("entities", dataset.num_entities), ("relations", len(dataset.relations))):
        rows = np.arange(count).repeat(2).reshape(-1, 2)
        np.savetxt(directory / f"{name}.dict", rows, "%d", "\t")
    for split in SPLITS:
        triples = getattr(dataset, split).numpy() if split in splits else []
        np.savetxt(directory / f"{split}.txt", triples, "%d", "\t")
