"""Held-out rows in the trainer's process, and their metrics after each tree."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.backends.stacking import StackedLayout
from sgbt.backends.worker import BinnedDataset, PartitionWorker, TreeUpdate
from sgbt.losses import Loss
from sgbt.model.ensemble import update_running_average
from sgbt.tree.layout import HistogramLayout


def average_by_chain(values: Array, weight: Array | None, n_chains: int) -> list[float]:
    values = values.reshape(n_chains, -1)
    if weight is None:
        return (np.add.reduce(values, axis=1, dtype=float) / values.shape[1]).tolist()
    weight = weight.reshape(n_chains, -1)
    return (np.add.reduce(values * weight, axis=1) / np.add.reduce(weight, axis=1)).tolist()


class ValidationWorker(PartitionWorker):
    """Validation rows. ``prediction`` is the margin that the chains would give if they ended now.

    ``compute_scores`` returns each chain's score for such a prediction.
    """

    def __init__(
        self,
        rows: BinnedDataset,
        stack: StackedLayout,
        prediction: Array,
        averaging_fraction: float,
        compute_scores: Callable[[Array], list[float]] | None = None,
    ) -> None:
        super().__init__(rows, stack.layout, stack.n_chains)
        self.prediction, self._averaging_fraction = prediction, averaging_fraction
        self._compute_scores, self._offset = compute_scores, rows.get_offset()

    def replace_features(self, binned: Array, layout: HistogramLayout) -> None:
        self.rows, self.layout = replace(self.rows, binned=binned), layout

    def replay_tree(self, update: TreeUpdate) -> None:
        super().replay_tree(update)
        self.prediction = update_running_average(
            self.prediction, self.rows.margin, self._averaging_fraction, update.iteration
        )

    def compute_metrics(self, loss: Loss) -> dict[str, list[float]]:
        """Return each metric for each chain."""
        losses = loss.compute_validation_losses(self.rows.y, self.prediction, self._offset)
        metrics = {"validation_loss": average_by_chain(losses, self.rows.weight, self.n_chains)}
        if self._compute_scores is not None:
            metrics["validation_score"] = self._compute_scores(self.prediction)
        return metrics
