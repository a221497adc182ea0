"""Propose projections and category pairs, from a chain that was fitted without them.

Trees split along the axes, and approximate an oblique boundary by many steps. The directions in
which a fitted chain changes most show where one split on a projection would do.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh, lstsq

from sgbt._utils.arrays import Array
from sgbt.data.dataset import Dataset
from sgbt.data.table import Column
from sgbt.model.ensemble import Chain
from sgbt.preprocessing.joint_encoding import Projection

# The most important columns of each kind take part.
_MAX_PROJECTED_COLUMNS, _MAX_REGRESSED_COLUMNS, _MAX_PAIRED_COLUMNS = 8, 32, 6
_N_PRINCIPAL_DIRECTIONS, _N_CLUSTERS, _N_CLUSTER_ITERATIONS = 2, 10, 15
# Slopes are central differences over this many spreads, which spans several of a chain's steps.
_STEP = 0.4
_MAX_SLOPE_ROWS, _MAX_REGRESSION_ROWS, _MAX_REGRESSED_OUTPUTS = 1500, 20_000, 3
_MAX_CONTRASTED_COLUMNS, _N_CONTRASTS, _MIN_CORRELATION = 12, 10, 0.5
# A positive column enters by its logarithm if its 95th percentile is this many times its median.
_MIN_LOG_RATIO = 2.0
# A projection is missing if any of its columns is.
_MAX_MISSING_FRACTION = 0.1
# In spreads. Outliers beyond it would decide a least-squares fit.
_MAX_DEVIATION = 10.0
# Terms below this fraction of the largest are noise.
_MIN_TERM = 0.05


class DerivedFeatures(NamedTuple):
    projections: tuple[Projection, ...] = ()
    pairs: tuple[tuple[int, ...], ...] = ()

    @classmethod
    def from_chain(cls, chain: Chain) -> DerivedFeatures:
        """Return those that ``chain`` has, for a warm start to go on with."""
        encodings = chain.joint_encodings.values()
        projections = tuple(item for item in encodings if isinstance(item, Projection))
        pairs = dict.fromkeys(item.columns for item in encodings if item not in projections)
        return cls(projections, tuple(pairs))


def _select_rows(data: Dataset, max_rows: int) -> Dataset:
    """Return a sample that does not depend on the order of the rows."""
    return data.take_rows(np.argsort(data.hash_rows(), kind="stable")[:max_rows])


class _Axes(NamedTuple):
    """Numeric columns, by decreasing importance, and the units in which they are combined."""

    columns: Array
    is_logarithmic: Array
    spreads: Array

    def create_projection(self, direction: Array) -> Projection:
        """``direction`` is in spreads, and may leave out the last columns."""
        used, direction = (
            np.flatnonzero(direction),
            direction / direction[np.abs(direction).argmax()],
        )
        return Projection(
            tuple(self.columns[used].tolist()),
            direction[used] / self.spreads[used],
            self.is_logarithmic[used].astype(np.int64),
            np.abs(direction[used]) / np.abs(direction).sum(),
        )


def _standardize_columns(data: Dataset, columns: Array) -> tuple[_Axes, Array]:
    """Return the usable ones of ``columns``, and their values (n_rows, n_usable) in spreads."""
    axes, parts = [], []
    for column in columns:
        values = data.table.get_column(column, data.rows).astype(float)
        if (is_finite := np.isfinite(values)).mean() < 1 - _MAX_MISSING_FRACTION:
            continue
        quantiles = np.quantile(values[is_finite], [0.05, 0.5, 0.95], method="nearest")
        is_logarithmic = np.nanmin(values) > 0 and quantiles[2] / _MIN_LOG_RATIO > quantiles[1]
        if is_logarithmic:
            values, quantiles = np.log(values), np.log(quantiles)
        # These quantiles of a normal distribution are 3.3 standard deviations apart.
        if (spread := quantiles[2] / 3.3 - quantiles[0] / 3.3) > np.finfo(float).tiny:
            axes.append((column, is_logarithmic, spread))
            with np.errstate(over="ignore"):
                parts.append(np.nan_to_num((values - quantiles[1]) / spread))
    fields = zip(*axes, strict=True) if axes else [()] * 3
    return _Axes(*map(np.array, fields)), np.clip(parts, -_MAX_DEVIATION, _MAX_DEVIATION).T


def _compute_slopes(chain: Chain, data: Dataset, axes: _Axes) -> Array:
    """Return the change (n_rows, n_columns) of each row's largest output along the first axes."""
    values, used = chain.compute_used_features(data.table, data.rows), chain.forest.used_features
    outputs, rows = chain.predict_margin(values).argmax(axis=0), np.arange(len(data.y))
    features = used.searchsorted(axes.columns[:_MAX_PROJECTED_COLUMNS])
    slopes = np.zeros((len(rows), len(features)))
    for index, feature in enumerate(features):
        for sign in (-1, 1):
            moved, step = values.copy(), sign * _STEP * axes.spreads[index]
            column = values[feature]
            moved[feature] = column * np.exp(step) if axes.is_logarithmic[index] else column + step
            slopes[:, index] += sign * chain.predict_margin(moved)[outputs, rows]
    return slopes


def _find_directions(slopes: Array) -> Array:
    """Return the principal directions of ``slopes``, and those of clusters of parallel rows."""
    norms = np.linalg.norm(slopes, axis=1, keepdims=True)
    # Steep rows count more, but not by the square of their slope.
    slopes = (slopes / np.sqrt(norms.clip(1e-300)))[norms[:, 0] > 0]
    if len(slopes) < _N_CLUSTERS:
        return slopes[:0]
    principal = eigh(slopes.T @ slopes)[1].T[-_N_PRINCIPAL_DIRECTIONS:]
    centers = slopes[: min(_N_CLUSTERS, 2 * slopes.shape[1])]
    for _ in range(_N_CLUSTER_ITERATIONS):
        centers = centers / np.linalg.norm(centers, axis=1, keepdims=True).clip(1e-300)
        products = slopes @ centers.T
        is_nearest = np.abs(products).argmax(axis=1)[:, None] == np.arange(len(centers))
        centers = (products * is_nearest).T @ slopes
    directions = np.vstack([principal, centers])
    return directions * (np.abs(directions) > _MIN_TERM * np.abs(directions).max(1, keepdims=True))


def _find_contrasts(scaled: Array) -> Array:
    """Return the difference of each of the most correlated pairs of columns.

    A split on either column says nearly the same, so trees are slow to find what tells them apart.
    """
    correlations = np.triu(np.corrcoef(scaled.T), 1)
    order = np.argsort(-np.abs(correlations), axis=None, kind="stable")[:_N_CONTRASTS]
    order = order[np.abs(correlations).ravel()[order] > _MIN_CORRELATION]
    first, second = np.unravel_index(order, correlations.shape)
    unit_vectors = np.diag(1 / scaled.std(axis=0))
    return unit_vectors[first] - np.sign(correlations[first, second, None]) * unit_vectors[second]


def _propose_projections(chain: Chain, data: Dataset, columns: Array) -> tuple[Projection, ...]:
    data = _select_rows(data, _MAX_REGRESSION_ROWS)
    axes, scaled = _standardize_columns(data, columns)
    if len(axes.columns) < 2:
        return ()
    margin = chain.predict_margin(chain.compute_used_features(data.table, data.rows))
    outputs = np.argsort(-margin.var(axis=1), kind="stable")[:_MAX_REGRESSED_OUTPUTS]
    linear = lstsq(scaled - scaled.mean(axis=0), margin[outputs].T, cond=1e-7)[0].T
    local = _find_directions(_compute_slopes(chain, data.take_rows(slice(_MAX_SLOPE_ROWS)), axes))
    directions = [*linear, *local, *_find_contrasts(scaled[:, :_MAX_CONTRASTED_COLUMNS])]
    return tuple(axes.create_projection(item) for item in directions if np.count_nonzero(item) > 1)


def propose_features(
    chain: Chain, data: Dataset, columns: tuple[Column, ...], monotonic_cst: Array | None
) -> DerivedFeatures:
    """Return features for the rows ``data``, on which ``chain`` was trained."""
    gains = chain.compute_column_gains()
    if monotonic_cst is not None:
        # A split on a projection is not monotone in its columns.
        gains[monotonic_cst != 0] = 0
    ranked = np.argsort(-gains, kind="stable")[: np.count_nonzero(gains > 0)]
    kinds = np.array([column.kind for column in columns])[ranked]
    categorical = sorted(ranked[kinds == "category"][:_MAX_PAIRED_COLUMNS].tolist())
    numeric = ranked[kinds == "number"][:_MAX_REGRESSED_COLUMNS]
    projections = _propose_projections(chain, data, numeric) if len(numeric) > 1 else ()
    return DerivedFeatures(projections, tuple(combinations(categorical, 2)))
