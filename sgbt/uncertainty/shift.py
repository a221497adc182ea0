"""Widen the intervals and sets of future rows, and of rows with an unseen category."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from sgbt._utils.arrays import Array, weighted_quantile
from sgbt.data.dataset import Dataset
from sgbt.data.table import Table
from sgbt.model.ensemble import Model
from sgbt.uncertainty.conformal import SlotTables
from sgbt.uncertainty.latent import LatentDistribution

# The added error is calibrated at the tail probability of the default interval.
_TAIL_PROBABILITY = 0.05
# The number of ratios of slope to intercept that are tried.
_N_LINE_SHAPES = 20
# Without a trend, an extreme is rarely confined to this last fraction of the rows.
_LAST_PERIOD_FRACTION = 0.2
# Other categorical columns get an estimate if they have this importance, so there are at most 500.
_MIN_ESTIMATED_IMPORTANCE, _FEW_CATEGORIES_PENALTY = 0.002, 4


@dataclass(frozen=True, kw_only=True, slots=True)
class Shift:
    """The calibration of rows after ``last_time`` in ``column`` or, if it is None, unseen in it."""

    column: int
    last_time: float | None = None
    known_values: Array | None = None  # Those of a numeric column that acts as an identifier.
    # A regressor's added error below and above the median is ``intercept + slope * horizon`` times
    # the row's scale, or times ``min_scale`` if that is larger.
    intercepts: tuple[float, float] = (0.0, 0.0)
    slopes: tuple[float, float] = (0.0, 0.0)
    min_scale: float = 0.0
    class_tables: SlotTables = ()

    def compute_horizons(self, table: Table) -> Array:
        """Return each row's time past ``last_time``, or 1 if its category is unseen, or else 0."""
        values = table.get_column(self.column, slice(None))
        if self.known_values is not None:
            return (~np.isin(values, self.known_values) & ~np.isnan(values)).astype(float)
        if self.last_time is None:
            return (values == 0).astype(float)
        return np.nan_to_num(values.astype(float) - self.last_time).clip(0, 1e100)

    def find_recent_extremes(self, data: Dataset) -> Array:
        """Return those of the target's minimum and maximum that occur only in the last period."""
        if self.last_time is None:
            return np.empty(0)
        times = data.table.get_column(self.column, data.rows)
        extremes = np.array([data.y.min(), data.y.max()])
        is_earlier = times < np.nanquantile(times, 1 - _LAST_PERIOD_FRACTION, method="lower")
        return extremes[~np.isin(extremes, data.y[is_earlier])]

    def compute_stddevs(self, table: Table, log_scale: Array) -> Array:
        """Return the added error below and above the median, shape (2, n_rows)."""
        horizons = self.compute_horizons(table)
        factors = np.outer(self.intercepts, horizons > 0) + np.outer(self.slopes, horizons)
        return factors * np.exp(log_scale).clip(self.min_scale)


@dataclass(frozen=True, kw_only=True, slots=True)
class Experiment:
    """Auxiliary chains' predictions ``raw`` (n_outputs, n_rows) for shifted rows.

    The table of ``data`` has them as trees see them: at the cutoff, or with an unseen category.
    """

    shift: Shift
    data: Dataset
    raw: Array
    horizons: Array
    n_groups: int | None

    def select_target(self, index: int) -> Experiment:
        raw = self.raw[index :: self.data.y.shape[1]]
        return replace(self, data=self.data.select_target(index), raw=raw)


def _fit_quantile_line(
    values: Array, weight: Array, horizons: Array, level: float
) -> tuple[float, float]:
    """Return the non-negative intercept and slope in ``horizons`` of the quantile at ``level``."""
    lines = []
    for fraction in np.linspace(0, 0.95, _N_LINE_SHAPES):
        terms = np.array([1 - fraction, fraction / horizons.max()])
        growth = terms[0] + terms[1] * horizons
        factor = weighted_quantile(values / growth, weight * growth, min(level, 1))
        errors = values - factor * growth
        lines.append(((weight * errors * (level - (errors < 0))).sum(), *(factor * terms).tolist()))
    return min(lines)[1:]


def fit_added_error(experiment: Experiment, distributions: list[LatentDistribution]) -> Shift:
    """Return the shift whose added error makes the first distribution cover the targets.

    A row's interval counts as only as wide as its narrowest among ``distributions``.
    """
    distribution = distributions[0]
    y, weight, horizons = experiment.data.y, experiment.data.get_weights(), experiment.horizons
    rows, median = np.arange(len(y)), distribution.latent_median
    errors = median.clip(*distribution.target_map.find_latent_range(y)) - median
    # No finite error explains a target that the family excludes, such as a duration of 0.
    errors[~np.isfinite(errors)] = 0
    scale, score = np.exp(distribution.log_scale), -ndtri(_TAIL_PROBABILITY)
    min_scale = float(np.quantile(scale, 0.25))
    scores = np.where(errors > 0, score, -score)
    widths = [item.compute_latent(scores, rows) - item.latent_median for item in distributions]
    bounds = np.abs(widths).min(axis=0)
    errors, bounds = (values / scale.clip(min_scale) for values in (errors, bounds))
    unit = float(np.abs(errors).max()) or 1.0
    # The added error at which each row's interval would just reach its target.
    required = (
        unit * np.sqrt(((errors / unit) ** 2 - (bounds / unit).clip(-1, 1) ** 2).clip(0)) / score
    )
    if experiment.n_groups is None:
        lower, upper = (
            _fit_quantile_line(
                required * (side * errors > 0), weight, horizons, 1 - _TAIL_PROBABILITY
            )
            for side in (-1, 1)
        )
    else:
        # As in conformal prediction, few groups need a higher level.
        level = min(1, (1 - 2 * _TAIL_PROBABILITY) * (1 + 0.5 / experiment.n_groups))
        lower = upper = float(weighted_quantile(required, weight, level)), 0.0
    intercepts, slopes = zip(lower, upper, strict=True)
    return replace(experiment.shift, intercepts=intercepts, slopes=slopes, min_scale=min_scale)


def estimate_category_shifts(
    model: Model, data: Dataset, measured: Sequence[Shift], units: tuple[float, float]
) -> tuple[Shift, ...]:
    """Return ``measured``, and a shift for each other categorical column from its importance.

    A new category's effect is taken to vary like those of the known ones. ``units`` are the
    standard deviation of the model's output, and a typical row's scale.
    """
    importances, (output_stddev, scale) = model.compute_feature_importances(), units
    shifts = {shift.column: shift for shift in measured if shift.last_time is None}
    for index in np.flatnonzero(importances > _MIN_ESTIMATED_IMPORTANCE).tolist():
        shift = shifts.get(index, Shift(column=index, min_scale=scale))
        if model.columns[index].kind != "category" or any(shift.intercepts):
            continue
        codes = np.nan_to_num(data.table.get_column(index, data.rows)).astype(np.intp)
        counts = np.bincount(codes)[1:]
        # The held-out rows already include as many new categories as there are single rows.
        fraction = 1 - np.count_nonzero(counts == 1) / (counts.sum() or 1)
        # The known effects' mean and variance are estimates, as in a t prediction interval.
        factor = 1 + _FEW_CATEGORIES_PENALTY / max(int(np.count_nonzero(counts)) - 1, 1)
        stddev = output_stddev * np.sqrt(importances[index] * fraction * factor)
        shifts[index] = replace(shift, intercepts=(float(stddev / scale),) * 2)
    return *shifts.values(), *(shift for shift in measured if shift.last_time is not None)
