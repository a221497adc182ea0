"""The interface between the trainer and the rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from sgbt._utils.arrays import Array
from sgbt._utils.random import RandomStreams, StreamId
from sgbt.losses import Loss
from sgbt.preprocessing.binning import MAX_BINS
from sgbt.tree.grower import LevelStatistics, TreeGrower
from sgbt.tree.leaf_values import GradientStatistics
from sgbt.tree.structure import Tree

# Metrics by name, for each number of trees in the chain.
type Scores = dict[int, dict[str, float]]


@dataclass(frozen=True, kw_only=True, slots=True)
class LeafStatistics:
    """Sums of shape (n_outputs, n_leaves) without Langevin noise, and each leaf's weight."""

    sums: GradientStatistics
    cover: Array
    dispersion: float = 1.0
    # The same leaves' sums from the exchanges that chose their parents' splits.
    parent_round_statistics: GradientStatistics | None = None
    # The values that minimise the loss in each leaf, if they are known. They replace Newton steps.
    minimizers: Array | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class SearchSampling:
    """The part of the rows, outputs and thresholds that the split search uses."""

    row_fraction: float = 1.0
    n_outputs: int | None = None  # None is all of them.
    noise_ignores_weights: bool = False
    max_bins: int = MAX_BINS  # As in `CoarseLayout`.

    def count_outputs(self, loss: Loss) -> int:
        return min(loss.n_outputs - loss.n_constant_outputs, self.n_outputs or loss.n_outputs)

    def select_outputs(self, loss: Loss, streams: RandomStreams, iteration: int) -> Array | slice:
        """Return the index of the outputs to search in ``iteration``."""
        n_outputs = loss.n_outputs - loss.n_constant_outputs
        if self.count_outputs(loss) == n_outputs:
            return slice(n_outputs)
        rng = streams.create_generator(StreamId.OUTPUTS, iteration)
        return rng.permutation(n_outputs)[: self.n_outputs]


class Backend(Protocol):
    """Holds the rows and their current predictions, and returns only sums over them."""

    def shrink_model(self, factor: float) -> None:
        """Multiply the current predictions by ``factor``."""

    def aggregate_statistics(
        self, growing: Sequence[TreeGrower], grown: TreeGrower | None
    ) -> tuple[Sequence[LevelStatistics], LeafStatistics | None]:
        """Return sums for the open nodes of each growing tree, and the grown tree's leaves."""

    def add_trees(self, grown: TreeGrower, trees: Sequence[Tree]) -> None:
        """Add each chain's finished tree to its current predictions."""
