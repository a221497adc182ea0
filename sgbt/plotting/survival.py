"""A plot of predicted survival curves and the Kaplan-Meier estimates of the same rows."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import stats

from sgbt._utils.arrays import Array
from sgbt.data.durations import read_bounds
from sgbt.data.labels import find_distinct_labels
from sgbt.data.validation import check_numeric_vector, check_vector
from sgbt.estimators.unwrapping import predict_distribution
from sgbt.plotting.display import Display, draw_legend

# The length of Matplotlib's default colour cycle.
_MAX_CURVES = 10
_N_TIMES = 100
# Without observed durations, the time axis ends at this quantile of the median row.
_LAST_TIME_LEVEL = 0.9


def _read_right_censored(y: Any, n_rows: int) -> Array:
    bounds = read_bounds(y, n_rows, "y")
    if (is_interval := (bounds[:, 0] < bounds[:, 1]) & (bounds[:, 1] < np.inf)).any():
        raise ValueError(
            f"The Kaplan-Meier estimate needs observed or right-censored durations, but row "
            f"{is_interval.argmax()} of y is left- or interval-censored. Omit y."
        )
    return bounds


def _estimate_kaplan_meier(bounds: Array) -> Array:
    """Return times and the survival probability from each of them on, shape (2, n_times)."""
    sample = stats.CensoredData.right_censored(bounds[:, 0], bounds[:, 1] == np.inf)
    survival = stats.ecdf(sample).sf
    return np.stack([np.append(0, survival.quantiles), np.append(1, survival.probabilities)])


def _assign_curves(groups: Any, n_rows: int, has_durations: bool) -> tuple[list[str], Array]:
    """Return the name of each curve, and each row's curve index."""
    if groups is None and has_durations:
        return ["all rows"], np.zeros(n_rows, dtype=np.intp)
    if groups is None:
        labels, indices = np.array([f"row {index}" for index in range(n_rows)]), np.arange(n_rows)
    else:
        labels, indices = find_distinct_labels(check_vector(groups, n_rows, "groups"), "groups")
    if len(labels) > _MAX_CURVES:
        raise ValueError(
            f"The plot holds at most {_MAX_CURVES} curves, got {len(labels):,}. Pass fewer rows, "
            f"or groups with at most {_MAX_CURVES} labels."
        )
    return list(map(str, labels)), indices


@dataclass(kw_only=True, eq=False)
class SurvivalCurveDisplay(Display):
    """The predicted probability that a duration exceeds each time, for rows or groups of rows.

    ``survival`` has the shape (n_curves, n_times). With observed durations, ``kaplan_meier`` has an
    array of times and probabilities, of shape (2, n_steps), for each of the ``names``.
    """

    times: Array
    survival: Array
    names: list[str]
    kaplan_meier: list[Array]

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: Any = None,
        *,
        groups: Any = None,
        times: Any = None,
        ax: Any = None,
    ) -> Self:
        """Plot the mean survival curve of each group of rows.

        Parameters
        ----------
        estimator : estimator
            A fitted regressor, usually with ``loss="aft"``, or pipelines and searches that end in
            one.
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.
        y : array-like of shape (n_samples, 2) or structured array, default=None
            Their observed or right-censored durations, whose Kaplan-Meier estimate is drawn for
            each group.
        groups : array-like of shape (n_samples,), default=None
            At most 10 distinct labels. By default, all rows are one group if ``y`` is passed, and
            otherwise each row has its own curve.
        times : array-like of shape (n_times,), default=None
            The times at which to evaluate the curves. By default they range from 0 to the last time
            in ``y``, or else to the 90% quantile of a typical row.
        ax : matplotlib Axes, default=None
            The axes to draw on. If None, a new figure is created.

        Returns
        -------
        SurvivalCurveDisplay
            The display.
        """
        distribution = predict_distribution(estimator, X)
        return cls.from_predictions(y, distribution, groups=groups, times=times, ax=ax)

    @classmethod
    def from_predictions(
        cls,
        y_true: Any,
        distribution: Any,
        *,
        groups: Any = None,
        times: Any = None,
        ax: Any = None,
    ) -> Self:
        """Plot the result of ``predict_distribution``, or a SciPy distribution for each row.

        ``y_true``, which can be None, and the other parameters are those of `from_estimator`.
        """
        if not hasattr(distribution, "ccdf"):
            raise TypeError(
                f"distribution must have a ccdf method, got a {type(distribution).__name__}. Pass "
                "the result of predict_distribution."
            )
        last_times = np.atleast_1d(distribution.icdf(_LAST_TIME_LEVEL))
        if last_times.ndim > 1:
            raise ValueError(
                f"This plot does not support several targets, got {last_times.shape[1]}. Pass one "
                "of distribution.split_targets() to from_predictions."
            )
        names, indices = _assign_curves(groups, len(last_times), y_true is not None)
        last_time, kaplan_meier = np.median(last_times), []
        if y_true is not None:
            bounds = _read_right_censored(y_true, len(last_times))
            last_time = bounds[:, 0].max()
            kaplan_meier = [_estimate_kaplan_meier(bounds[indices == i]) for i in range(len(names))]
        if times is None:
            times = np.linspace(0, last_time, _N_TIMES)
        if np.size(times) < 2:
            raise ValueError(f"times must have at least 2 values, got {times!r}.")
        times = np.sort(check_numeric_vector(times, np.size(times), "times"))
        sums = [np.bincount(indices, np.atleast_1d(distribution.ccdf(time))) for time in times]
        survival = np.transpose(sums / np.bincount(indices))
        return cls(times=times, survival=survival, names=names, kaplan_meier=kaplan_meier).plot(ax)

    def _draw_axes(self, ax: Any) -> None:
        lines = ax.plot(self.times, self.survival.T)
        for line, name in zip(lines, self.names, strict=True):
            line.set_label(name)
        for line, steps in zip(lines, self.kaplan_meier, strict=False):
            ax.step(*steps, "--", where="post", color=line.get_color(), linewidth=1)
        if self.kaplan_meier:
            ax.plot([], [], "--", color="0.4", linewidth=1, label="Kaplan-Meier")
        ax.set(xlabel="Time", ylabel="Survival probability", ylim=(0, 1.02))
        ax.set_xlim(self.times[0], self.times[-1])
        draw_legend(ax, lines)
