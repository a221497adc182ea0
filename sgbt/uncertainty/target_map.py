"""Point masses, bounds and whole numbers in a regressor's target.

The residual model describes a continuous latent value. A monotone map turns it into the target. It
is constant over the interval of latent values that has a frequent target value's probability.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from sgbt._utils.arrays import Array, weighted_quantile
from sgbt.uncertainty.quantiles import interpolate_with_unit_slope

# A value has a point mass if this many held-out rows have it, and this fraction of them.
_MIN_POINT_MASS_ROWS, _MIN_POINT_MASS_FRACTION = 8, 0.004
# Between point masses, the map has a knot for this many rows, up to a limit.
_ROWS_PER_KNOT, _MAX_KNOTS = 100, 32
# The outermost knots leave this many rows beyond them, so that an outlier does not stretch the map.
_TAIL_KNOT_ROWS = 3
# The tails are matched up to each row's quantile at this level, and keep at least this slope.
EXTREME_LEVEL, _MIN_TAIL_SLOPE = 1e-7, 0.15
# Below this level and below every point mass, the map only lowers values.
_LOWER_TAIL_LEVEL = 0.3
# Targets that come this close to zero, relative to their median, and never cross it, cannot.
NEAR_ZERO = 0.1
# The fraction of a row by which a point mass is reduced, to leave other values some density.
_GAP_ROWS = 0.02
# Fewer targets may all be whole, or all be non-negative, by coincidence.
_MIN_INTEGER_ROWS = 20
# Above this, every float is a whole number.
_MAX_EXACT_INTEGER = 2.0**52


class LatentMap(ABC):
    """A non-decreasing map from latent values to targets. It may differ between the ``rows``."""

    is_continuous = True

    @abstractmethod
    def map_latent(self, latent: Array, rows: Array) -> Array: ...

    @abstractmethod
    def find_latent(self, y: Array, rows: Array, is_inclusive: bool = True) -> Array:
        """Return the largest latent value whose target is at most ``y``, or is below ``y``."""

    @abstractmethod
    def compute_inverse_slope(self, y: Array, rows: Array) -> Array:
        """Return the latent distance per unit of the target, at values without a point mass."""

    def has_point_mass(self, y: Array) -> Array:
        return np.zeros(len(y), dtype=bool)

    def get_moments(self) -> tuple[Array, Array] | None:
        """Return each row's mean and standard deviation, if they are known in closed form."""
        return None

    def find_latent_range(self, y: Array) -> Array:
        """Return the ends (2, n_rows) of the latent values for each row's target, or its bounds."""
        (lower, upper), rows = (y, y) if y.ndim == 1 else y.T, np.arange(len(y))
        return np.array([self.find_latent(lower, rows, False), self.find_latent(upper, rows)])


@dataclass(frozen=True, kw_only=True)
class TargetMap(LatentMap):
    """Maps ``latent[i]`` to ``values[i]``, with slope 1 beyond, and then rounds and clips."""

    latent: Array = field(default_factory=lambda: np.zeros(1))
    values: Array = field(default_factory=lambda: np.zeros(1))
    is_integer: bool = False
    is_non_negative: bool = False
    support: tuple[float, float] = (-np.inf, np.inf)  # That of the loss, which is not stored.

    @property
    def _bounds(self) -> tuple[float, float]:
        low, high = self.support
        return max(low, 0.0) if self.is_non_negative else low, high

    @property
    def point_masses(self) -> Array:
        """The values on which the map is constant."""
        return np.unique(self.values[1:][np.diff(self.values) == 0])

    @property
    def is_continuous(self) -> bool:  # type: ignore[override]
        return not (self.is_integer or len(self.point_masses))

    def has_point_mass(self, y: Array) -> Array:
        return self.find_latent(y) > self.find_latent(y, is_inclusive=False)

    def map_latent(self, latent: Array, rows: Array | None = None) -> Array:
        values = interpolate_with_unit_slope(latent, self.latent, self.values)
        values = np.floor(values + 0.5) if self.is_integer else values
        return values.clip(*self._bounds)

    def _invert(self, y: Array, is_inclusive: bool) -> Array:
        upper = self.values.searchsorted(y, "right" if is_inclusive else "left")
        lower, upper = (upper - 1).clip(0), upper.clip(max=len(self.values) - 1)
        rise, run = self.values[upper] - self.values[lower], self.latent[upper] - self.latent[lower]
        slope = np.divide(run, rise, out=np.ones(len(y)), where=rise > 0)
        return self.latent[lower] + (y - self.values[lower]) * slope

    def find_latent(self, y: Array, rows: Array | None = None, is_inclusive: bool = True) -> Array:
        y, (low, high) = self._round_to_point_masses(y), self._bounds
        is_below, is_above = (y < low, y >= high) if is_inclusive else (y <= low, y > high)
        if self.is_integer:
            y = np.floor(y) + 0.5 if is_inclusive else np.ceil(y) - 0.5
        return np.select([is_below, is_above], [-np.inf, np.inf], self._invert(y, is_inclusive))

    def _round_to_point_masses(self, y: Array) -> Array:
        """Replace a value that differs from a point mass only by rounding."""
        if not len(masses := self.point_masses):
            return y
        nearest = masses[((masses[1:] + masses[:-1]) / 2).searchsorted(y)]
        return np.where(np.isclose(y, nearest, rtol=1e-14, atol=0), nearest, y)

    def compute_inverse_slope(self, y: Array, rows: Array | None = None) -> Array:
        with np.errstate(divide="ignore", invalid="ignore"):
            slopes = np.concatenate([[1], np.diff(self.latent) / np.diff(self.values), [1]])
        is_impossible = self.is_integer | (y != y.clip(*self._bounds))
        return np.where(is_impossible, 0, slopes[self.values.searchsorted(y, "right")])

    def admit_targets(self, y: Array) -> TargetMap:
        """Return the map without any restriction that the observed ``y`` contradicts."""
        return replace(
            self,
            is_integer=self.is_integer and bool((y == np.floor(y)).all()),
            is_non_negative=self.is_non_negative and bool(y.min() >= 0),
        )


def fit_target_map(
    y: Array,
    weight: Array,
    sample_latent: Callable[[], Array],
    latent_extremes: tuple[float, float],
    all_y: Array,
    recent_extremes: tuple[float, ...],
) -> TargetMap:
    """Give ``sample_latent()``, shape (n_samples, n_rows), the point masses of ``y`` (n_rows,).

    ``latent_extremes`` are the rows' most extreme quantiles at `EXTREME_LEVEL`. ``all_y`` also has
    the targets of the rows that were not held out. ``recent_extremes`` are those of its minimum
    and maximum that a trend has only just reached, and which are therefore no bounds.
    """
    has_enough_rows, minimum = len(all_y) >= _MIN_INTEGER_ROWS, float(all_y.min())
    may_cross_zero = minimum > 0 and minimum in recent_extremes
    is_near_zero = minimum <= NEAR_ZERO * np.median(all_y) and not may_cross_zero
    target_map = TargetMap(
        is_integer=has_enough_rows and bool(np.abs(all_y).max() < _MAX_EXACT_INTEGER),
        is_non_negative=has_enough_rows and bool(is_near_zero),
    ).admit_targets(all_y)
    knots = _match_point_masses(y, weight, sample_latent)
    has_moving_mass = any(np.sum(y == value) >= _MIN_POINT_MASS_ROWS for value in recent_extremes)
    if knots is not None and not has_moving_mass:
        latent, values = _compress_tails(*knots, y, weight, latent_extremes)
        target_map = replace(target_map, latent=latent, values=values)
    lowest = latent_extremes[0]
    if (
        target_map.is_non_negative
        and minimum > 0
        and target_map.map_latent(np.array([lowest])) <= 0
    ):
        # A positive target has no point mass at zero, so all that is below its minimum is squeezed.
        start = replace(target_map, is_integer=False).find_latent(np.array([minimum]), None, False)[
            0
        ]
        is_kept = (target_map.latent > start) & (target_map.values >= minimum)
        target_map = replace(
            target_map,
            latent=np.concatenate([[min(lowest, start), start], target_map.latent[is_kept]]),
            values=np.concatenate([[0, minimum], target_map.values[is_kept]]),
        )
    return target_map


def _match_point_masses(
    y: Array, weight: Array, sample_latent: Callable[[], Array]
) -> tuple[Array, Array] | None:
    """Return the knots that match the two marginal distributions, or None without point masses."""
    values, value_indices, counts = np.unique(y, return_inverse=True, return_counts=True)
    has_mass = counts >= max(_MIN_POINT_MASS_ROWS, _MIN_POINT_MASS_FRACTION * len(y))
    if not has_mass.any():
        return None
    mass = np.bincount(value_indices, weight) / weight.sum()
    cumulative = mass.cumsum()
    n_knots, tail = min(len(y) // _ROWS_PER_KNOT, _MAX_KNOTS), _TAIL_KNOT_ROWS / len(y)
    regular_levels = [tail, *(np.arange(n_knots) + 0.5) / max(n_knots, 1), 1 - tail]
    regular = np.unique(cumulative[:-1].searchsorted(regular_levels))
    # A point mass has a knot at each end of its probability, and another value one in the middle.
    indices = np.sort(np.concatenate([regular[~has_mass[regular]], *[has_mass.nonzero()[0]] * 2]))
    side = np.where(np.diff(indices, prepend=-1) > 0, -0.5, 0.5) * has_mass[indices]
    levels = cumulative[indices] - mass[indices] / 2
    levels += side * mass[indices] * (1 - 2 * _GAP_ROWS / counts[indices])
    samples = sample_latent()
    order = np.argsort(samples, axis=None)
    sample_weight = weight[order % len(y)]
    sample_levels = (sample_weight.cumsum() - sample_weight / 2) / sample_weight.sum()
    latent, values = np.interp(levels, sample_levels, samples.ravel()[order]), values[indices]
    # Rows of every scale come close to a lower bound, so raising low values would make them miss.
    is_low = (levels < _LOWER_TAIL_LEVEL) & (indices < has_mass.argmax())
    return latent, np.where(is_low, np.minimum(values, latent), values)


def _compress_tails(
    latent: Array, values: Array, y: Array, weight: Array, extremes: tuple[float, float]
) -> tuple[Array, Array]:
    """Add a knot at each of ``extremes`` whose latent tail is heavier than the target's own."""
    tail = _TAIL_KNOT_ROWS / len(y)
    tail_levels = np.array([tail, min(10 * tail, 0.5)])
    for side, extreme in zip((0, -1), extremes, strict=True):
        outer, inner = weighted_quantile(y, weight, np.abs(side + tail_levels))
        rise = abs(outer - inner) * np.log10(_TAIL_KNOT_ROWS / EXTREME_LEVEL)
        run = extreme - latent[side]
        if rise < (run if side else -run):
            index = -side * len(latent)
            value = values[side] + max(rise / abs(run), _MIN_TAIL_SLOPE) * run
            latent, values = np.insert(latent, index, extreme), np.insert(values, index, value)
    return latent, values
