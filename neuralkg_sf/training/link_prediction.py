"""The LightningModule that trains a link predictor on the native engine."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from neuralkg_sf import distributed
from neuralkg_sf.config.options import Config
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.device_sampling import DeviceSampler
from neuralkg_sf.data.sampling import Batch, Sampler
from neuralkg_sf.models.base import LinkPredictor, Scorer
from neuralkg_sf.ops.backend import autocast, get_backend_name
from neuralkg_sf.training.cuda_graph import GraphedStep
from neuralkg_sf.training.gradients import attach_gradients
from neuralkg_sf.training.losses import compute_link_loss
from neuralkg_sf.training.module import TrainingModule


class LinkTraining(TrainingModule):
    """Trains a link predictor on the batches of `sampler`, which a subclass sets."""

    model: LinkPredictor
    sampler: Any

    def train_dataloader(self) -> Iterator[int]:
        return iter(range(self.step, self.total_steps))

    def training_step(self, *_: Any) -> Tensor:
        return self(self.sampler.sample(self.begin_step(), distributed.get_rank()))

    def forward(self, batch: Batch) -> Tensor:
        """Return the mean loss, with only one micro-batch's states in memory at a time."""
        with autocast(torch.bfloat16 if self.config.trainer.precision == "bf16" else None):
            graph = batch.graph if self.model.supports_edge_mask else batch.graph.compact()
            scorer = self.model.encode(graph, batch.entities)
            parameters, losses, gradients = list(self.model.parameters()), [], None
            queries = (batch.heads, batch.relations, batch.candidates, batch.shared_candidates)
            for rows, compute_scores in scorer.plan_micro_batches(*queries):
                if rows is None:
                    return self._compute_objective(scorer, batch, compute_scores())
                loss = self._compute_objective(scorer, batch.select(rows), compute_scores())
                loss = loss * (len(rows) / len(batch.heads))
                losses.append(loss.detach())
                new = torch.autograd.grad(loss, parameters, materialize_grads=True)
                gradients = new if gradients is None else torch._foreach_add(gradients, new)
        return attach_gradients(torch.stack(losses).sum(), parameters, gradients or ())

    def _compute_objective(self, scorer: Scorer, batch: Batch, scores: Tensor) -> Tensor:
        options = self.config.loss
        loss = compute_link_loss(scores, batch, options)
        if options.regularization:
            loss = loss + options.regularization * scorer.compute_mean_square()
        if options.n3:
            loss = loss.add(scorer.compute_n3(batch.heads, batch.relations), alpha=options.n3)
        if options.relation_loss:
            heads, relations, tails = batch.get_triples()
            logits = scorer.score_relations(heads, tails)
            loss = loss + options.relation_loss * F.cross_entropy(logits, relations)
        return loss


class LinkPrediction(LinkTraining):
    """Trains `model` on the training triples of `dataset`, which must be on the model's device."""

    def __init__(self, model: LinkPredictor, dataset: Dataset, config: Config) -> None:
        super().__init__()
        self.model = model
        self.graphed_step: GraphedStep | None = None
        backend = get_backend_name(dataset.train.device)
        samples_on_device = dataset.train.is_cuda or backend == "triton"
        self.sampler = (DeviceSampler if samples_on_device else Sampler)(
            dataset,
            config.loss,
            config.trainer.train_bs,
            config.trainer.seed,
            config.runtime.process_count,
        )
        self.uses_cuda_graph = (
            dataset.train.is_cuda
            and backend == "triton"
            and model.has_static_shapes
            and isinstance(self.sampler, DeviceSampler)
            and self.sampler.has_static_shapes
        )
        self.initialize_training(config, self.sampler.batch_sampler.steps_per_epoch)

    def training_step(self, *_: Any) -> Tensor:
        if not self.uses_cuda_graph:
            return super().training_step()
        step, rank = self.begin_step(), distributed.get_rank()
        if self.graphed_step is None:
            generators = [] if self.gate is None else [self.gate.generator]
            self.graphed_step = GraphedStep(self.compute_gradients, generators)
        loss, gradients = self.graphed_step(self.sampler.get_indices(step, rank))
        return attach_gradients(loss, list(self.parameters()), gradients)

    def on_train_end(self) -> None:
        self.graphed_step = None  # It holds memory, and addresses that Lightning is about to free.

    def compute_gradients(self, indices: Tensor) -> tuple[Tensor, list[Tensor | None]]:
        """Return the loss of the examples at `indices`, and each parameter's gradient."""
        assert isinstance(self.sampler, DeviceSampler)
        # New leaves, because autograd ties the parameters to the stream of their first use.
        leaves = {parameter: nn.Parameter(parameter.detach()) for parameter in self.parameters()}
        # Once per module: `functional_call` does not restore one that it reaches by two names.
        replacements: dict[str, Tensor] = {
            name: leaves[parameter]
            for prefix, module in self.named_modules()
            for name, parameter in module.named_parameters(prefix, recurse=False)
        }
        batch = self.sampler.build_batch(indices)
        loss = torch.func.functional_call(self, replacements, batch, tie_weights=False)
        gradients = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
        return loss.detach(), list(gradients)
