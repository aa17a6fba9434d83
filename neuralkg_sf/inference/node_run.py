"""A loaded node-classification run."""

from typing import Any

from pandas import DataFrame, Series
from torch import Tensor

from neuralkg_sf.data.nodes import UNLABELLED, NodeDataset
from neuralkg_sf.evaluation.classification import compute_class_logits
from neuralkg_sf.evaluation.splits import evaluate_split
from neuralkg_sf.inference.explanations import collect_gate_columns
from neuralkg_sf.inference.names import select_names, vectors_to_frame
from neuralkg_sf.inference.stored_run import StoredRun
from neuralkg_sf.nn.stack import StackTrace
from neuralkg_sf.ops.backend import use_backend


class NodeRun(StoredRun):
    """A node-classification run, as `train` and `load` return it. Threads may share one."""

    dataset: NodeDataset

    def evaluate(self) -> dict[str, Any]:
        """Measure the accuracy on the validation and test nodes.

        Returns:
            The values `Eval|accuracy` and `Test|accuracy`.
        """
        with use_backend(self.config.runtime.backend):
            metrics = evaluate_split(self.model, self.dataset, self.config, "Eval")
            return metrics | evaluate_split(self.model, self.dataset, self.config, "Test")

    def predict(self, keep_known: bool = False) -> DataFrame:
        """Predict the most probable label of each unlabelled node.

        Args:
            keep_known: Also list the labelled nodes, with their label in the column `known`.

        Returns:
            The columns node, label and probability.
        """
        nodes, classes, labels = self.dataset.nodes, self.dataset.classes, self.dataset.labels
        probability, predicted = self._compute_logits().softmax(1).max(1)
        columns = {"label": select_names(classes, predicted), "probability": probability.numpy()}
        table = DataFrame({"node": nodes, **columns})
        if keep_known:
            known = [None if label == UNLABELLED else classes[label] for label in labels.tolist()]
            return table.assign(known=Series(known))
        return table[(labels == UNLABELLED).numpy()].reset_index(drop=True)

    def export(self) -> DataFrame:
        """Export each node's gates and class logits.

        Returns:
            The columns name; quality_1, gate_1, … for the layers; and the logits x0, x1, ….
        """
        trace = StackTrace()
        logits = self._compute_logits(trace)
        columns = collect_gate_columns(trace, len(logits))
        return vectors_to_frame(self.dataset.nodes, logits, columns)

    def _compute_logits(self, trace: StackTrace | None = None) -> Tensor:
        with use_backend(self.config.runtime.backend):
            return compute_class_logits(self.prediction_model, self.dataset, trace)

    def _describe(self) -> dict[str, str]:
        sizes = f"{len(self.dataset.nodes):,} nodes, {len(self.dataset.classes):,} classes"
        return {"Data": sizes} | super()._describe()
