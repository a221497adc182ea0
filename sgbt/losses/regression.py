"""Regression losses. Each standardises its target, so no parameter depends on the target's units.

Where the true second derivative is zero or gives unbounded steps, the Hessian is a surrogate
that leaves the minimiser unchanged.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, xlogy

from sgbt._utils.arrays import Array, weighted_quantile
from sgbt._utils.imports import export_from
from sgbt.losses.base import Loss, Scaling
from sgbt.losses.link import MAX_LOG_PREDICTION, Link, LogLink

# Margins under a log link are clipped here, which keeps sums of squared gradients within float32.
_MAX_LOG_MARGIN = 20.0
# Keeps a few exactly fitted rows from dominating the precision-weighted sums of `Gaussian`.
_MIN_LOG_SCALE = -6.0
# Bounds the Hessian of an exactly fitted row, which would otherwise force its leaf value to 0.
_QUANTILE_HESSIAN_OFFSET = 0.1
# The relative spread of a constant target, so small that noise cannot change its prediction.
_CONSTANT_TARGET_SPREAD = 1e-15
# Keeps the logarithm of an all-zero target's mean finite.
_MIN_MEAN = 1e-150


def ensure_positive_spread(center: float, spread: float) -> float:
    return float(spread) or _CONSTANT_TARGET_SPREAD * (abs(float(center)) or 1.0)


class _LocationLoss(Loss):
    """A loss of the residual: the target is centred and scaled."""

    def scaling(self, center: float, spread: float) -> Scaling:
        spread = ensure_positive_spread(center, spread)
        return Scaling(float(center), spread, (float(center),), (spread,))

    def summarize_target(self, y: Array, offset: Array | None) -> Array:
        return (y if offset is None else y - offset)[None]


def _compute_robust_location(y: Array, weight: Array, level: float) -> tuple[float, float]:
    """Return the quantile at ``level``, and the median of the nonzero absolute deviations."""
    center, median = weighted_quantile(y, weight, [level, 0.5])
    distance = np.abs(y - median)
    return center, float(weighted_quantile(distance, weight * (distance > 0), 0.5))


@export_from("sgbt.losses")
@dataclass(frozen=True)
class SquaredError(_LocationLoss):
    """Half the squared residual. Predicts the mean."""

    def value(self, y: Array, margin: Array) -> Array:
        return 0.5 * (margin[0] - y) ** 2

    def derivatives(self, y: Array, margin: Array) -> tuple[Array, Array]:
        return margin - y, np.ones(margin.shape, dtype=np.float32)


@export_from("sgbt.losses")
@dataclass(frozen=True)
class Quantile(_LocationLoss):
    """The pinball loss. Predicts the quantile at ``level``; 0.5 is half the absolute error."""

    is_robust = True

    level: float = 0.5

    def __post_init__(self) -> None:
        if not 0 < self.level < 1:
            raise ValueError(f"level must lie strictly between 0 and 1, got {self.level!r}.")

    @property
    def leaf_quantile(self) -> float:
        return self.level

    def locate(self, y: Array, weight: Array) -> tuple[float, float]:
        return _compute_robust_location(y, weight, self.level)

    def value(self, y: Array, margin: Array) -> Array:
        residual = margin[0] - y
        return residual * ((residual > 0) - self.level)

    def derivatives(self, y: Array, margin: Array) -> tuple[Array, Array]:
        residual = margin - y
        slope = (residual > 0) - self.level
        # Half the Hessian of iteratively reweighted least squares is closer to the true one, and is
        # the minimum that cannot diverge.
        hessian = np.abs(slope) / (2 * np.abs(residual) + _QUANTILE_HESSIAN_OFFSET)
        return slope * (residual != 0), hessian


@export_from("sgbt.losses")
@dataclass(frozen=True)
class Huber(_LocationLoss):
    """Squared up to ``delta`` median absolute deviations of the target, and absolute beyond."""

    is_robust = True

    delta: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.delta < math.inf:
            raise ValueError(f"delta must be positive and finite, got {self.delta!r}.")

    def locate(self, y: Array, weight: Array) -> tuple[float, float]:
        return _compute_robust_location(y, weight, 0.5)

    def value(self, y: Array, margin: Array) -> Array:
        distance = np.abs(margin[0] - y)
        clipped_distance = np.minimum(distance, self.delta)
        return clipped_distance * (distance - 0.5 * clipped_distance)

    def derivatives(self, y: Array, margin: Array) -> tuple[Array, Array]:
        residual = margin - y
        weight = self.delta / np.maximum(np.abs(residual), self.delta)
        # Beyond delta, half the Hessian of reweighted least squares, as for `Quantile`.
        return residual * weight, weight * (1 - 0.5 * (weight < 1))


@export_from("sgbt.losses")
@dataclass(frozen=True)
class Tweedie(Loss):
    """Half the Tweedie deviance with a log link. ``power`` 1 is Poisson and 2 is gamma."""

    power: float = 1.5

    def __post_init__(self) -> None:
        if not 1 <= self.power <= 2:
            raise ValueError(f"power must lie between 1 and 2, got {self.power!r}.")

    @property
    def support(self) -> tuple[float, float]:
        return 0.0, np.inf

    def admits(self, y: Array) -> Array:
        return y > 0 if self.power == 2 else y >= 0

    def scaling(self, center: float, spread: float) -> Scaling:
        mean = max(_MIN_MEAN, float(center))
        return Scaling(0.0, mean, (math.log(mean),), (1.0,))

    def locate_offset(self, values: Array, weights: Array) -> float:
        return float(logsumexp(values, b=weights / weights.sum()))

    def remove_calibration(self, scaling: Scaling) -> Scaling:
        return self.scaling(scaling.spread, 1.0)

    def get_link(self) -> Link:
        return LogLink()

    def variance(self, raw: Array) -> Array:
        return np.exp(self.power * raw[0].clip(-MAX_LOG_PREDICTION, MAX_LOG_PREDICTION))

    def value(self, y: Array, margin: Array) -> Array:
        mean = np.exp(margin[0].clip(-_MAX_LOG_MARGIN, _MAX_LOG_MARGIN))
        if self.power == 1:
            return xlogy(y, y / mean) - y + mean
        if self.power == 2:
            return np.log(mean / y) + y / mean - 1
        p1, p2 = 1 - self.power, 2 - self.power
        return y**p2 / (p1 * p2) - y * mean**p1 / p1 + mean**p2 / p2

    def derivatives(self, y: Array, margin: Array) -> tuple[Array, Array]:
        margin = margin.clip(-_MAX_LOG_MARGIN, _MAX_LOG_MARGIN)
        mean = np.exp(margin)
        precision = 1.0 if self.power == 1 else np.exp((1 - self.power) * margin)
        # The Hessian at the midpoint of mean and target bounds every Newton step by 2.
        return precision * (mean - y), precision * 0.5 * (mean + y)


@export_from("sgbt.losses")
@dataclass(frozen=True)
class Gaussian(_LocationLoss):
    """The normal negative log-likelihood. Its outputs are the mean and the log of the scale."""

    is_log_likelihood = True

    @property
    def n_outputs(self) -> int:
        return 2

    def scaling(self, center: float, spread: float) -> Scaling:
        spread = ensure_positive_spread(center, spread)
        return Scaling(float(center), spread, (float(center), math.log(spread)), (spread, 1.0))

    def variance(self, raw: Array) -> Array:
        return np.exp(2 * raw[1].clip(max=MAX_LOG_PREDICTION))

    def value(self, y: Array, margin: Array) -> Array:
        log_scale = margin[1].clip(_MIN_LOG_SCALE, _MAX_LOG_MARGIN)
        return log_scale + 0.5 * (margin[0] - y) ** 2 * np.exp(-2 * log_scale)

    def derivatives(self, y: Array, margin: Array) -> tuple[Array, Array]:
        log_scale = margin[1].clip(_MIN_LOG_SCALE, _MAX_LOG_MARGIN)
        residual = margin[0] - y
        precision = np.exp(-2 * log_scale)
        squared_score = residual**2 * precision
        scale_gradient = 1 - squared_score
        scale_gradient[(margin[1] < log_scale) & (scale_gradient > 0)] = 0
        gradient = np.stack([residual * precision, scale_gradient])
        return gradient, np.stack([precision, 1 + np.maximum(squared_score, 1)])
