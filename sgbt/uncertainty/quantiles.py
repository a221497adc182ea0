"""Conformal quantiles of held-out scores."""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from sgbt._utils.arrays import Array

# Bounds the size of a table in the model file.
_MAX_POINTS = 400
# Absorbs the rounding error in a level computed as k / (n + 1).
LEVEL_TOLERANCE = 1e-12
# Keeps rounding error in 1 / tail_probability from raising its ceiling by one.
_ROW_COUNT_TOLERANCE = 1e-9
# Below this expected number of independent samples in a tail, its quantile is unreliable.
_MIN_TAIL_SAMPLES = 0.5
# A smoothed table has a point at this distance in normal scores, which is 8% at the median.
_SMOOTH_SCORE_STEP = 0.2


def interpolate_with_unit_slope(x: Array, knots: Array, values: Array) -> Array:
    """Interpolate linearly between ``knots``, and continue with the slope 1 beyond them."""
    return np.interp(x, knots, values) + (x - x.clip(knots[0], knots[-1]))


class NotCalibratedError(ValueError):
    """The model has too few held-out rows for the requested level or method."""


@dataclass(frozen=True, slots=True)
class QuantileTable:
    """``values[i]`` is the quantile at ``levels[i]``. Levels outside the table are undefined."""

    levels: Array
    values: Array
    effective_sample_size: float  # The equivalent number of independent, unweighted scores.

    @classmethod
    def from_scores(
        cls, scores: Array, weight: Array, n_groups: int | None = None
    ) -> QuantileTable:
        """Build a table from ``scores`` and their ``weight``, both of shape (n_rows,).

        The k-th of n scores has the level k / (n + 1), as in conformal prediction. If the rows form
        ``n_groups`` groups of dependent rows, the effective sample size is at most ``n_groups``.
        """
        order = np.argsort(scores)
        n_rows, weight = len(scores), weight[order]
        cdf_midpoints = (weight.cumsum() - weight / 2) / weight.sum()
        effective_size = min(float(weight.sum() ** 2 / (weight**2).sum()), n_groups or n_rows)
        levels = (cdf_midpoints * effective_size + 0.5) / (effective_size + 1)
        levels[[0, -1]] = min(levels[0], 1 / (n_rows + 1)), max(levels[-1], n_rows / (n_rows + 1))
        # Points are densest in the tails, where quantiles change fastest.
        grid_indices = (1 - np.cos(np.linspace(0, np.pi, _MAX_POINTS))) / 2 * (n_rows - 1)
        indices = (
            np.arange(n_rows)
            if n_rows <= _MAX_POINTS
            else np.unique(grid_indices.round().astype(int))
        )
        return cls(levels[indices], scores[order][indices], effective_size)

    def contains_levels(self, levels: Array) -> Array:
        return (levels >= self.levels[0] - LEVEL_TOLERANCE) & (
            levels <= self.levels[-1] + LEVEL_TOLERANCE
        )

    def check_levels(self, levels: Array) -> None:
        """Raise if ``levels`` are outside the table, and warn if too few samples support them."""
        tail_probability = float(np.minimum(levels, 1 - levels).min())
        if not self.contains_levels(levels).all():
            min_rows = np.ceil(1 / tail_probability - 1 - _ROW_COUNT_TOLERANCE)
            raise NotCalibratedError(
                f"A tail probability of {tail_probability:.3g} requires at least {min_rows:.0f} "
                f"held-out rows, and this model was calibrated on {1 / self.levels[0] - 1:.0f}. "
                "Use a less extreme level, fit on more rows, or call calibrate(X, y) with new rows."
            )
        if tail_probability * (self.effective_sample_size + 1) < _MIN_TAIL_SAMPLES:
            warnings.warn(
                "The held-out rows, given any groups and sample_weight, have an effective "
                f"sample size of {self.effective_sample_size:.0f}. The quantile for a tail "
                f"probability of {tail_probability:.3g} may be underestimated.",
                stacklevel=4,
            )

    def interpolate_values(self, levels: Array) -> Array:
        return np.interp(levels, self.levels, self.values)

    def round_levels_down(self, levels: Array) -> Array:
        """Return the largest level of the table up to each of ``levels``, or 0 if there is none."""
        return np.append(0, self.levels)[self.levels.searchsorted(levels + LEVEL_TOLERANCE)]

    def round_levels_outward(self, levels: Array) -> Array:
        """Round ``levels`` away from 1/2 to those of the table, or to 0 or 1 beyond it."""
        upper = np.append(self.levels, 1)[self.levels.searchsorted(levels - LEVEL_TOLERANCE)]
        return np.where(levels <= 0.5, self.round_levels_down(levels), upper)

    def smooth_values(self, min_slope: float) -> QuantileTable:
        """Return a coarser table, whose values rise by ``min_slope`` or more per normal score."""
        first, last = ndtri(self.levels[[0, -1]])
        scores = np.linspace(first, last, 2 + int((last - first) / _SMOOTH_SCORE_STEP))
        levels = np.unique([self.levels[0], *ndtr(scores[1:-1]), self.levels[-1]])
        values = self.interpolate_values(levels) + min_slope * ndtri(levels)
        return QuantileTable(levels, values, self.effective_sample_size)
