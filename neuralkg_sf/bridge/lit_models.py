"""NeuralKG's LitModels under Lightning 2, whose epoch-end hooks receive no step outputs."""

from typing import Any

from neuralkg.lit_model import CompGCNLitModel, RGCNLitModel
from pytorch_lightning import LightningModule


class _MetricAggregation(LightningModule):
    """Replaces the `*_epoch_end` hooks of Lightning 1, which Lightning 2 rejects."""

    validation_epoch_end = None
    test_epoch_end = None

    def on_validation_epoch_start(self) -> None:
        self._outputs: list[dict[str, float]] = []

    def on_validation_batch_end(self, outputs: Any, *_: Any, **__: Any) -> None:
        self._outputs.append(outputs)

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_end = on_validation_batch_end

    def on_validation_epoch_end(self) -> None:
        self._log_means("Eval")

    def on_test_epoch_end(self) -> None:
        self._log_means("Test")

    def _log_means(self, prefix: str) -> None:
        """Log unrounded means, unlike NeuralKG, so that early stopping detects small gains."""
        totals = {key: sum(output[key] for output in self._outputs) for key in self._outputs[0]}
        count = totals.pop("count")
        self.log_dict(
            {f"{prefix}|{key}": total / count for key, total in totals.items()}, prog_bar=True
        )


class SFRGCNLitModel(_MetricAggregation, RGCNLitModel):
    """Trains `SFRGCN` on the batches of `GraphSampler`."""


class SFCompGCNLitModel(_MetricAggregation, CompGCNLitModel):
    """Trains `SFCompGCN` or `SFNBFNet` on the batches of `CompGCNSampler`."""
