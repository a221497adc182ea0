"""The predictive distribution of each row's target.

Internally a probability p is a *normal score* ndtri(p), which keeps its precision in both tails. A
subclass gives the quantile at a normal score, its inverse, and the density.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_ndtr, ndtr, ndtri, ndtri_exp, softmax

from sgbt._utils import constraints
from sgbt._utils.arrays import Array, split_into_chunks

# Moments are sums over normal scores up to this. The omitted tails have a probability of 6e-5.
_MAX_QUADRATURE_SCORE = 4.0
# A quantile function with steps needs more of them than a smooth one.
_N_SMOOTH_SCORES, _N_STEP_SCORES = 21, 81
# The temporary arrays of this many values fit in the cache.
_VALUES_PER_CHUNK = 2**15

CONFIDENCE_LEVEL = constraints.make_interval("(0, 1)")


class PredictiveDistribution(ABC):
    """One probability distribution for each row, with the methods of SciPy's distributions.

    An argument broadcasts against the shape (n_samples,). So a scalar applies to every row, a
    vector gives each row its own value, and an array of shape (k, 1) gives a result of shape
    (k, n_samples). With several targets, the shape is (n_samples, n_targets) throughout.

    A distribution can have point masses, for example at zero or at whole numbers.
    """

    def __init__(self, *shape: int) -> None:
        self._shape = shape

    def __len__(self) -> int:
        return self._shape[0]

    def __repr__(self) -> str:
        targets = "".join(f" and {count} targets" for count in self._shape[1:])
        return f"<PredictiveDistribution of {len(self)} rows{targets}>"

    def split_targets(self) -> list[PredictiveDistribution]:
        """Return a list with the distributions of each target."""
        return [self]

    @abstractmethod
    def _compute_quantiles(self, scores: Array, rows: Array, rounds_outward: bool = False) -> Array:
        """Return quantiles at normal ``scores``. Outward rounding gives the conformal guarantee."""

    @abstractmethod
    def _find_scores(self, y: Array, rows: Array, is_inclusive: bool = True) -> Array:
        """Return the normal scores of P(Y <= y), or of P(Y < y)."""

    @abstractmethod
    def _compute_log_density(self, y: Array, rows: Array) -> Array: ...

    @abstractmethod
    def _has_point_mass(self, y: Array) -> Array: ...

    def _is_continuous(self) -> bool:
        return False

    def _broadcast(self, function: Callable[..., Array], values: ArrayLike, *flags: bool) -> Array:
        """Return ``function(values, rows)`` in the broadcast shape, with NaN for NaN."""
        values = np.asarray(values, dtype=float)
        rows = np.arange(np.prod(self._shape)).reshape(self._shape)
        try:
            values, rows = np.broadcast_arrays(values, rows)
        except ValueError:
            raise ValueError(
                f"An argument of shape {values.shape} does not broadcast against {len(self)} rows "
                f"of shape {self._shape}. To evaluate k values for every row, give it the shape "
                f"(k{', 1' * rows.ndim})."
            ) from None
        result = np.empty(values.size)
        for chunk in split_into_chunks(values.size, _VALUES_PER_CHUNK):
            is_nan = np.isnan(part := values.flat[chunk])
            computed = function(np.where(is_nan, 0, part), rows.flat[chunk], *flags)
            result[chunk] = np.where(is_nan, np.nan, computed)
        return result.reshape(values.shape)

    @cached_property
    def _moments(self) -> Array:
        n_scores = _N_SMOOTH_SCORES if self._is_continuous() else _N_STEP_SCORES
        nodes = np.linspace(-_MAX_QUADRATURE_SCORE, _MAX_QUADRATURE_SCORE, n_scores)
        moments, weights = np.empty((2, len(self))), softmax(-(nodes**2) / 2)
        for chunk in split_into_chunks(len(self), _VALUES_PER_CHUNK // n_scores):
            rows = np.arange(chunk.start, chunk.stop)
            scores = np.tile(nodes, len(rows))
            values = self._compute_quantiles(scores, rows.repeat(n_scores)).reshape(-1, n_scores)
            # Centring on the median keeps a constant exact, and scaling keeps the squares finite.
            median = values[:, n_scores // 2].copy()
            values -= median[:, None]
            unit = np.maximum(values[:, -1] - values[:, 0], np.finfo(float).tiny)
            values /= unit[:, None]
            mean = (values * weights).sum(axis=1)
            variance = ((values - mean[:, None]) ** 2 * weights).sum(axis=1)
            moments[:, chunk] = median + unit * mean, unit * np.sqrt(variance)
        return moments

    def mean(self) -> Array:
        """Return the means, shape (n_samples,). They can differ slightly from ``predict``."""
        return self._moments[0].copy()

    def standard_deviation(self) -> Array:
        """Return the standard deviations, shape (n_samples,)."""
        return self._moments[1].copy()

    def median(self) -> Array:
        """Return the medians, shape (n_samples,)."""
        return self.icdf(0.5)

    def cdf(self, x: ArrayLike) -> Array:
        """Return the probability that the target is at most ``x``."""
        return ndtr(self._broadcast(self._find_scores, x))

    def ccdf(self, x: ArrayLike) -> Array:
        """Return the probability that the target exceeds ``x``."""
        return ndtr(-self._broadcast(self._find_scores, x))

    def icdf(self, p: ArrayLike) -> Array:
        """Return the quantile at the probability ``p``, which is between 0 and 1."""
        p = np.asarray(p, dtype=float)
        if not (is_valid := (p >= 0) & (p <= 1)).all():
            raise ValueError(f"p must be a probability between 0 and 1, got {p[~is_valid][0]}.")
        return self._broadcast(self._compute_quantiles, ndtri(p), True)

    def logpdf(self, x: ArrayLike) -> Array:
        """Return the log density at ``x`` or, where ``x`` has a point mass, its log probability."""
        return self._broadcast(self._compute_log_density, x)

    def interval(self, confidence_level: ArrayLike = 0.9) -> Array:
        """Return intervals with equal tails, shape (n_samples, 2), or (..., n_samples, 2)."""
        level = np.asarray(confidence_level)
        for value in np.unique(level).tolist():
            CONFIDENCE_LEVEL.check_value("confidence_level", value)
        return np.stack([self.icdf((1 - level) / 2), self.icdf((1 + level) / 2)], axis=-1)

    def sample(self, shape: int | tuple[int, ...] = (), *, rng: Any = None) -> Array:
        """Draw independent targets, shape (\\*shape, n_samples). ``rng`` is a seed or generator."""
        size = (*np.atleast_1d(shape).astype(int).tolist(), *self._shape)
        scores = np.random.default_rng(rng).standard_normal(size)
        return self._broadcast(self._compute_quantiles, scores)


def subtract_logs(large: Array, small: Array) -> Array:
    """Return log(exp(large) - exp(small)), or -inf where the difference is not positive."""
    with np.errstate(all="ignore"):
        return np.where(small < large, large + np.log(-np.expm1(small - large)), -np.inf)


def compute_log_probability(lower: Array, upper: Array) -> Array:
    """Return the log probability between the normal scores ``lower`` and ``upper``."""
    # The smaller tail keeps the difference of the two probabilities precise.
    return subtract_logs(*log_ndtr(np.where(lower > 0, [-lower, -upper], [upper, lower])))


def draw_scores_between(lower: Array, upper: Array, uniforms: Array) -> Array:
    """Return standard normals within the bounds, given ``uniforms`` in [0, 1)."""
    sign = np.where(lower > 0, -1, 1)
    with np.errstate(divide="ignore"):
        log_probability = np.logaddexp(
            np.log1p(-uniforms) + log_ndtr(sign * upper), np.log(uniforms) + log_ndtr(sign * lower)
        )
    return (sign * ndtri_exp(log_probability)).clip(lower, upper)


class MultiTargetDistribution(PredictiveDistribution):
    """Each target's marginal distribution. A flat index is ``row * n_targets + target``."""

    def __init__(self, targets: Sequence[PredictiveDistribution]) -> None:
        super().__init__(len(targets[0]), len(targets))
        self._targets = targets

    def _dispatch(self, method: str, values: Array, indices: Array, *flags: bool) -> Array:
        result, (rows, targets) = np.empty(len(values)), np.divmod(indices, len(self._targets))
        for index, target in enumerate(self._targets):
            if (mask := targets == index).any():
                result[mask] = getattr(target, method)(values[mask], rows[mask], *flags)
        return result

    def _compute_quantiles(self, scores: Array, rows: Array, rounds_outward: bool = False) -> Array:
        return self._dispatch("_compute_quantiles", scores, rows, rounds_outward)

    def _find_scores(self, y: Array, rows: Array, is_inclusive: bool = True) -> Array:
        return self._dispatch("_find_scores", y, rows, is_inclusive)

    def _compute_log_density(self, y: Array, rows: Array) -> Array:
        return self._dispatch("_compute_log_density", y, rows)

    def _has_point_mass(self, y: Array) -> Array:
        return np.any([target._has_point_mass(y) for target in self._targets], axis=0)

    def mean(self) -> Array:
        return np.column_stack([target.mean() for target in self._targets])

    def standard_deviation(self) -> Array:
        return np.column_stack([target.standard_deviation() for target in self._targets])

    def split_targets(self) -> list[PredictiveDistribution]:
        return list(self._targets)
