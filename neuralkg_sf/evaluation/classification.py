"""A node classifier's logits in evaluation mode."""

from torch import Tensor, nn

from neuralkg_sf.data.nodes import NodeDataset
from neuralkg_sf.evaluation.ranking import check_finite, evaluation_mode
from neuralkg_sf.nn.stack import StackTrace


def compute_class_logits(
    model: nn.Module, dataset: NodeDataset, trace: StackTrace | None = None
) -> Tensor:
    """Return the logits, [N, classes], on the CPU. Raise `DivergedError` if one is not finite."""
    dataset = dataset.to(next(model.parameters()).device)
    with evaluation_mode(model):
        return check_finite(model(*dataset.inputs, trace).cpu())
