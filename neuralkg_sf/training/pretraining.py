"""The LightningModule that pretrains a link predictor on episodes of several graphs."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch

from neuralkg_sf.config.options import Config
from neuralkg_sf.data.episodes import Corpus, EpisodeSampler
from neuralkg_sf.evaluation.splits import MetricPrefix, evaluate_split
from neuralkg_sf.models.base import LinkPredictor
from neuralkg_sf.runs.directory import Record
from neuralkg_sf.training.link_prediction import LinkTraining

_MAX_GRADIENT_NORM = 1.0  # Episodes differ widely in the size of their gradients.


class Pretraining(LinkTraining):
    """Trains `model`, which must accept new relations, on the graphs of `corpus`."""

    def __init__(
        self, model: LinkPredictor, corpus: Corpus, config: Config, device: torch.device
    ) -> None:
        super().__init__()
        self.model = model
        self.initialize_training(config, corpus.options.steps_per_epoch)
        self.sampler = EpisodeSampler(
            corpus, config.trainer.train_bs, config.trainer.seed, self.total_steps, device
        )

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        torch.nn.utils.clip_grad_norm_(self.parameters(), _MAX_GRADIENT_NORM, foreach=True)

    def evaluate(
        self, model: Any, dataset: Corpus, prefix: MetricPrefix, on_batch_end: Callable[[], None]
    ) -> Record:
        """Return the mean metrics of the validation graphs, and each one's MRR. None is tested."""
        if prefix == "Test":
            return {}
        records = {
            name: evaluate_split(model, graph, self.config, prefix, on_batch_end)
            for name, graph in dataset.validation.items()
        }
        reductions: dict[str, Any] = {"Eval|triples": sum, "Eval|partial": any}
        summary = {
            key: reductions.get(key, fmean)(record[key] for record in records.values())
            for key in next(iter(records.values()))
        }
        return summary | {f"Graph|{name}": record["Eval|mrr"] for name, record in records.items()}
