"""The LightningModule that trains a node classifier, on the whole graph at each step."""

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from neuralkg_sf.config.options import Config
from neuralkg_sf.data.nodes import NodeDataset
from neuralkg_sf.training.module import TrainingModule


class NodeClassification(TrainingModule):
    """Minimizes the cross entropy of the training nodes. One step is one epoch."""

    has_fast_validation = True

    def __init__(self, model: nn.Module, dataset: NodeDataset, config: Config) -> None:
        super().__init__()
        self.model = model
        self.inputs = dataset.inputs
        self.nodes, self.labels = dataset.train, dataset.labels[dataset.train]
        self.initialize_training(config, steps_per_epoch=1)

    def train_dataloader(self) -> Iterator[int]:
        return iter(range(self.step, self.total_steps))

    def training_step(self, *_: Any) -> Tensor:
        self.begin_step()
        return F.cross_entropy(self.model(*self.inputs)[self.nodes], self.labels)
