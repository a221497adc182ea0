"""The distribution of a regressor's out-of-fold residuals.

A small boosted model predicts the scale of a row's residual. A *score* is a residual divided by
that scale, both out of fold. With enough rows, the scores' quantiles are estimated separately in
several bins of the scale, and interpolated between them.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import log_ndtr, ndtr

from sgbt._utils.arrays import Array
from sgbt.losses import Loss
from sgbt.model.ensemble import Model
from sgbt.uncertainty.cross_validation import OutOfFoldPredictions
from sgbt.uncertainty.quantiles import QuantileTable

# Each bin needs enough rows and groups to estimate its tail quantiles.
_ROWS_PER_BIN, _GROUPS_PER_BIN, _MAX_BINS = 300, 50, 5
# Magnitudes are capped at twice this quantile, so that one outlier does not set every row's scale.
_CAP_QUANTILE = 0.999
# An exponential tail continues a table. Its rate is measured over this ratio of tail probabilities.
_TAIL_RATIO = 20.0
# Tied scores are spread by this fraction of the typical one, so that the CDF can be inverted.
_TIE_SPREAD = 1e-6
# Fewer rows held out by two chains cannot estimate the variance between chains.
_MIN_PAIRED_ROWS = 10
# A bin has few paired rows, so it adds this fraction of the mean over all bins.
_POOLING_FRACTION = 0.3
# The cap keeps the variance that all chains share positive.
_MAX_DISAGREEMENT_RATIO = 0.8
# Large errors are more often common to all chains than typical ones, and they set the intervals.
_AVERAGING_DISCOUNT = 0.85


@dataclass(frozen=True, kw_only=True, slots=True)
class ScoreBin:
    """The scores of the rows around ``knot``, a log scale or a prediction."""

    knot: float
    quantiles: QuantileTable
    rms: float | None = None  # Only in models of format version 1.


def _compute_tail_scales(table: QuantileTable) -> Array:
    """Return the change of the lower and upper quantile per e-fold of their tail probability."""
    outer = np.array([table.levels[0], 1 - table.levels[-1]])
    inner = np.minimum(outer * _TAIL_RATIO, 0.5)
    inner_values = table.interpolate_values(np.array([inner[0], 1 - inner[1]]))
    return np.abs(table.values[[0, -1]] - inner_values) / np.log(inner / outer).clip(0.1)


@dataclass(frozen=True, kw_only=True)
class ResidualModel:
    """``overall`` has the scores of all rows.

    The bins are of the log scale or, if ``bins_by_prediction``, of the prediction. They also are if
    ``is_monotone``, and then the quantiles never decrease with it.
    """

    scale_model: Model | None  # Inputs: the columns, then the raw predictions. None is scale 1.
    overall: QuantileTable
    bins: tuple[ScoreBin, ...]
    is_monotone: bool = False
    bins_by_prediction: bool = False

    @cached_property
    def _knots(self) -> Array:
        return np.array([item.knot for item in self.bins])

    @cached_property
    def _table(self) -> tuple[Array, Array, Array]:
        """The levels, each bin's quantiles at them, and each bin's two tail scales."""
        tables = [item.quantiles for item in self.bins]
        levels = np.unique(np.concatenate([item.levels for item in [self.overall, *tables]]))
        quantiles = np.array([table.interpolate_values(levels) for table in tables])
        tail_scales = np.array(list(map(_compute_tail_scales, tables)))
        tail_scales = tail_scales.clip(_TIE_SPREAD * self.typical_score)
        overall = self.overall.interpolate_values(levels)
        for item, values, (lower, upper) in zip(self.bins, quantiles, tail_scales, strict=True):
            first, last = item.quantiles.levels[[0, -1]]
            if item.rms is None:
                values -= lower * np.log(first / levels).clip(0)
                values += upper * np.log((1 - last) / (1 - levels)).clip(0)
            else:
                # In format version 1, a bin's tail is at least that of all rows.
                np.minimum(values, overall, out=values, where=levels < first)
                np.maximum(values, overall, out=values, where=levels > last)
        return levels, quantiles, tail_scales

    def get_table(self) -> tuple[Array, Array, Array, Array]:
        """Return the bins' knots, the levels, and each bin's quantiles and two tail scales."""
        return self._knots, *self._table

    @cached_property
    def typical_score(self) -> float:
        return float(np.abs(self.overall.values).mean()) or 1e-290

    def locate_rows(self, prediction: Array, log_scale: Array) -> Array:
        """Return each row's position among the bins, as a fractional index."""
        keys = prediction if self.is_monotone or self.bins_by_prediction else log_scale
        return np.interp(keys, self._knots, np.arange(len(self.bins)))

    def compute_quantiles(
        self, scores: Array, prediction: Array, scale: Array, position: Array
    ) -> Array:
        """Return the quantiles at the normal ``scores``. All arguments have the same shape."""
        levels, quantiles, tail_scales = self._table
        fraction, lower = np.modf(np.interp(p := ndtr(scores), levels, np.arange(len(levels))))
        lower = lower.astype(np.intp)
        upper = np.minimum(lower + 1, len(levels) - 1)
        weight, first = np.modf(position)
        pair = np.minimum(first.astype(np.intp) + np.arange(2)[:, None], len(self.bins) - 1)
        bins = np.arange(len(self.bins))[:, None].repeat(len(p), 1) if self.is_monotone else pair
        values = quantiles.take(bins * len(levels) + lower)
        values += fraction * (quantiles.take(bins * len(levels) + upper) - values)
        if len(outside := np.flatnonzero((p < levels[0]) | (p > levels[-1]))):
            side = (scores[outside] > 0).astype(np.intp)
            depth = np.log([levels[0], 1 - levels[-1]])[side] - log_ndtr(-np.abs(scores[outside]))
            values[:, outside] += (2 * side - 1) * depth * tail_scales[bins[:, outside], side]
        values *= scale
        if self.is_monotone:
            knots = self._knots[:, None]
            values = np.take_along_axis(np.maximum.accumulate(values + knots) - knots, pair, axis=0)
        return prediction + ((1 - weight) * values[0] + weight * values[1])

    def predict_stored_stddev(self, log_scale: Array) -> Array | None:
        rms = [item.rms for item in self.bins if item.rms is not None]
        return np.exp(log_scale) * np.interp(log_scale, self._knots, rms) if rms else None


def cap_outliers(magnitudes: Array) -> Array:
    """Return ``magnitudes``, capped at twice their `_CAP_QUANTILE` unless that is 0."""
    limit = 2 * np.quantile(magnitudes, _CAP_QUANTILE, method="lower")
    return np.minimum(magnitudes, limit) if limit else magnitudes


def assign_bins(keys: Array, weight: Array, n_groups: int | None) -> Array:
    """Return a bin index for each row, by quantiles of ``keys``, in as many bins as rows allow."""
    effective_size = weight.sum() ** 2 / (weight**2).sum()
    n_bins = min(effective_size // _ROWS_PER_BIN, (n_groups or np.inf) / _GROUPS_PER_BIN, _MAX_BINS)
    for count in range(int(n_bins), 1, -1):
        indices = np.searchsorted(np.quantile(keys, np.arange(1, count) / count), keys)
        if np.bincount(indices, minlength=count).min() >= _ROWS_PER_BIN / 2:
            return indices
    return np.zeros(len(keys), dtype=np.intp)


def compute_averaging_factor(
    out_of_fold: OutOfFoldPredictions, loss: Loss, log_scale: Array, bin_indices: Array
) -> Array:
    """Return each row's ratio of the ensemble's error to that of the chains that held it out.

    A chain's error has a component common to all chains and an independent one, which averages out.
    Half the difference of two chains on a row that both held out has half the latter's variance.
    """
    data, paired = out_of_fold.data, out_of_fold.paired
    if len(paired) < _MIN_PAIRED_ROWS:
        return np.ones(len(log_scale))
    first, second = (loss.predict(raw) for raw in out_of_fold.pairs)
    weight = data.get_weights()[paired] * np.exp(-log_scale[paired])

    def sum_by_bin(values: Array) -> Array:
        sums = np.bincount(bin_indices[paired], weight * np.abs(values), bin_indices.max() + 1)
        return sums + _POOLING_FRACTION * sums.mean()

    error = sum_by_bin(data.y[paired] - (first + second) / 2).clip(1e-300)
    ratio = np.minimum(sum_by_bin((first - second) / 2) / error, _MAX_DISAGREEMENT_RATIO)
    chain_variance = _AVERAGING_DISCOUNT * 2 * ratio[bin_indices] ** 2
    shared_variance = 1 - chain_variance / 2
    return np.sqrt(
        (shared_variance + chain_variance / out_of_fold.n_chains)
        / (shared_variance + chain_variance / out_of_fold.n_held_by)
    )


def tabulate_residuals(
    scores: Array,
    weight: Array,
    n_groups: int | None,
    keys: Array,
    bin_indices: Array,
    resolution: float,
) -> tuple[QuantileTable, tuple[ScoreBin, ...]]:
    """Return the table of all ``scores``, and one for each bin with the median of its ``keys``.

    Scores that differ by less than ``resolution`` are equal up to rounding.
    """
    spread = max(_TIE_SPREAD * np.abs(scores).mean(), resolution)

    def tabulate(rows: Array | slice) -> QuantileTable:
        return QuantileTable.from_scores(scores[rows], weight[rows], n_groups).smooth_values(spread)

    masks = [bin_indices == index for index in range(bin_indices.max() + 1)]
    bins = (ScoreBin(knot=float(np.median(keys[mask])), quantiles=tabulate(mask)) for mask in masks)
    return tabulate(slice(None)), tuple(bins)
