"""Compare chains by their loss on held-out rows."""

from collections.abc import Sequence

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.boosting.jobs import ChainJob, FittedChain

# Neither style is dropped, because the differences between chains show knowledge uncertainty.
_WEIGHTS = (0.5, 0.35, 0.65, 0.2, 0.8, 0.05, 0.95)
# The standard errors by which a choice must beat the default.
_MIN_SIGNIFICANCE = 0.5


class HeldOutComparison:
    """The held-out rows of ``jobs``, in the units of their ``fitted`` chains."""

    def __init__(self, jobs: Sequence[ChainJob], fitted: Sequence[FittedChain]) -> None:
        self._loss, self._scaling = jobs[0].loss, fitted[0].chain.scaling
        parts = [job.held_out for job in jobs if job.held_out is not None]
        y = np.concatenate([part.y for part in parts])
        self._y = self._loss.standardize_target(y, self._scaling)
        self._weight = np.concatenate([part.get_weights() for part in parts])

    def _compute_losses(self, raw: Array) -> Array:
        offset, factor = np.array([self._scaling.offset, self._scaling.factor])[..., None]
        margin = (raw - offset) / factor
        return self._loss.compute_validation_losses(self._y, margin, np.zeros(margin.shape))

    def select_prediction(self, raws: Sequence[Array]) -> int:
        """Return the index of the best raw predictions. The first is the default."""
        default, *others = map(self._compute_losses, raws)
        changes = [self._weight * (losses - default) for losses in others]
        bounds = [
            item.sum() + _MIN_SIGNIFICANCE * item.std() * len(item) ** 0.5 for item in changes
        ]
        return int(np.argmin(np.nan_to_num([0.0, *bounds], nan=np.inf)))


def stack_raws(fitted: Sequence[FittedChain]) -> Array:
    return np.hstack([result.held_out_raw for result in fitted])


def choose_style_weight(jobs: Sequence[ChainJob], fitted: Sequence[FittedChain]) -> float:
    """Return the weight of the first half of the chains, which hold out what the second does."""
    half = len(jobs) // 2
    first, second = stack_raws(fitted[:half]), stack_raws(fitted[half:])
    raws = [second + weight * (first - second) for weight in _WEIGHTS]
    return _WEIGHTS[HeldOutComparison(jobs[:half], fitted).select_prediction(raws)]
