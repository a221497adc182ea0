"""Diagnostic plots of an estimator's uncertainty estimates."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any, Literal, Self

import numpy as np
from scipy.stats import binom
from sklearn.base import is_classifier

from sgbt._utils.arrays import Array
from sgbt._utils.imports import import_extra
from sgbt.data.labels import find_distinct_labels
from sgbt.data.validation import check_numeric_vector, check_vector
from sgbt.estimators.unwrapping import unwrap
from sgbt.metrics import compute_coverage_mask
from sgbt.plotting.display import Display, draw_legend
from sgbt.uncertainty.quantiles import NotCalibratedError

# More intervals than this overlap at the default figure size.
_MAX_INTERVALS = 300
# More groups or periods than these overlap too. A period's coverage needs enough rows.
_MAX_GROUPS, _MAX_PERIODS, _MIN_PERIOD_ROWS = 30, 24, 50
# Half-width of a 95% normal interval, in standard errors.
_Z_95 = 1.96
# The rejection curve keeps at least 1 / this of the samples, as the error of fewer is noisy.
_MIN_RETAINED_DIVISOR = 10


def _unwrap_estimator(model: Any, X: Any) -> tuple[Any, Any]:
    """Return the final estimator of ``model``, whose targets must be observed, and its input."""
    estimator, X = unwrap(model, X)
    if estimator.model_.loss.is_censored:
        raise ValueError(
            "This plot does not support the censored durations of loss='aft'. Use "
            "SurvivalCurveDisplay."
        )
    return estimator, X


def _check_estimator(estimator: Any, method: str) -> None:
    """Raise an error unless ``estimator`` has ``method`` and a single target."""
    if not hasattr(estimator, method):
        raise TypeError(
            f"This plot requires {method}, which {type(estimator).__name__} does not have."
        )
    if (n_targets := estimator.model_.loss.n_targets) > 1:
        raise ValueError(
            f"This plot does not support several targets, and the model has {n_targets}. "
            "CoverageDisplay supports them."
        )


def _compute_coverage_mask(estimator: Any, X: Any, y: Any, level: float) -> Array:
    """Return whether each prediction set or interval contains ``y``, in the shape of ``y``."""
    if is_classifier(estimator):
        return compute_coverage_mask(y, estimator.predict_set(X, level), labels=estimator.classes_)
    return compute_coverage_mask(y, estimator.predict_interval(X, level))


def _assign_periods(time: Any, n_rows: int) -> tuple[Array, Array]:
    """Return the median time of each period, and each row's period. Equal times share a period."""
    times = check_vector(time, n_rows, "time")
    if times.dtype.kind not in "iufM" and not all(isinstance(item, date) for item in times):
        raise ValueError(f"time must contain numbers or dates, got {times[0]!r}. Convert it.")
    sorted_times = np.sort(times)
    n_periods = np.clip(n_rows // _MIN_PERIOD_ROWS, 2, _MAX_PERIODS)
    indices = np.unique(
        sorted_times.searchsorted(times) * n_periods // n_rows, return_inverse=True
    )[1]
    counts = np.bincount(indices)
    return sorted_times[counts.cumsum() - counts // 2 - 1], indices


@dataclass(kw_only=True, eq=False)
class IntervalDisplay(Display):
    """Prediction intervals and the observed values, for rows in order of their prediction."""

    y: Array
    prediction: Array
    interval: Array
    confidence_level: float

    @classmethod
    def from_estimator(
        cls, estimator: Any, X: Any, y: Any, *, confidence_level: float = 0.9, ax: Any = None
    ) -> Self:
        """Plot a fitted regressor's intervals for held-out rows ``X`` with the targets ``y``."""
        estimator, X = _unwrap_estimator(estimator, X)
        _check_estimator(estimator, "predict_interval")
        interval = estimator.predict_interval(X, confidence_level)
        y = check_numeric_vector(y, len(interval), "y")
        return cls(
            y=y,
            prediction=estimator.predict(X),
            interval=interval,
            confidence_level=confidence_level,
        ).plot(ax)

    def _draw_axes(self, ax: Any) -> None:
        is_inside = (self.interval[:, 0] <= self.y) & (self.y <= self.interval[:, 1])
        plotted_indices = np.argsort(self.prediction)[:: -(-len(self.y) // _MAX_INTERVALS)]
        x_positions, y, is_covered = (
            np.arange(len(plotted_indices)),
            self.y[plotted_indices],
            is_inside[plotted_indices],
        )
        ax.vlines(
            x_positions,
            *self.interval[plotted_indices].T,
            alpha=0.35,
            label=f"{100 * self.confidence_level:g}% interval",
        )
        ax.plot(x_positions, self.prediction[plotted_indices], color="C0", label="prediction")
        ax.scatter(
            x_positions[is_covered],
            y[is_covered],
            s=8,
            color="0.25",
            label=f"inside ({is_inside.mean():.0%})",
        )
        ax.scatter(
            x_positions[~is_covered], y[~is_covered], s=18, color="C3", marker="x", label="outside"
        )
        sample_label = (
            f"{len(plotted_indices)} of {len(self.y):,} rows"
            if len(plotted_indices) < len(self.y)
            else "Rows"
        )
        ax.set(xlabel=f"{sample_label}, in order of prediction", ylabel="Target")
        ax.legend()


@dataclass(kw_only=True, eq=False)
class CoverageDisplay(Display):
    """The empirical coverage of intervals or sets, by confidence level, class, group or time.

    ``coverage`` is that of all rows, shape (n_levels,). With groups or times, ``subset_coverage``
    has the shape (n_levels, n_subsets). ``subset_labels`` has each group's label or each period's
    median time, and ``subset_sizes`` its number of rows.
    """

    levels: Array
    coverage: Array
    n_rows: int
    name: str = "observed"
    subset_kind: Literal["group", "time"] | None = None
    subset_labels: Array = field(default_factory=lambda: np.empty(0))
    subset_sizes: Array = field(default_factory=lambda: np.empty(0))
    subset_coverage: Array = field(default_factory=lambda: np.empty((0, 0)))

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: Any,
        *,
        levels: Sequence[float] | None = None,
        groups: Any = None,
        time: Any = None,
        name: str = "observed",
        ax: Any = None,
    ) -> Self:
        """Plot the coverage of held-out rows.

        Parameters
        ----------
        estimator : estimator
            A fitted sgbt estimator, or pipelines and searches that end in one.
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Their target. The coverage of several targets is averaged.
        levels : list of float, default=None
            The confidence levels. The default is every level that is calibrated or, with
            ``groups`` or ``time``, 0.9.
        groups : array-like of shape (n_samples,), default=None
            Labels by which to split the rows. ``groups=y`` shows each class. The 30 largest groups
            are drawn.
        time : array-like of shape (n_samples,), default=None
            Numbers or dates, by which to split the rows into periods of about equal size.
        name : str, default="observed"
            The label in the legend.
        ax : matplotlib Axes, default=None
            The axes to draw on. If None, a new figure is created.

        Returns
        -------
        CoverageDisplay
            The display.
        """
        estimator, X = _unwrap_estimator(estimator, X)
        if levels is None and not (groups is None and time is None):
            levels = [0.9]
        coverage_masks = {
            level: _compute_coverage_mask(estimator, X, y, level)
            for level in ([0.5] if levels is None else levels)
        }
        for level in (0.6, 0.7, 0.8, 0.9, 0.95, 0.99) if levels is None else ():
            with suppress(NotCalibratedError):
                coverage_masks[level] = _compute_coverage_mask(estimator, X, y, level)
        return cls._from_masks(coverage_masks, groups, time, name).plot(ax)

    @classmethod
    def from_predictions(
        cls,
        y_true: Any,
        intervals: Any,
        *,
        confidence_level: float = 0.9,
        labels: Any = None,
        groups: Any = None,
        time: Any = None,
        name: str = "observed",
        ax: Any = None,
    ) -> Self:
        """Plot the coverage of stored predictions, such as those between calibration updates.

        The first four parameters are those of `sgbt.metrics.coverage_score`, and the others are
        those of `from_estimator`.
        """
        is_covered = compute_coverage_mask(y_true, intervals, confidence_level, labels)
        return cls._from_masks({confidence_level: is_covered}, groups, time, name).plot(ax)

    @classmethod
    def _from_masks(cls, masks: dict[float, Array], groups: Any, time: Any, name: str) -> Self:
        is_covered = np.array([mask.reshape(len(mask), -1).mean(axis=1) for mask in masks.values()])
        levels, n_rows = np.array(list(masks)), is_covered.shape[1]
        display = cls(levels=levels, coverage=is_covered.mean(axis=1), n_rows=n_rows, name=name)
        if groups is not None and time is not None:
            raise ValueError("groups and time both split the rows. Pass only one of them.")
        if groups is not None:
            labels, indices = find_distinct_labels(check_vector(groups, n_rows, "groups"), "groups")
        elif time is not None:
            labels, indices = _assign_periods(time, n_rows)
        else:
            return display
        sizes = np.bincount(indices)
        return replace(
            display,
            subset_kind="group" if time is None else "time",
            subset_labels=labels,
            subset_sizes=sizes,
            subset_coverage=np.array([np.bincount(indices, mask) for mask in is_covered]) / sizes,
        )

    def _draw_axes(self, ax: Any) -> None:
        if self.subset_kind is None:
            self._draw_levels(ax)
        else:
            self._draw_subsets(ax)
        draw_legend(ax)

    def _draw_subsets(self, ax: Any) -> None:
        indices, positions = np.arange(len(self.subset_sizes)), self.subset_labels
        if self.subset_kind == "group":
            indices = np.sort(np.argsort(-self.subset_sizes, kind="stable")[:_MAX_GROUPS])
            positions = -np.arange(len(indices))
            ax.use_sticky_edges = False
        sizes = self.subset_sizes[indices]
        band_style = {"color": "0.88", "label": "sampling error", "zorder": 0}
        line_style = {"color": "0.4", "label": "nominal", "linestyle": "--", "zorder": 1}
        for level, coverage in zip(self.levels, self.subset_coverage[:, indices], strict=True):
            # A normal approximation is inexact for a rare class.
            low, high = np.array(binom.interval(0.95, sizes, level)) / sizes
            label = f"{self.name} at {100 * level:g}%"
            if self.subset_kind == "group":
                ax.barh(positions, high - low, left=low, **band_style)
                ax.axvline(level, **line_style)
                ax.plot(coverage, positions, "o", label=label)
            else:
                ax.fill_between(positions, low, high, **band_style)
                ax.axhline(level, **line_style)
                ax.plot(positions, coverage, "o-", label=label)
        if self.subset_kind == "time":
            ax.set(xlabel="Time", ylabel="Empirical coverage")
            if positions.dtype.kind in "MO":
                dates = import_extra("matplotlib.dates", "plot")
                ax.xaxis.set_major_formatter(
                    dates.ConciseDateFormatter(ax.xaxis.get_major_locator())
                )
            return
        names = map("{} (n = {:,})".format, self.subset_labels[indices], sizes, strict=True)
        ax.set_yticks(positions, list(names), parse_math=False)
        ax.set(xlabel="Empirical coverage")
        if len(sizes) < len(self.subset_sizes):
            ax.set(ylabel=f"The {len(sizes)} largest of {len(self.subset_sizes):,} groups")

    def _draw_levels(self, ax: Any) -> None:
        nominal_levels = np.linspace(self.levels.min(), 1, 100)
        margin = _Z_95 * np.sqrt(nominal_levels * (1 - nominal_levels) / self.n_rows)
        ax.fill_between(
            nominal_levels,
            nominal_levels - margin,
            (nominal_levels + margin).clip(max=1),
            color="0.88",
            label=f"sampling error of {self.n_rows:,} rows",
        )
        ax.plot(nominal_levels, nominal_levels, "--", color="0.4", label="nominal")
        ax.plot(self.levels, self.coverage, "o-", label=self.name)
        ax.set(xlabel="Confidence level", ylabel="Empirical coverage")


@dataclass(kw_only=True, eq=False)
class RejectionDisplay(Display):
    """The error on the retained rows against the fraction rejected as most uncertain."""

    rejected_share: Array
    errors: dict[str, Array]
    error_name: str

    @classmethod
    def from_estimator(cls, estimator: Any, X: Any, y: Any, *, ax: Any = None) -> Self:
        """Plot the error on held-out rows, rejected by total and by knowledge uncertainty."""
        estimator, X = _unwrap_estimator(estimator, X)
        _check_estimator(estimator, "predict_uncertainty")
        uncertainty, prediction = estimator.predict_uncertainty(X), estimator.predict(X)
        if is_classifier(estimator):
            name, power = "Error rate", 1.0
            losses = 1.0 * (prediction != check_vector(y, len(prediction), "y"))
        else:
            name, power = "RMSE", 0.5
            losses = (prediction - check_numeric_vector(y, len(prediction), "y")) ** 2
        n_retained = np.arange(len(losses), len(losses) // _MIN_RETAINED_DIVISOR, -1)
        sort_keys = {
            "by total uncertainty": uncertainty.total,
            "by knowledge uncertainty": uncertainty.knowledge,
            "by the true error": losses,
        }
        errors = {
            label: (losses[np.argsort(key)].cumsum()[n_retained - 1] / n_retained) ** power
            for label, key in sort_keys.items()
        }
        return cls(
            rejected_share=1 - n_retained / len(losses), errors=errors, error_name=name
        ).plot(ax)

    def _draw_axes(self, ax: Any) -> None:
        for label, errors in self.errors.items():
            ax.plot(self.rejected_share, errors, label=label)
        ax.axhline(
            next(iter(self.errors.values()))[0], linestyle="--", color="0.4", label="at random"
        )
        ax.set(xlabel="Fraction of rows rejected", ylabel=f"{self.error_name} on retained rows")
        ax.legend()
