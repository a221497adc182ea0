"""The distribution of a monotone transform of the target."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

from sgbt._utils.arrays import Array
from sgbt.uncertainty.distribution import (
    PredictiveDistribution,
    compute_log_probability,
    subtract_logs,
)

# A transform is probed at these quantiles of each row. Its domain may exclude the outer two, and a
# small fraction of the others. Only probes that survive a round trip count, unless hardly any do.
_PROBE_LEVELS = np.array([0.001, 0.3, 0.5, 0.7, 0.999])[:, None]
_MAX_EXCLUDED_FRACTION, _MIN_ROUND_TRIP_FRACTION = 0.1, 0.1
# In units of the probes' spread: the distances at which the ends of a transform's domain are
# searched, and the step of its finite difference, which also bounds its rounding error.
_SEARCH_DISTANCES, _RESOLUTION = np.append(0, np.geomspace(1e-3, 1e9, 1000)), 1e-6
# These reduce a step of that search, and its whole range, to the precision of float64.
_N_REFINEMENTS, _N_REFINEMENT_POINTS, _N_BISECTIONS = 10, 65, 90
# An end of the domain is a pole if the transform grows by this factor in the last tenth before it.
_POLE_GROWTH = 100.0
# A point mass is restored exactly if its value has at most this many decimals.
_MAX_DECIMALS = 9

type VectorFunction = Callable[[Array], Array]


class _MonotoneMap:
    """``function`` on the largest interval around ``probes`` in which it is finite and monotone.

    ``sign * function`` is non-decreasing between the two ``ends``, where its values are ``limits``.
    """

    def __init__(self, function: VectorFunction, inverse: VectorFunction, probes: Array) -> None:
        self._function, self.inverse = function, inverse
        self.spread = float(np.ptp(probes) + _RESOLUTION * np.abs(probes).max()) or 1.0
        images = function(probes.ravel()).reshape(probes.shape)
        if (is_valid := np.isfinite(images)).any():
            errors = np.abs(inverse(images[is_valid]) - probes[is_valid])
            is_valid[np.isfinite(images)] = errors <= _RESOLUTION * self.spread
        # The square, as the inverse of the square root, also has a branch that does not map back.
        is_valid |= is_valid.mean() < _MIN_ROUND_TRIP_FRACTION
        self.center = float(np.quantile(probes[is_valid], 0.5, method="lower"))
        # The nearest change gives the direction, since the function can be constant at the centre.
        steps = self.spread * np.outer(_SEARCH_DISTANCES, [1, -1]).ravel()
        images = function(self.center + steps)
        directions = np.sign(images - images[0]) * np.sign(steps)
        self.sign = directions[np.argmax(np.abs(directions) == 1)]
        self.ends, self.is_unbounded = np.array([self._find_end(-1), self._find_end(1)]).T
        is_excluded = np.abs(probes - probes.clip(*self.ends)) > _RESOLUTION * self.spread
        if abs(self.sign) != 1 or (is_valid & is_excluded)[1:-1].mean() > _MAX_EXCLUDED_FRACTION:
            raise ValueError(
                "The target's inverse transform is not monotone and finite between the predicted "
                f"values {probes.min():g} and {probes.max():g}, so it does not map quantiles to "
                "quantiles. Use a monotone transform, or fit the regressor on the original target."
            )
        self.limits = self.evaluate(self.ends)

    def _find_end(self, side: int) -> tuple[float, bool]:
        """Return the lower (-1) or upper (1) end, and whether the function diverges there."""
        values, min_growth = self.center + side * self.spread * _SEARCH_DISTANCES, 1 + _RESOLUTION
        for _ in range(_N_REFINEMENTS):
            images = side * self.sign * self._function(values)
            is_monotone = np.isfinite(images[1:]) & (images[1:] >= images[:-1])
            if is_monotone.all():
                end = values[-1]
                break
            index, min_growth = int(is_monotone.argmin()), _POLE_GROWTH
            end = values[index]
            values = np.linspace(values[max(index - 1, 0)], values[index + 1], _N_REFINEMENT_POINTS)
        points = np.array([0, self.center, 0.1 * self.center + 0.9 * end, end])
        at_zero, at_center, before_end, at_end = self._function(points).tolist()
        # Most domains end at exactly zero, which the search only approaches.
        if abs(end) < _RESOLUTION**2 * self.spread and np.isfinite(at_zero):
            end = 0.0
        return end, abs(at_end - at_center) > min_growth * abs(before_end - at_center)

    def evaluate(self, values: Array) -> Array:
        return self.sign * self._function(values.clip(*self.ends))

    def find_preimage(self, images: Array, is_inclusive: bool) -> Array:
        """Return the largest values that `evaluate` maps to at most, or to below, ``images``."""
        compare = np.less_equal if is_inclusive else np.less
        low, high = np.repeat(self.ends[:, None], len(images), axis=1)
        for _ in range(_N_BISECTIONS):
            middle = (low + high) / 2
            is_below = compare(self.evaluate(middle), images)
            low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
        outside = [~compare(self.limits[0], images), compare(self.limits[1], images)]
        return np.select(outside, [-np.inf, np.inf], low if is_inclusive else high)


class TransformedDistribution(PredictiveDistribution):
    """The distribution of ``function(Y)``. Both functions map vectors, and may return NaN.

    The probability beyond an end of the function's domain becomes a point mass at that end. At a
    pole, as in a power transform with a negative exponent, that would make every moment infinite.
    There, a tail of about twice that probability is compressed into the domain.
    """

    def __init__(
        self, base: PredictiveDistribution, function: VectorFunction, inverse: VectorFunction
    ) -> None:
        super().__init__(len(base))
        self._base = base
        self._map = _MonotoneMap(function, inverse, base.icdf(_PROBE_LEVELS))

    @cached_property
    def _poles(self) -> list[tuple[int, Array, Array]]:
        """The side (-1 or 1) of each unbounded end, and two logarithms for each row.

        They are those of the probability b beyond the end, and of the factor f = (1 - b) / 2. The
        tail probability t corresponds to the base's max(t, b + f * t).
        """
        poles = []
        for side, end in np.array([(-1, 1), self._map.ends]).T[self._map.is_unbounded > 0]:
            scores = side * self._broadcast(self._base._find_scores, end)
            poles.append((side, log_ndtr(-scores), log_ndtr(scores) - np.log(2)))
        return poles

    def _find_base_masses(self, y: Array) -> Array:
        """Return the base's point mass that each ``y`` was transformed to, or NaN."""
        masses, (low, high) = np.full(len(y), np.nan), self._map.limits
        is_inside = (low < self._map.sign * y) & (self._map.sign * y < high)
        # A float32 target was also transformed in float32.
        for dtype in (np.float32, np.float64):
            with np.errstate(over="ignore"):
                indices = np.flatnonzero(is_inside & (y.astype(dtype) == y))
            if len(indices):
                values = self._map.inverse(y[indices].astype(dtype))
                has_mass = np.isfinite(values) & self._base._has_point_mass(np.nan_to_num(values))
                masses[indices[has_mass]] = values[has_mass]
        return masses

    def _restore_masses(self, values: Array) -> Array:
        """Return the targets of the base's point masses: 3, although expm1(log1p(3)) is below 3."""
        values, indices = np.unique(values, return_inverse=True)
        y = self._map.sign * self._map.evaluate(values)
        with np.errstate(over="ignore"):
            rounded = np.array([y.round(decimals) + 0.0 for decimals in range(_MAX_DECIMALS + 1)])
            candidates = np.vstack([rounded, rounded.astype(np.float32)])
        is_match = self._find_base_masses(candidates.ravel()).reshape(candidates.shape) == values
        best = candidates[is_match.argmax(axis=0), np.arange(len(y))]
        return np.where(is_match.any(axis=0), best, y)[indices]

    def _compute_quantiles(self, scores: Array, rows: Array, rounds_outward: bool = False) -> Array:
        scores = base_scores = self._map.sign * scores
        for side, log_excess, log_factor in self._poles:
            log_tail = log_ndtr(-side * base_scores)
            compressed = np.logaddexp(log_excess[rows], log_tail + log_factor[rows])
            base_scores = np.where(
                compressed > log_tail, -side * ndtri_exp(compressed), base_scores
            )
        values = self._base._compute_quantiles(base_scores, rows, rounds_outward)
        y = self._map.sign * self._map.evaluate(values)
        is_finite = np.isfinite(values)
        if (
            has_mass := is_finite & self._base._has_point_mass(np.where(is_finite, values, 0))
        ).any():
            y[has_mass] = self._restore_masses(values[has_mass])
        for side, log_excess, _ in self._poles:
            is_infinite = (side * scores == np.inf) & (~is_finite | (log_excess[rows] > -np.inf))
            y[is_infinite] = self._map.sign * side * np.inf
        return y

    def _find_preimage(self, y: Array, is_inclusive: bool) -> Array:
        """Return the upper or the lower end of the base values that map to ``y``."""
        values = self._map.find_preimage(self._map.sign * y, is_inclusive)
        return (np.fmax if is_inclusive else np.fmin)(values, self._find_base_masses(y))

    def _compress_tails(self, scores: Array, rows: Array) -> tuple[Array, Array]:
        """Return the base's ``scores`` after compression, and the log of the density's factor."""
        log_gain = np.zeros(len(rows))
        for side, log_excess, log_factor in reversed(self._poles):
            log_tail = log_ndtr(-side * scores)
            compressed = subtract_logs(log_tail, log_excess[rows]) - log_factor[rows]
            scores = np.where(compressed < log_tail, -side * ndtri_exp(compressed), scores)
            log_gain -= np.where(compressed < log_tail, log_factor[rows], 0)
        return scores, log_gain

    def _find_scores(self, y: Array, rows: Array, is_inclusive: bool = True) -> Array:
        is_inclusive = is_inclusive == (self._map.sign > 0)
        scores = self._base._find_scores(self._find_preimage(y, is_inclusive), rows, is_inclusive)
        return self._map.sign * self._compress_tails(scores, rows)[0]

    def _has_point_mass(self, y: Array) -> Array:
        lower, upper = self._find_preimage(y, False), self._find_preimage(y, True)
        is_constant = upper > lower + _RESOLUTION * self._map.spread
        return is_constant | ~np.isnan(self._find_base_masses(y))

    def _compute_log_density(self, y: Array, rows: Array) -> Array:
        values = self._find_preimage(y, True)
        step = _RESOLUTION * self._map.spread
        low, high = ((values + side * step).clip(*self._map.ends) for side in (-1, 1))
        with np.errstate(divide="ignore", invalid="ignore"):
            log_slope = np.log((self._map.evaluate(high) - self._map.evaluate(low)) / (high - low))
        result = self._base._compute_log_density(values.clip(*self._map.ends), rows)
        result = np.where(np.isfinite(log_slope), result - np.nan_to_num(log_slope), -np.inf)
        result += self._compress_tails(self._base._find_scores(values, rows), rows)[1]
        if (has_mass := self._has_point_mass(y)).any():
            y, rows = y[has_mass], rows[has_mass]
            lower, upper = self._find_scores(y, rows, False), self._find_scores(y, rows)
            result[has_mass] = compute_log_probability(lower, upper)
        return result
