"""How far a row is from the training rows, and the error to expect at that distance.

Trees are constant in a gap and beyond the training range, so their chains agree there. The training
rows are instead summarised by cluster centres, with columns weighted by their importance. Outside
every cluster, the true function is assumed to change as fast as the model does within them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from sgbt._utils.arrays import Array

# The most important columns, and the numbers of clusters and rows, that bound the time.
_MAX_COLUMNS, MAX_CLUSTERS, _MAX_ROWS = 32, 128, 2048
_ROWS_PER_CLUSTER, _N_LLOYD_ITERATIONS = 25, 4
# A smaller cluster would reveal single rows.
_MIN_CLUSTER_ROWS = 3
# A cluster extends this far beyond its furthest row, so that ordinary new rows are inside one.
_RADIUS_FACTOR = 1.25
# A cluster of equal rows still has this width in the density. The columns have a variance of 1.
_MIN_BANDWIDTH = 0.02
# Keeps the squares of infinite and huge values finite.
_MAX_COORDINATE = 1e6


def _compute_squared_distances(points: Array, centers: Array) -> Array:
    """Return the shape (n_points, n_centers). A NaN coordinate of a point is left out."""
    is_present = ~np.isnan(points)
    points = np.where(is_present, points, 0)
    cross = np.einsum("nd,kd->nk", points, -2 * centers)
    cross += (
        (centers**2).sum(axis=1)
        if is_present.all()
        else np.einsum("nd,kd->nk", 1.0 * is_present, centers**2)
    )
    cross += (points**2).sum(axis=1, keepdims=True)
    return np.maximum(cross, 0, out=cross)


@dataclass(frozen=True, kw_only=True, slots=True)
class DistanceModel:
    """Clusters in the coordinates ``values * weights - origin`` of the numeric ``columns``."""

    columns: Array
    origin: Array
    weights: Array
    low: Array  # The training range of each coordinate.
    high: Array
    centers: Array  # (n_clusters, n_columns)
    radii: Array
    bandwidths: Array  # The standard deviation of each coordinate within a cluster.
    fractions: Array  # Each cluster's fraction of the rows.
    # The standard deviation of the model's output, and its change per unit of distance over that.
    output_stddev: float
    relative_slope: float

    def _convert_to_points(self, values: Array) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            return (values.T * self.weights - self.origin).clip(-_MAX_COORDINATE, _MAX_COORDINATE)

    def compute_distances(self, values: Array) -> Array:
        """Return the distance outside the data, for ``values`` of shape (n_columns, n_rows)."""
        points = self._convert_to_points(values)
        to_clusters = np.sqrt(_compute_squared_distances(points, self.centers)) - self.radii
        to_range = np.sqrt(np.nansum((points - points.clip(self.low, self.high)) ** 2, axis=1))
        return np.maximum(to_clusters.min(axis=1), to_range)

    def compute_relative_variance(self, values: Array) -> Array:
        """Return the expected squared error in units of ``output_stddev``.

        It is quadratic in a short distance, like that of a line, and linear in a long one, like
        that of a random walk.
        """
        return 2 * (np.hypot(1, self.relative_slope * self.compute_distances(values)) - 1)

    def compute_negative_log_density(self, values: Array) -> Array:
        """Return it, up to a constant, under a normal mixture with a component for each cluster."""
        points = self._convert_to_points(values)
        squares = _compute_squared_distances(points, self.centers) / self.bandwidths**2
        log_weights = np.log(self.fractions) - len(self.columns) * np.log(self.bandwidths)
        return -logsumexp(log_weights - squares / 2, axis=1)


def _find_clusters(points: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the centres of Lloyd's algorithm, and each point's cluster. Points may have NaN."""
    n_clusters = int(np.clip(len(points) // _ROWS_PER_CLUSTER, 1, MAX_CLUSTERS))
    is_present, filled = ~np.isnan(points), np.nan_to_num(points)
    centers = filled[rng.choice(len(points), n_clusters, replace=False)]
    for _ in range(_N_LLOYD_ITERATIONS):
        labels = _compute_squared_distances(points, centers).argmin(axis=1)
        sums, counts = np.zeros((2, *centers.shape))
        np.add.at(sums, labels, filled)
        np.add.at(counts, labels, is_present)
        sizes = np.bincount(labels, minlength=len(centers))
        centers = (sums / counts.clip(1))[sizes >= min(_MIN_CLUSTER_ROWS, int(sizes.max()))]
    labels = _compute_squared_distances(points, centers).argmin(axis=1)
    used, labels = np.unique(labels, return_inverse=True)
    return centers[used], labels


def fit_distance_model(
    columns: Array,
    values: Array,
    importances: Array,
    ranges: Array,
    predict_outputs: Callable[[slice], Array],
    rng: np.random.Generator,
) -> DistanceModel:
    """Fit to ``values`` (n_columns, n_rows), whose finite ``ranges`` have the shape (2, n_columns).

    ``predict_outputs`` returns the model's outputs, shape (n_outputs, n), for a slice of the rows.
    """
    selected = np.sort(np.argsort(-importances, kind="stable")[:_MAX_COLUMNS])
    rows = slice(None, None, 1 + values.shape[1] // (_MAX_ROWS + 1))
    ranges, outputs = ranges[:, selected], predict_outputs(rows)
    # Infinite values count as the extreme finite ones.
    values = values[selected, rows].T.clip(*ranges)
    # Dividing by the largest magnitude first keeps sums and differences finite.
    unit = np.abs(ranges).max(axis=0, initial=1e-280)
    scaled = np.ma.masked_invalid(values / unit)
    stddev, importances = scaled.std(axis=0).filled(0), importances[selected]
    weights = np.sqrt(importances / (importances.sum() or 1)) / np.where(
        stddev > 1e-15, stddev, np.inf
    )
    origin, weights = scaled.mean(axis=0).filled(0) * weights, weights / unit
    points = values * weights - origin
    centers, labels = _find_clusters(points, rng)
    squares, sizes = np.nansum((points - centers[labels]) ** 2, axis=1), np.bincount(labels)
    radii = np.zeros(len(centers))
    np.maximum.at(radii, labels, np.sqrt(squares))
    bandwidths = np.sqrt(np.bincount(labels, squares) / sizes / max(len(selected), 1))

    deviations = outputs - outputs.mean(axis=1, keepdims=True)
    output_unit = np.abs(deviations).max() or 1.0
    deviations /= output_unit
    variance = float(np.mean(deviations**2))
    means = np.array([np.bincount(labels, output) / sizes for output in deviations])
    # The other columns also vary within a cluster, so only these columns' part of that counts.
    within = np.mean((deviations - means[:, labels]) ** 2) / (variance or 1) - (
        1 - importances.sum()
    )
    low, high = ranges * weights - origin
    return DistanceModel(
        columns=columns[selected],
        origin=origin,
        weights=weights,
        low=low,
        high=high,
        centers=centers,
        radii=_RADIUS_FACTOR * np.maximum(radii, np.median(radii)),
        # Twice the width makes neighbouring components overlap into a smooth density.
        bandwidths=np.maximum(2 * bandwidths, _MIN_BANDWIDTH),
        fractions=sizes / len(labels),
        output_stddev=float(output_unit * np.sqrt(variance)),
        relative_slope=float(
            np.sqrt(max(within / max(squares.mean(), _MIN_BANDWIDTH**2), importances.sum()))
        ),
    )
