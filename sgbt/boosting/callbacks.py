"""The trainer's per-iteration events and callbacks, including early stopping."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from sgbt.backends.base import Scores
from sgbt.model.ensemble import Chain

# An improvement must exceed these fractions of the current loss and of the first loss.
_RELATIVE_TOLERANCE = 1e-3
_INITIAL_LOSS_TOLERANCE = 1e-6
# Losses that differ by less are equal up to rounding.
_ROUNDING_TOLERANCE = 1e-12


@dataclass(frozen=True, slots=True)
class IterationEvent:
    """The state after a tree. ``scores`` holds the metrics that arrived since the last event."""

    iteration: int
    scores: Scores
    get_chain: Callable[[], Chain]  # A function, because building the chain takes linear time.

    @property
    def latest_scores(self) -> dict[str, float]:
        return self.scores[max(self.scores)] if self.scores else {}


# Called after each tree. A true result ends the chain.
type IterationCallback = Callable[[IterationEvent], bool | None]


# Returns an estimator's fitted attributes for a chain, given the losses of its iterations so far.
type SnapshotBuilder = Callable[[Chain, list[dict[str, float]]], dict[str, Any]]


class ProgressReporter(Protocol):
    """Receives the stages of a whole fit, and supplies each chain's callbacks."""

    @property
    def requires_local_process(self) -> bool:
        """Whether the callbacks must run in the calling process."""

    def begin_fit(
        self, n_chains: int, n_iterations: int | None, build_snapshot: SnapshotBuilder
    ) -> None: ...

    def create_callbacks(self, chain_index: int) -> list[IterationCallback]: ...

    def end_chain(self, chain_index: int, n_trees: int) -> None: ...


class EarlyStopping:
    """Tracks the number of trees with the lowest validation loss."""

    def __init__(self, n_iter_no_change: int) -> None:
        self.best_n_trees: int | None = None
        self._n_iter_no_change = n_iter_no_change
        self._best_loss = self._required_loss = math.inf
        self._last_improvement = 0
        self._first_loss = 0.0

    def record_loss(
        self, n_trees: int, loss: float, tolerance: float = _RELATIVE_TOLERANCE
    ) -> bool:
        """Record the validation ``loss`` of the chain with ``n_trees`` trees.

        Return True if the last ``n_iter_no_change`` trees did not reduce it by the tolerance.
        """
        if self.best_n_trees is None:
            self._first_loss, self.best_n_trees = abs(loss), n_trees
        if loss < self._best_loss - _ROUNDING_TOLERANCE * abs(loss):
            self._best_loss, self.best_n_trees = loss, n_trees
        if loss < self._required_loss:
            min_tolerance = _INITIAL_LOSS_TOLERANCE * self._first_loss
            self._required_loss = loss - max(tolerance * abs(loss), min_tolerance)
            self._last_improvement = n_trees
        return n_trees - self._last_improvement >= self._n_iter_no_change

    def record_scores(self, scores: Scores) -> bool:
        """Record each score in ``scores``, or else each loss, and return whether to stop."""
        should_stop = False
        for n_trees, metrics in sorted(scores.items()):
            # A score such as the AUC has no natural zero, so any gain counts as an improvement.
            if "validation_score" in metrics:
                should_stop = self.record_loss(n_trees, -metrics["validation_score"], 0.0)
            else:
                should_stop = self.record_loss(n_trees, metrics["validation_loss"])
        return should_stop
