"""Parametric families, for distributions that must extrapolate or that are calibrated from sums.

A family gives each row a latent ``center`` and ``scale``, and a map from the latent value to the
target. If the family is right, the latent value is normal. Calibration corrects it where it is not.

Under a log link, a row with the mean m and the exposure e has the variance

    a * e * loss.variance(m / e) + b * m**2.

The first term is that of a sum of independent events, and the second that of an uncertain rate.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import (
    betainc,
    betaln,
    gammainc,
    gammaincc,
    gammainccinv,
    gammaln,
    ndtr,
    ndtri,
    xlogy,
)

from sgbt._utils.arrays import Array
from sgbt.losses import Loss
from sgbt.losses.link import MAX_LOG_PREDICTION
from sgbt.uncertainty.distribution import compute_log_probability
from sgbt.uncertainty.target_map import LatentMap, TargetMap

type FamilyName = Literal["normal", "durations", "counts", "amounts"]

N_PARAMETERS: dict[FamilyName, int] = {"normal": 1, "durations": 1, "counts": 2, "amounts": 3}
# A negative binomial needs more variance than its mean, and a gamma a positive variance.
_MIN_EXCESS_VARIANCE, _MIN_GAMMA_VARIANCE = 1e-3, 1e-8
# Keeps the squares of means, and their ratios, finite and positive.
_MAX_LOG_VALUE = 150.0
# The normal score of the smallest probability that float64 can divide safely.
_MAX_SCORE = 36.0


class BoundFamily(NamedTuple):
    center: Array
    log_scale: Array
    target_map: LatentMap

    def compute_scores(self, y: Array) -> Array:
        """Return the lowest and the highest normal score of each target, shape (2, n_rows)."""
        latent = self.target_map.find_latent_range(y)
        return (latent - self.center) * np.exp(-self.log_scale)

    def compute_log_likelihoods(self, y: Array) -> Array:
        """Return each row's log likelihood, up to a term that depends only on ``y``."""
        if isinstance(self.target_map, _ExposureMap):
            return self.target_map.compute_log_density(y, slice(None))
        lower, upper = self.compute_scores(y)
        return np.where(
            lower == upper, -(upper**2) / 2 - self.log_scale, compute_log_probability(lower, upper)
        )


@dataclass(frozen=True, slots=True)
class Family:
    """``parameters`` are a factor on the scale or, under a log link, a, b and a rate of events.

    ``unit`` converts the root of the loss's variance to the target's typical magnitude.
    """

    name: FamilyName
    parameters: tuple[float, ...]
    unit: float
    is_non_negative: bool = False
    resolution: float = 0.0  # As in `Scaling`.

    def admit_targets(self, y: Array) -> Family:
        """Return the family without any restriction that the observed ``y`` contradicts."""
        if self.name == "counts" and (y != np.floor(y)).any():
            # This has the variance and the probability of zero of a Poisson count.
            a, b, mean = *self.parameters, self.unit**2
            return Family("amounts", (a + 1 / mean, b, mean), self.unit)
        return replace(self, is_non_negative=self.is_non_negative and bool(y.min() >= 0))

    def compute_base_stddev(self, loss: Loss, raw: Array, offset: Array | None) -> Array:
        """Return each row's standard deviation up to a common factor, in the target's units."""
        if offset is None or loss.get_link().name != "log":
            return self.unit * np.sqrt(loss.variance(raw))
        offset = offset.clip(-_MAX_LOG_VALUE, _MAX_LOG_VALUE)
        return self.unit * np.sqrt(loss.variance(raw - offset)) * np.exp(offset / 2)

    def bind_rows(self, loss: Loss, raw: Array, offset: Array | None) -> BoundFamily:
        """Return the distributions of rows with the raw predictions ``raw``."""
        if self.name == "durations":
            return BoundFamily(
                raw[0], raw[1] + np.log(self.parameters[0]), DurationMap(self.resolution)
            )
        stddev = self.compute_base_stddev(loss, raw, offset).clip(np.finfo(float).tiny)
        if self.name == "normal":
            target_map = TargetMap(is_non_negative=self.is_non_negative, support=loss.support)
            return BoundFamily(loss.predict(raw), np.log(stddev * self.parameters[0]), target_map)
        center = raw[0].clip(-_MAX_LOG_VALUE, _MAX_LOG_VALUE)
        # The reciprocal of this is proportional to the expected number of events.
        relative_variance = np.exp(2 * (np.log(stddev) - center).clip(-75, 75))
        a, b, *rate = self.parameters
        variance = a * relative_variance + b
        exposure_map: _ExposureMap
        if rate:
            exposure_map = AmountMap(center, variance, rate[0] / relative_variance)
        else:
            exposure_map = CountMap(center, variance + (1 + _MIN_EXCESS_VARIANCE) * np.exp(-center))
        return BoundFamily(center, np.log(exposure_map.scale), exposure_map)


class DurationMap(LatentMap):
    """The latent value is the log of the duration, which is recorded as 0 below ``resolution``."""

    def __init__(self, resolution: float) -> None:
        self._resolution, self.is_continuous = resolution, not resolution

    def has_point_mass(self, y: Array) -> Array:
        return (y == 0) & (self._resolution > 0)

    def map_latent(self, latent: Array, rows: Array) -> Array:
        y = np.where(latent == np.inf, np.inf, np.exp(latent.clip(max=MAX_LOG_PREDICTION)))
        return np.where(y < self._resolution, 0, y)

    def find_latent(self, y: Array, rows: Array, is_inclusive: bool = True) -> Array:
        is_below = y < 0 if is_inclusive else y <= 0
        with np.errstate(divide="ignore"):
            return np.where(is_below, -np.inf, np.log(y.clip(self._resolution)))

    def compute_inverse_slope(self, y: Array, rows: Array) -> Array:
        return np.divide(1, y, out=np.zeros(len(y)), where=y > 0)


class _ExposureMap(LatentMap, ABC):
    """The latent value is the log of the mean, plus a normal score times the relative error."""

    is_continuous = False

    def __init__(self, center: Array, relative_variance: Array) -> None:
        self._center, self._mean, self.scale = center, np.exp(center), np.sqrt(relative_variance)

    @abstractmethod
    def _compute_tail(self, y: Array, rows: Array, is_upper: bool) -> Array:
        """Return P(Y > y) or P(Y <= y), for finite ``y`` that are not negative."""

    @abstractmethod
    def _compute_quantiles(self, scores: Array, rows: Array) -> Array: ...

    @abstractmethod
    def compute_log_density(self, y: Array, rows: Array | slice) -> Array: ...

    def _compute_scores(self, y: Array, rows: Array) -> Array:
        scores = np.where(y < 0, -np.inf, np.inf)
        inside = np.flatnonzero((y >= 0) & (y < np.inf))
        scores[inside] = -ndtri(self._compute_tail(y[inside], rows[inside], True))
        # The complement of a probability near 1 has lost its precision.
        low = inside[scores[inside] < -3]
        scores[low] = ndtri(self._compute_tail(y[low], rows[low], False))
        return scores

    def get_moments(self) -> tuple[Array, Array]:
        return self._mean, self._mean * self.scale

    def standardize_latent(self, latent: Array, rows: Array | slice) -> Array:
        """Return the normal scores of the ``latent`` values of ``rows``."""
        return ((latent - self._center[rows]) / self.scale[rows]).clip(-_MAX_SCORE, _MAX_SCORE)

    def map_latent(self, latent: Array, rows: Array) -> Array:
        scores = self.standardize_latent(latent, rows)
        return np.where(latent == np.inf, np.inf, self._compute_quantiles(scores, rows))

    def find_latent(self, y: Array, rows: Array, is_inclusive: bool = True) -> Array:
        if not is_inclusive:
            y = np.where(self.has_point_mass(y), y - 1, y)
        return self._center[rows] + self.scale[rows] * self._compute_scores(y, rows)

    def compute_inverse_slope(self, y: Array, rows: Array) -> Array:
        scores = self._compute_scores(y, rows).clip(-_MAX_SCORE, _MAX_SCORE)
        log_density = np.where(y >= 0, self.compute_log_density(y.clip(0), rows), -np.inf)
        return self.scale[rows] * np.exp(log_density + (scores**2 + np.log(2 * np.pi)) / 2)


class CountMap(_ExposureMap):
    """The negative binomial distribution."""

    def __init__(self, center: Array, relative_variance: Array) -> None:
        super().__init__(center, relative_variance)
        self._probability = 1 / (self._mean * relative_variance)
        self._size = self._mean * self._probability / (1 - self._probability)

    def get_parameters(self) -> tuple[Array, Array]:
        """Return each row's size and success probability."""
        return self._size, self._probability

    def has_point_mass(self, y: Array) -> Array:
        return (y >= 0) & (y == np.floor(y)) & (y < np.inf)

    def _compute_tail(self, y: Array, rows: Array, is_upper: bool) -> Array:
        if is_upper:
            return betainc(np.floor(y) + 1, self._size[rows], 1 - self._probability[rows])
        return betainc(self._size[rows], np.floor(y) + 1, self._probability[rows])

    def _compute_quantiles(self, scores: Array, rows: Array) -> Array:
        # The quantile is in (low, high]. The upper end doubles until that holds, and is bisected.
        low, high = np.full(len(rows), -1.0), np.floor(self._mean[rows])
        active = np.arange(len(rows))
        while len(
            active := active[self._compute_scores(high[active], rows[active]) < scores[active]]
        ):
            low[active], high[active] = high[active], 2 * high[active] + 1
        active = np.arange(len(rows))
        while len(active := active[low[active] + 1 + 2 * np.spacing(high[active]) < high[active]]):
            middle = np.floor(low[active] / 2 + high[active] / 2)
            is_below = self._compute_scores(middle, rows[active]) < scores[active]
            low[active[is_below]], high[active[~is_below]] = middle[is_below], middle[~is_below]
        return high

    def compute_log_density(self, y: Array, rows: Array | slice) -> Array:
        size, probability = self._size[rows], self._probability[rows]
        with np.errstate(invalid="ignore"):
            log_mass = size * np.log(probability) + y * np.log1p(-probability)
            log_mass -= np.log(y + size) + betaln(size, y + 1)
        return np.where(self.has_point_mass(y), log_mass, -np.inf)


class AmountMap(_ExposureMap):
    """Zero if none of a Poisson number of events occurs, and otherwise a gamma distribution."""

    def __init__(self, center: Array, relative_variance: Array, n_events: Array) -> None:
        self._n_events, self._nonzero = n_events, -np.expm1(-n_events)
        gamma_variance = ((1 + relative_variance) * self._nonzero - 1).clip(_MIN_GAMMA_VARIANCE)
        super().__init__(center, (gamma_variance + np.exp(-n_events)) / self._nonzero)
        self._shape, self._unit = 1 / gamma_variance, self._mean / self._nonzero * gamma_variance

    def has_point_mass(self, y: Array) -> Array:
        return y == 0

    def _compute_tail(self, y: Array, rows: Array, is_upper: bool) -> Array:
        arguments = self._shape[rows], y / self._unit[rows]
        if is_upper:
            return self._nonzero[rows] * gammaincc(*arguments)
        return np.exp(-self._n_events[rows]) + self._nonzero[rows] * gammainc(*arguments)

    def _compute_quantiles(self, scores: Array, rows: Array) -> Array:
        tail = (ndtr(-scores) / self._nonzero[rows]).clip(max=1)
        return self._unit[rows] * gammainccinv(self._shape[rows], tail)

    def compute_log_density(self, y: Array, rows: Array | slice) -> Array:
        shape, unit = self._shape[rows], self._unit[rows]
        with np.errstate(invalid="ignore"):
            log_density = xlogy(shape - 1, y / unit) - y / unit - gammaln(shape) - np.log(unit)
        return np.where(y > 0, log_density + np.log(self._nonzero[rows]), -self._n_events[rows])
