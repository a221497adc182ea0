"""Evaluate a fitted model and its calibration, as a statistic that sums over the clients' rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import expit

from sgbt._utils.arrays import Array
from sgbt.data.table import RowSubset
from sgbt.losses.concordance import compute_concordance
from sgbt.serialization import model_schema
from sgbt.serialization.conversion import unpack_record
from sgbt.serialization.encoding import decode_struct
from sgbt.uncertainty.calibration import CalibratedModel, Calibration
from sgbt.uncertainty.class_statistics import ClassHistogram, compute_mean_auc, get_cell_centers
from sgbt.uncertainty.statistics import Entries, HeldOutRows, Statistic, find_cells

# The weight, two metrics of the loss, the coverage, and the size of the interval or set.
_N_MEANS = 5
_N_CALIBRATION_BINS = 10


@dataclass(frozen=True, kw_only=True, eq=False)
class Evaluation(Statistic):
    """Sums of metrics in [0, 1], followed by a histogram for a ranking metric if there is one.

    Each metric is in multiples of its entry of ``limits``, and is clipped to 1. ``edges`` are of
    logits if there are classes, and of durations if the loss is censored.
    """

    calibration: dict[str, Any] | None  # As in a model file. None leaves the coverage out.
    confidence_level: float
    limits: Array
    edges: Array
    n_classes: int

    @cached_property
    def model_calibration(self) -> Calibration | None:
        if self.calibration is None:
            return None
        return unpack_record(decode_struct(self.calibration, model_schema.Calibration))

    @cached_property
    def _histogram(self) -> ClassHistogram:
        return ClassHistogram(n_classes=self.n_classes, edges=self.edges, has_other_rows=True)

    @property
    def _duration_shape(self) -> tuple[int, int, int]:
        return 2, len(self.edges) + 1, len(self.edges) + 1

    @property
    def size(self) -> int:
        n_cells = int(np.prod(self._duration_shape)) * (len(self.edges) > 0)
        return _N_MEANS + (self._histogram.size if self.n_classes else n_cells)

    @property
    def max_row_norm(self) -> float:
        return (_N_MEANS + max(self.n_classes, len(self.edges) > 0)) ** 0.5

    def _compute_coverage(self, rows: HeldOutRows) -> Array:
        """Return each row's coverage, and the size of its interval or set."""
        if (calibration := self.model_calibration) is None:
            return np.zeros((2, len(rows.y)))
        model, table = rows.source.model, RowSubset(rows.source.table, rows.source.indices)
        calibrated, level = CalibratedModel(model, calibration, 1), self.confidence_level
        if self.n_classes:
            sets = calibrated.predict_sets(table, level, class_conditional=True)
            return np.array([sets[np.arange(len(sets)), rows.y], sets.sum(axis=1)])
        distribution = calibrated.predict_distribution(table, rows.raw)
        low, high = distribution.interval(level).T
        lower, upper = (rows.y, rows.y) if rows.y.ndim == 1 else rows.y.T
        coverage = 1.0 * ((low <= lower) & (upper <= high))
        if rows.loss.is_censored:
            # A censored row counts with its probability of being covered, given its bounds.
            ends = distribution.cdf([lower, upper, low.clip(lower, upper), high.clip(lower, upper)])
            probability = (ends[3] - ends[2]) / (ends[1] - ends[0])
            coverage = np.where(ends[1] > ends[0], probability, coverage)
        return np.array([coverage, high - low])

    def compute_entries(self, rows: HeldOutRows) -> Entries:
        metrics = [*rows.loss.compute_metrics(rows.y, rows.raw), *self._compute_coverage(rows)]
        values = np.vstack([np.ones(len(rows.y)), (metrics / self.limits[:, None]).clip(0, 1)])
        cells = np.empty((0, len(rows.y)), dtype=np.intp)
        if self.n_classes:
            cells = self._histogram.compute_entries(rows).cells
        elif len(self.edges):
            [durations] = rows.loss.summarize_target(rows.y, None)
            bins = find_cells(self.edges, np.array([abs(durations), rows.loss.predict(rows.raw)]))
            is_censored = rows.y[:, 1] == np.inf
            cells = np.ravel_multi_index((is_censored, *bins), self._duration_shape)[None]
        mean_cells = np.arange(_N_MEANS)[:, None].repeat(len(rows.y), axis=1)
        return Entries(
            np.vstack([mean_cells, _N_MEANS + cells]), np.vstack([values, np.ones(cells.shape)])
        )

    def summarize_total(self, total: Array) -> dict[str, float]:
        n_rows, histogram = max(float(total[0]), 0.0), total[_N_MEANS:]
        means = ((total[1:_N_MEANS] / (n_rows or np.nan)).clip(0, 1) * self.limits).tolist()
        names = ["mae", "mse", "coverage", "mean_interval_width"]
        if self.n_classes:
            names = ["accuracy", "log_loss", "coverage", "mean_set_size"]
        n_names = 2 if self.calibration is None else 4
        results = {"n_rows": n_rows} | dict(zip(names[:n_names], means, strict=False))
        if self.n_classes:
            positives, negatives = counts = histogram.reshape(self._histogram.shape)
            probabilities = expit(get_cell_centers(self.edges))
            bins = (probabilities * _N_CALIBRATION_BINS).astype(np.intp)
            errors = positives - probabilities * (positives + negatives)
            error = np.abs([np.bincount(bins, values) for values in errors]).sum() / self.n_classes
            results["roc_auc"] = compute_mean_auc(counts)
            results["calibration_error"] = float(error / (n_rows or np.nan))
        elif len(self.edges):
            is_censored, times, predictions = np.indices(self._duration_shape).reshape(3, -1)
            bounds = np.column_stack([times + 1, np.where(is_censored, np.inf, times + 1)])
            try:
                concordance = compute_concordance(bounds, predictions, histogram)
            except ValueError:
                concordance = np.nan
            results["concordance"] = float(np.clip(concordance, 0, 1))
        return results


def summarize_evaluations(
    evaluations: Sequence[Evaluation], totals: Sequence[Array]
) -> dict[str, Any]:
    """Return each metric as a number or, with several targets, as a list of them.

    A metric that the rows do not define is None.
    """
    parts = list(map(Evaluation.summarize_total, evaluations, totals, strict=True))
    results = {
        name: [None if np.isnan(part[name]) else part[name] for part in parts] for name in parts[0]
    }
    return {name: values if len(parts) > 1 else values[0] for name, values in results.items()}
