"""A regressor's predictive distribution, assembled from its fitted parts.

The quantile at a normal score passes through these steps:

1. `conformal` adjusts the score, after ``calibrate`` and ``update_calibration`` and by subgroup.
2. `shape` adjusts it for the row's features.
3. `residuals` turns it into a residual, which is added to the prediction.
4. A normal error is added in quadrature, for rows that are unlike the held-out ones.
5. `target_map` turns that latent value into the target. So does a map of `families`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize.elementwise import find_root

from sgbt._utils.arrays import Array
from sgbt.uncertainty.distribution import (
    PredictiveDistribution,
    compute_log_probability,
    draw_scores_between,
)
from sgbt.uncertainty.residuals import ResidualModel
from sgbt.uncertainty.shape import apply_offsets
from sgbt.uncertainty.target_map import LatentMap

# Scores are searched as sinh(x) for x up to this, which reaches 1e16 residual scales in a tail.
_MAX_ARCSINH_SCORE = 20.0
_SCORE_TOLERANCE = 1e-9
# The density is the mean over this range of normal scores on each side, which smooths the tables.
_DENSITY_HALF_WIDTH = 0.15


@dataclass(frozen=True, kw_only=True, eq=False)
class LatentDistribution(PredictiveDistribution):
    """``center``, ``log_scale`` and the rows of ``shape_offsets`` have an entry for each row."""

    residual_model: ResidualModel
    target_map: LatentMap
    center: Array
    log_scale: Array
    shape_offsets: Array | None = None
    # The standard deviations of the added error below and above the median, shape (2, n_rows).
    extra_stddev: Array | None = None
    adjust_scores: Callable[[Array, Array, bool], Array] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "_shape", self.center.shape)

    __repr__ = PredictiveDistribution.__repr__

    def mean(self) -> Array:
        moments = self.target_map.get_moments()
        return super().mean() if moments is None else moments[0].copy()

    def standard_deviation(self) -> Array:
        moments = self.target_map.get_moments()
        if moments is not None and self.adjust_scores is None:
            added = 0 if self.extra_stddev is None else self.extra_stddev.mean(axis=0)
            return np.hypot(moments[1], moments[0] * added)
        # A model of format version 1 has stored its own, until it is calibrated again.
        stored = self.residual_model.predict_stored_stddev(self.log_scale)
        return super().standard_deviation() if stored is None or self.adjust_scores else stored

    def _is_continuous(self) -> bool:
        return self.target_map.is_continuous

    @cached_property
    def _locations(self) -> tuple[Array, Array]:
        return self.residual_model.locate_rows(self.center, self.log_scale), np.exp(self.log_scale)

    @cached_property
    def latent_median(self) -> Array:
        return self._compute_base(np.zeros(len(self)), np.arange(len(self)))

    def _compute_base(self, scores: Array, rows: Array) -> Array:
        if self.shape_offsets is not None:
            scores = apply_offsets(scores, rows, self.shape_offsets)
        position, scale = self._locations
        return self.residual_model.compute_quantiles(
            scores, self.center[rows], scale[rows], position[rows]
        )

    def compute_latent(self, scores: Array, rows: Array, rounds_outward: bool = False) -> Array:
        """Return the latent quantiles of ``rows`` at finite normal ``scores``."""
        if self.adjust_scores is not None:
            scores = self.adjust_scores(scores, rows, rounds_outward)
        latent = self._compute_base(scores, rows)
        if self.extra_stddev is not None:
            indices = np.flatnonzero(self.extra_stddev.any(axis=0)[rows])
            scores, rows = scores[indices], rows[indices]
            median, stddev = self.latent_median[rows], self.extra_stddev[1 * (scores > 0), rows]
            distance = np.hypot(latent[indices] - median, stddev * scores)
            latent[indices] = median + np.sign(scores) * distance
        return latent

    def _compute_quantiles(self, scores: Array, rows: Array, rounds_outward: bool = False) -> Array:
        is_finite = np.isfinite(scores)
        latent = self.compute_latent(np.where(is_finite, scores, 0), rows, rounds_outward)
        return self.target_map.map_latent(np.where(is_finite, latent, scores), rows)

    def find_latent_scores(self, latent: Array, rows: Array) -> Array:
        """Return the normal scores at which ``rows`` have the quantiles ``latent``."""
        unit = self._locations[1] * self.residual_model.typical_score

        def compute_error(x: Array, indices: Array) -> Array:
            # arcsinh makes the function nearly linear, so that interpolation converges quickly.
            quantiles, center = (
                self.compute_latent(np.sinh(x), rows[indices]),
                self.center[rows[indices]],
            )
            with np.errstate(over="ignore"):
                values = (np.stack([quantiles, latent[indices]]) - center) / unit[rows[indices]]
            return np.subtract(*np.arcsinh(values.clip(-1e300, 1e300)))

        result = find_root(
            compute_error,
            (-_MAX_ARCSINH_SCORE, _MAX_ARCSINH_SCORE),
            args=(np.arange(len(rows)),),
            tolerances={"xatol": _SCORE_TOLERANCE},
        )
        beyond = np.where(result.f_bracket[0] > 0, -np.inf, np.inf)
        return np.where(result.success, np.sinh(result.x), beyond)

    def _find_scores(self, y: Array, rows: Array, is_inclusive: bool = True) -> Array:
        return self.find_latent_scores(self.target_map.find_latent(y, rows, is_inclusive), rows)

    def _has_point_mass(self, y: Array) -> Array:
        return self.target_map.has_point_mass(y)

    def _compute_log_density(self, y: Array, rows: Array) -> Array:
        upper = self._find_scores(y, rows)
        scores = np.where(np.isfinite(upper), upper, 0)
        low, high = (
            self.compute_latent(scores + side * _DENSITY_HALF_WIDTH, rows) for side in (-1, 1)
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            slope = (high - low).clip(np.finfo(float).tiny) / (2 * _DENSITY_HALF_WIDTH)
            result = np.log(self.target_map.compute_inverse_slope(y, rows)) - np.log(slope)
            result -= (upper**2 + np.log(2 * np.pi)) / 2
            indices = np.flatnonzero(self._has_point_mass(y))
            lower, upper = self._find_scores(y[indices], rows[indices], False), upper[indices]
            result[indices] = compute_log_probability(lower, upper)
        return result

    def find_score_range(self, y: Array) -> Array:
        """Return the ends (2, n_rows) of the normal scores for each row's target, or its bounds."""
        latent, limit = self.target_map.find_latent_range(y), np.sinh(_MAX_ARCSINH_SCORE)
        scores = self._broadcast(self.find_latent_scores, latent[1])[None].repeat(2, axis=0)
        rows = np.flatnonzero(latent[0] < latent[1])
        scores[0, rows] = self.find_latent_scores(latent[0, rows], rows)
        return scores.clip(-limit, limit)

    def draw_target_scores(self, y: Array, rng: np.random.Generator) -> Array:
        """Return the normal score of each row's target, drawn within a point mass or its bounds.

        The scores are standard normal if the distributions are right.
        """
        lower, upper = self.find_score_range(y)
        return draw_scores_between(lower, upper, rng.random(len(y)))
