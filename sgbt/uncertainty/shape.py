"""Learn how the shape of the predictive distribution varies with the features.

If the residual model were right for every row, the probability integral transform u of the target
would be uniform given the features. Its conditional density is estimated as a cosine series,
1 + sum_k c_k(x) sqrt(2) cos(k pi u), whose coefficients are the conditional means of the cosines
(Izbicki and Lee, 2017). One boosted model predicts them all, and stops early without signal.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from sgbt._utils.arrays import Array
from sgbt.losses import Loss

# Enough terms for location, scale, skew and a second mode. Each further one adds variance.
N_COSINES = 6
# A row's correction is tabulated at these normal scores, and is constant beyond them.
_SCORE_STEP, _MAX_SCORE = 0.25, 3.0
SHAPE_SCORES = np.arange(-_MAX_SCORE, _MAX_SCORE + _SCORE_STEP, _SCORE_STEP)
# A truncated series can be negative, and no range of the target may become impossible.
_MIN_DENSITY = 0.05


def _compute_cosines(levels: Array) -> Array:
    return np.sqrt(2) * np.cos(np.pi * np.arange(1, N_COSINES + 1)[:, None] * levels)


@dataclass(frozen=True)
class CosineLoss(Loss):
    """The squared error of each cosine of a target in [0, 1]."""

    @property
    def n_outputs(self) -> int:
        return N_COSINES

    def value(self, y: Array, margin: Array) -> Array:
        return (self.derivatives(y, margin)[0] ** 2).sum(axis=0) / 2

    def derivatives(self, y: Array, margin: Array) -> tuple[Array, Array]:
        # float32's cosine is vectorised.
        angles = np.arange(1, N_COSINES + 1, dtype=np.float32)[:, None] * (np.pi * y).astype("f4")
        return margin - np.sqrt(2) * np.cos(angles), np.ones(margin.shape)


def tabulate_offsets(coefficients: Array, calibrated_scores: Array = SHAPE_SCORES) -> Array:
    """Return what to add to each normal score in a table, shape (n_rows, n_scores).

    ``coefficients`` has the shape (N_COSINES, n_rows). The series' quantiles at
    ``calibrated_scores`` become those at `SHAPE_SCORES`.
    """
    edges = np.concatenate([[0], ndtr(SHAPE_SCORES), [1]])
    cosines = _compute_cosines((edges[1:] + edges[:-1]) / 2)
    mass = (1 + np.einsum("kn,kb->nb", coefficients, cosines)).clip(_MIN_DENSITY) * np.diff(edges)
    cumulative = mass.cumsum(axis=1)
    scores = ndtri(cumulative[:, :-1] / cumulative[:, -1:])
    # Each row's piecewise linear map from `SHAPE_SCORES` to ``scores`` is inverted.
    offsets = np.empty_like(scores)
    for index, score in enumerate(calibrated_scores):
        upper = (scores < score).sum(axis=1, keepdims=True).clip(1, len(SHAPE_SCORES) - 1)
        low, high = (np.take_along_axis(scores, upper - step, axis=1)[:, 0] for step in (1, 0))
        inside = np.clip(score, low, high)
        position = upper[:, 0] - 1 + (inside - low) / (high - low)
        offsets[:, index] = _SCORE_STEP * position - _MAX_SCORE + score - inside
    return offsets - SHAPE_SCORES


def apply_offsets(scores: Array, rows: Array, offsets: Array) -> Array:
    """Return the normal scores at which the residual model has the corrected quantiles."""
    position = (scores.clip(-_MAX_SCORE, _MAX_SCORE) + _MAX_SCORE) / _SCORE_STEP
    lower = np.minimum(position.astype(np.intp), len(SHAPE_SCORES) - 2)
    flat = rows * len(SHAPE_SCORES) + lower
    low, high = offsets.take(flat), offsets.take(flat + 1)
    return scores + low + (position - lower) * (high - low)
