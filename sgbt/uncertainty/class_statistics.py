"""Calibrate a classifier's probabilities and sets from sums over held-out rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit, log_softmax, logit

from sgbt._utils.arrays import Array
from sgbt.losses import Loss
from sgbt.uncertainty.conformal import SlotTables
from sgbt.uncertainty.quantiles import QuantileTable
from sgbt.uncertainty.statistics import (
    Entries,
    Estimation,
    HeldOutRows,
    Statistic,
    Total,
    find_cells,
)

# With noise, fewer cells have larger counts.
LOGIT_EDGES, NOISY_LOGIT_EDGES = (
    np.sinh(np.arange(-3.5, 3.51, 0.01)),
    np.sinh(np.arange(-2.6, 2.61, 0.2)),
)
# The maps that are compared. With noise, each further slope of many classes adds sensitivity.
_SLOPES, _SHIFTS, _NOISY_SLOPES = (
    1.025 ** np.arange(-56, 57),
    np.linspace(-1, 1, 81),
    1.3 ** np.array([-1, 1, 2]),
)
_MAX_ROW_GAIN, _MAX_NOISY_ROW_GAIN = 50.0, 3.0
# The strength, in rows, of the prior that the probabilities are already calibrated.
_SLOPE_PRIOR, _SHIFT_PRIOR = 20.0, 30.0
# The standard deviations of noise that a map's gain, and a cell's count, must exceed.
_GAIN_STDDEVS, _CELL_STDDEVS = 1.5, 3.0
# The standard deviations of noise that are added to the count of rows below a threshold.
_NOISE_MARGIN = 1.0


@dataclass(frozen=True, kw_only=True, eq=False)
class ClassHistogram(Statistic):
    """Counts by class and by the logit of its probability, after ``slope`` multiplies the raw one.

    With ``has_other_rows``, each class has a second channel for the rows of all other classes.
    """

    n_classes: int
    edges: Array
    slope: float = 1.0
    has_other_rows: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return 1 + self.has_other_rows, self.n_classes, len(self.edges) + 1

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def max_row_norm(self) -> float:
        return self.n_classes**0.5 if self.has_other_rows else 1.0

    def compute_entries(self, rows: HeldOutRows) -> Entries:
        logits, y = logit(rows.loss.predict(self.slope * rows.raw).T), rows.y.astype(np.intp)
        classes = np.arange(self.n_classes)[:, None] if self.has_other_rows else y[None]
        cells = find_cells(self.edges, np.take_along_axis(logits, classes, axis=0))
        return Entries(np.ravel_multi_index((classes != y, classes, cells), self.shape))


@dataclass(frozen=True, kw_only=True, eq=False)
class SlopeLikelihoods(Statistic):
    """The change of the softmax's log likelihood under each of ``slopes``, of a bounded norm."""

    uses_class_weights = True

    slopes: Array
    max_norm: float

    @property
    def size(self) -> int:
        return len(self.slopes)

    @property
    def max_row_norm(self) -> float:
        return self.max_norm

    def compute_entries(self, rows: HeldOutRows) -> Entries:
        reference, *values = (
            log_softmax(slope * rows.raw, axis=0)[rows.y, np.arange(len(rows.y))]
            for slope in [1, *self.slopes]
        )
        gains = np.nan_to_num(np.array(values) - reference)
        norms = np.linalg.norm(gains, axis=0).clip(self.max_norm)
        return Entries(np.arange(self.size)[:, None], gains * (self.max_norm / norms))


class ClassCalibration(NamedTuple):
    """The map of the raw predictions, and the tables of the true classes' mapped probabilities."""

    slope: float
    shift: float
    tables: SlotTables


def get_cell_centers(edges: Array) -> Array:
    return np.concatenate([edges[:1], (edges[1:] + edges[:-1]) / 2, edges[-1:]])


def compute_mean_auc(histogram: Array) -> float:
    """Return the classes' mean area under the ROC curve, given a `ClassHistogram` with other rows.

    It is NaN unless some class has rows both in it and outside it.
    """
    positives, negatives = histogram.astype(float)
    pairs = (positives * (negatives.cumsum(axis=1) - negatives / 2)).sum(axis=1)
    n_pairs = positives.sum(axis=1).clip(0) * negatives.sum(axis=1).clip(0)
    areas = (pairs[n_pairs > 0] / n_pairs[n_pairs > 0]).clip(0, 1)
    return float(areas.mean()) if len(areas) else np.nan


def _fit_logit_map(
    total: Total, edges: Array, class_weights: Array, slopes: Array
) -> tuple[float, float]:
    """Return the slope and shift for two classes. The edges must be symmetric about 0."""
    counts, logits = total.sums.reshape(2, -1), get_cell_centers(edges)
    counts = np.array([counts[0, ::-1], counts[1]])
    is_used = counts.sum(axis=0) > _CELL_STDDEVS * total.noise_stddev
    counts, logits, signs = counts[:, is_used], logits[is_used], np.array([[-1], [1]])
    weights = class_weights[:, None] / class_weights.max()
    best = 0.0, 1.0, 0.0
    for slope in slopes:
        mapped = slope * logits + _SHIFTS[:, None, None]
        changes = weights * (log_expit(signs * mapped) - log_expit(signs * logits))
        gains = (changes * counts).sum(axis=(1, 2))
        gains -= _GAIN_STDDEVS * total.noise_stddev * np.linalg.norm(changes, axis=(1, 2))
        gains -= (_SLOPE_PRIOR * np.log(slope) ** 2 + _SHIFT_PRIOR * _SHIFTS**2) / 2
        best = max(best, (gains.max(), float(slope), float(_SHIFTS[gains.argmax()])))
    return best[1:]


def _tabulate_cells(
    counts: Array, probabilities: Array, noise_stddev: float
) -> QuantileTable | None:
    """Return conformal quantiles, given the lowest of the ``probabilities`` in each cell."""
    margins = _NOISE_MARGIN * noise_stddev * np.sqrt(np.arange(1, len(counts) + 1))
    n_rows = counts.sum()
    if n_rows <= 2 * margins[-1] or n_rows < 1:
        return None
    if noise_stddev:
        # The mean of a lower and an upper monotone envelope has little bias.
        cumulative = counts.cumsum()
        cumulative = (
            np.maximum.accumulate(cumulative) + np.minimum.accumulate(cumulative[::-1])[::-1]
        )
        ranks = (cumulative / 2).clip(0) + margins
        values = np.append(probabilities[1:], 1)
    else:
        # All rows of a cell may be tied, so the quantile does not rise within it.
        ends, is_used = counts.cumsum(), counts > 0
        ranks = np.column_stack([np.minimum(ends - counts + 1, ends), ends])[is_used].ravel()
        values = probabilities[is_used].repeat(2)
    return QuantileTable((ranks / (n_rows + 1)).clip(1e-9, 1 - 1e-9), values, float(n_rows))


def estimate_class_calibration(
    loss: Loss, class_weights: Array | None, has_offset: bool, is_noisy: bool
) -> Estimation[ClassCalibration | None]:
    """Return None if there are no held-out rows. Two classes take one statistic, and more two."""
    n_classes, slope, shift = max(2, loss.n_outputs), 1.0, 0.0
    if n_classes > 2:
        slopes = _NOISY_SLOPES if is_noisy else _SLOPES[::2]
        max_norm = _MAX_NOISY_ROW_GAIN if is_noisy else _MAX_ROW_GAIN * len(slopes) ** 0.5
        total = yield SlopeLikelihoods(slopes=slopes, max_norm=max_norm)
        gains = (
            total.sums - _GAIN_STDDEVS * total.noise_stddev - _SLOPE_PRIOR * np.log(slopes) ** 2 / 2
        )
        slope = float(slopes[gains.argmax()]) if gains.max() > 0 else 1.0
    edges = NOISY_LOGIT_EDGES if is_noisy else LOGIT_EDGES
    total = yield ClassHistogram(n_classes=n_classes, edges=edges, slope=slope)
    counts, logits = total.sums.reshape(n_classes, -1), np.append(-np.inf, edges)
    if not counts.any():
        return None
    probabilities = np.tile(expit(logits), (n_classes, 1))
    if n_classes == 2:
        # A slope would also multiply the offset, whose coefficient must stay 1.
        weights = np.ones(2) if class_weights is None else class_weights
        slope, shift = _fit_logit_map(total, edges, weights, np.ones(1) if has_offset else _SLOPES)
        probabilities = expit(slope * logits + shift * np.array([[-1], [1]]))
    tables = [
        _tabulate_cells(*pair, total.noise_stddev)
        for pair in zip(counts, probabilities, strict=True)
    ]
    order = np.argsort(probabilities, axis=None, kind="stable")
    overall = _tabulate_cells(
        counts.ravel()[order], probabilities.ravel()[order], total.noise_stddev
    )
    # Without a usable count, every class is in every set.
    overall = overall or QuantileTable(np.array([1e-9, 1 - 1e-9]), np.zeros(2), 1e9)
    return ClassCalibration(slope, shift * loss.get_link().unit, (overall, *tables))
