"""Scores of predictive distributions, intervals, sets and durations, and scikit-learn scorers.

With several targets, ``y_true`` has the shape (n_samples, n_targets), a prediction has a target
axis after its row axis, and the score is the mean over the targets.
"""

from typing import Any, Self

import numpy as np
from scipy.special import ndtr
from sklearn.base import is_classifier
from sklearn.metrics import make_scorer

from sgbt._utils import constraints
from sgbt._utils.arrays import Array, split_into_chunks
from sgbt.data.durations import read_bounds
from sgbt.data.labels import find_class_indices, find_distinct_labels
from sgbt.data.validation import (
    check_numeric_vector,
    check_vector,
    check_weights,
    read_numeric_target,
    split_target_columns,
)
from sgbt.estimators.unwrapping import predict_distribution
from sgbt.losses.concordance import compute_concordance
from sgbt.uncertainty.distribution import CONFIDENCE_LEVEL

__all__ = ["concordance_score", "coverage_score", "get_scorer", "mean_crps", "mean_interval_score"]

# The CRPS is integrated between these levels, which omit tails of probability 1e-9.
_CRPS_LEVELS = ndtr(np.sinh(np.linspace(-2.5, 2.5, 121)))
# Each segment between them is bisected this many times, to locate a jump between point masses.
_N_BISECTIONS = 8
# One call of ``icdf`` computes at most this many quantiles, or two for each row if that is more.
_MAX_QUANTILES = 2**16


def _count_rows(y_true: Any) -> int:
    if not (shape := np.shape(y_true)) or not shape[0]:
        raise ValueError(f"y_true must be a non-empty vector, got the shape {shape}.")
    return shape[0]


def _average_rows(values: Array, sample_weight: Any) -> float:
    values = values.reshape(len(values), -1).mean(axis=1)
    weight = check_weights(sample_weight, len(values), "sample_weight")
    if weight is None:
        return float(values.mean())
    # A row of zero weight is ignored even if its value is infinite.
    return float(np.average(values[weight > 0], weights=weight[weight > 0]))


def _is_censored(y_true: Any, prediction_shape: tuple[int, ...]) -> bool:
    """Return whether ``y_true`` is structured, or has two columns for a single target."""
    is_structured = bool(getattr(getattr(y_true, "dtype", None), "names", None))
    return is_structured or (len(prediction_shape) < 2 and len(split_target_columns(y_true)) == 2)


def _read_targets(y_true: Any, prediction_shape: tuple[int, ...]) -> Array:
    """Return ``y_true`` in the shape (n_rows,) or (n_rows, n_targets)."""
    if _is_censored(y_true, prediction_shape):
        raise ValueError(
            "y_true must be a 1d array for a prediction of one target. Censored durations support "
            "only concordance_score and the scorer 'neg_log_likelihood'."
        )
    return read_numeric_target(y_true, _count_rows(y_true), "y_true")


def _read_distribution_targets(y_true: Any, distribution: Any) -> Array:
    """Return the targets, after checking that ``distribution`` has their shape."""
    if not hasattr(distribution, "icdf"):
        raise TypeError(
            f"distribution must have an icdf method, got a {type(distribution).__name__}. Pass the "
            "result of predict_distribution, or a SciPy distribution such as scipy.stats.Normal."
        )
    medians = np.asarray(distribution.icdf(0.5))
    y = _read_targets(y_true, medians.shape)
    if medians.shape not in ((), y.shape):
        raise ValueError(
            f"The distribution has the shape {medians.shape}, but y_true has the shape {y.shape}."
        )
    if np.isnan(medians).any():
        row = np.argwhere(np.isnan(np.atleast_1d(medians)))[0, 0]
        raise ValueError(f"The distribution's median is NaN in row {row}. Check its parameters.")
    return y


def _broadcast_levels(levels: Array, y: Array) -> Array:
    """Return the vector ``levels`` repeated to the shape (n_levels, *y.shape)."""
    return levels.repeat(y.size).reshape(-1, *y.shape)


def _read_intervals(y_true: Any, intervals: Any, confidence_level: float) -> tuple[Array, ...]:
    """Return the targets, and the lower and upper bounds of an array or a distribution."""
    if hasattr(intervals, "icdf"):
        y = _read_distribution_targets(y_true, intervals)
        levels = (1 + confidence_level * np.array([-1, 1])) / 2
        return y, *intervals.icdf(_broadcast_levels(levels, y))
    bounds = np.asarray(intervals)
    y = _read_targets(y_true, bounds.shape[:-1])
    if bounds.shape != (*y.shape, 2) or bounds.dtype == bool:
        raise ValueError(
            f"intervals must be a distribution, or numbers of shape {(*y.shape, 2)}, got the dtype "
            f"{bounds.dtype} and the shape {bounds.shape}."
        )
    low, high = np.moveaxis(bounds.astype(float), -1, 0)
    if not (is_valid := low <= high).all():
        row = np.argwhere(~is_valid)[0, 0]
        raise ValueError(
            f"intervals must have lower <= upper and no NaN, but row {row} is {bounds[row]}."
        )
    return y, low, high


def _encode_targets(y_true: Any, labels: Array) -> Array:
    """Return the index in ``labels`` of each target, or -1 if it is not among them."""
    y = check_vector(y_true, _count_rows(y_true), "y_true")
    distinct, inverse = find_distinct_labels(y, "y_true")
    indices = np.array(find_class_indices(distinct.tolist(), labels.tolist()))
    if (indices < 0).all():
        raise ValueError(f"y_true, such as {y.tolist()[0]!r}, has none of {labels.tolist()}.")
    return indices[inverse]


def _integrate_quantile_loss(y: Array, start: Array, end: Array) -> Array:
    """Apply the trapezoidal rule. Each end has levels and quantiles: (2, n_segments, *y.shape)."""
    losses = [(quantile - y) * ((y < quantile) - level) for level, quantile in (start, end)]
    return ((end[0] - start[0]) * (losses[0] + losses[1]) / 2).sum(axis=0)


def mean_crps(y_true: Any, distribution: Any, *, sample_weight: Any = None) -> float:
    """Compute the mean continuous ranked probability score (CRPS). Lower is better.

    The CRPS is twice the integral of the pinball loss over all quantile levels. It has the unit of
    the target, and is the absolute error if the distribution is a single value. The integral is
    numerical, with a relative error that is typically below 0.1%.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        The observed targets.
    distribution : PredictiveDistribution or SciPy distribution
        Any object with a broadcasting ``icdf``, such as ``scipy.stats.Normal(mu=mu, sigma=sigma)``.
        It has one distribution for each row, or scalar parameters.
    sample_weight : array-like of shape (n_samples,), default=None
        How many times each row counts.

    Returns
    -------
    float
        The weighted mean over the rows.
    """
    y = _read_distribution_targets(y_true, distribution)

    def evaluate_levels(levels: Array) -> Array:
        quantiles = distribution.icdf(levels)
        if not np.isfinite(quantiles).all():
            raise ValueError("The distribution has NaN or infinite quantiles at levels in (0, 1).")
        return np.stack([levels, quantiles])

    integral = np.zeros(y.shape)
    for chunk in split_into_chunks(len(_CRPS_LEVELS) - 1, _MAX_QUANTILES // y.size - 1):
        levels = _CRPS_LEVELS[chunk.start : chunk.stop + 1]
        points = evaluate_levels(_broadcast_levels(levels, y))
        start, end = points[:, :-1], points[:, 1:]
        for _ in range(_N_BISECTIONS):
            middle = evaluate_levels((start[0] + end[0]) / 2)
            # The half in which the quantile rises more is bisected again.
            is_left = middle[1] - start[1] > end[1] - middle[1]
            other_half = np.where(is_left, middle, start), np.where(is_left, end, middle)
            integral += _integrate_quantile_loss(y, *other_half)
            start, end = np.where(is_left, start, middle), np.where(is_left, middle, end)
        integral += _integrate_quantile_loss(y, start, end)
    return _average_rows(2 * integral, sample_weight)


def mean_interval_score(
    y_true: Any, intervals: Any, confidence_level: float = 0.9, *, sample_weight: Any = None
) -> float:
    """Compute the mean interval (Winkler) score. Lower is better.

    A row's score is the interval's width, plus ``2 / (1 - confidence_level)`` times the distance
    by which the target lies outside it.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        The observed targets.
    intervals : array-like of shape (n_samples, 2), or distribution
        The lower and upper bounds, or a distribution as in `mean_crps`.
    confidence_level : float, default=0.9
        The nominal coverage of the intervals, which have equal tails.
    sample_weight : array-like of shape (n_samples,), default=None
        How many times each row counts.

    Returns
    -------
    float
        The weighted mean over the rows.
    """
    CONFIDENCE_LEVEL.check_value("confidence_level", confidence_level)
    y, low, high = _read_intervals(y_true, intervals, confidence_level)
    distances = np.abs(y - y.clip(low, high))
    return _average_rows(high - low + 2 / (1 - confidence_level) * distances, sample_weight)


def compute_coverage_mask(
    y_true: Any, intervals: Any, confidence_level: float = 0.9, labels: Any = None
) -> Array:
    """Return whether each target is covered, in the shape of ``y_true``. See `coverage_score`."""
    CONFIDENCE_LEVEL.check_value("confidence_level", confidence_level)
    n_rows = _count_rows(y_true)
    if labels is None:
        if not hasattr(intervals, "icdf") and np.asarray(intervals).dtype == bool:
            raise ValueError("Boolean prediction sets require labels. Pass labels=model.classes_.")
        y, low, high = _read_intervals(y_true, intervals, confidence_level)
        return (low <= y) & (y <= high)
    sets, labels = np.asarray(intervals), np.fromiter(labels, object)
    if sets.shape != (n_rows, len(labels)) or sets.dtype != bool:
        raise ValueError(
            f"With labels, intervals must be boolean sets of shape ({n_rows}, {len(labels)}), got "
            f"the dtype {sets.dtype} and the shape {sets.shape}."
        )
    indices = _encode_targets(y_true, labels)
    return sets[np.arange(n_rows), indices] & (indices >= 0)


def coverage_score(
    y_true: Any,
    intervals: Any,
    confidence_level: float = 0.9,
    *,
    labels: Any = None,
    sample_weight: Any = None,
) -> float:
    """Compute the fraction of targets that lie in their closed interval or their prediction set.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        The observed targets. A class that is not in ``labels`` is not covered.
    intervals : array-like of shape (n_samples, 2) or (n_samples, n_classes), or distribution
        The lower and upper bounds, the boolean result of ``predict_set``, or a distribution as in
        `mean_crps`.
    confidence_level : float, default=0.9
        The nominal coverage of the intervals that are taken from a distribution.
    labels : array-like of shape (n_classes,), default=None
        The class of each column of the sets, that is ``classes_``. Required for sets.
    sample_weight : array-like of shape (n_samples,), default=None
        How many times each row counts.

    Returns
    -------
    float
        The weighted fraction.
    """
    is_covered = compute_coverage_mask(y_true, intervals, confidence_level, labels)
    return _average_rows(is_covered, sample_weight)


def concordance_score(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> float:
    """Compute Harrell's concordance index. Higher is better, and 0.5 is a random order.

    It is the fraction of the pairs of known order that the predictions order correctly. A tie in
    the predictions counts as a half.

    Parameters
    ----------
    y_true : array-like of shape (n_samples, 2), or structured array
        The censored durations, as for ``loss="aft"``.
    y_pred : array-like of shape (n_samples,)
        The predicted durations. Negate a risk score, which is higher for a shorter duration.
    sample_weight : array-like of shape (n_samples,), default=None
        How many times each row counts.

    Returns
    -------
    float
        The weighted fraction.
    """
    n_rows = _count_rows(y_true)
    weight = check_weights(sample_weight, n_rows, "sample_weight")
    return compute_concordance(
        read_bounds(y_true, n_rows, "y_true"),
        check_numeric_vector(y_pred, n_rows, "y_pred"),
        np.ones(n_rows) if weight is None else weight,
    )


def _compute_censored_log_likelihoods(bounds: Array, distribution: Any) -> Array:
    lower, upper = bounds.T
    # An open lower end includes any point mass at 0.
    ends = np.stack([np.where(lower > 0, lower, -np.inf), upper])
    below, above = distribution.cdf(ends), distribution.ccdf(ends)
    # The smaller tail keeps the difference precise.
    probabilities = np.where(below[0] < 0.5, below[1] - below[0], above[0] - above[1])
    with np.errstate(divide="ignore"):
        return np.where(lower == upper, distribution.logpdf(lower), np.log(probabilities))


def _mean_log_loss(y_true: Any, distribution: Any, *, sample_weight: Any = None) -> float:
    if _is_censored(y_true, distribution.median().shape):
        bounds = read_bounds(y_true, len(distribution), "y_true")
        log_likelihoods = _compute_censored_log_likelihoods(bounds, distribution)
    else:
        log_likelihoods = distribution.logpdf(_read_distribution_targets(y_true, distribution))
    return _average_rows(-log_likelihoods, sample_weight)


_LOSSES_BY_SCORER: dict[str, Any] = {
    "neg_crps": mean_crps,
    "neg_interval_score": mean_interval_score,
    "neg_log_likelihood": _mean_log_loss,
}


class _DistributionScorer:
    """A scikit-learn scorer cannot call `predict_distribution`, so one only handles the routing."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._scorer = make_scorer(_LOSSES_BY_SCORER[name], greater_is_better=False)

    def __call__(self, estimator: Any, X: Any, y_true: Any, *, sample_weight: Any = None) -> float:
        if self._name == "neg_log_likelihood" and is_classifier(estimator):
            probabilities = estimator.predict_proba(X)
            y = check_vector(y_true, len(probabilities), "y_true")
            indices = _encode_targets(y, estimator.classes_)
            likelihoods = probabilities[np.arange(len(y)), indices] * (indices >= 0)
            # The floor is that of scikit-learn's log_loss.
            return _average_rows(np.log(likelihoods.clip(np.finfo(float).eps)), sample_weight)
        distribution = predict_distribution(estimator, X)
        return -_LOSSES_BY_SCORER[self._name](y_true, distribution, sample_weight=sample_weight)

    def set_score_request(self, *, sample_weight: bool | str | None) -> Self:
        self._scorer.set_score_request(sample_weight=sample_weight)
        return self

    def __getattr__(self, name: str) -> Any:
        # Searches query a scorer's attributes to route sample_weight, with routing on or off.
        # During unpickling, ``_scorer`` does not exist yet.
        return getattr(vars(self).get("_scorer"), name)

    def __repr__(self) -> str:
        return f"sgbt.metrics.get_scorer({self._name!r})"


def get_scorer(name: str) -> Any:
    """Return a scorer for the ``scoring`` parameter of scikit-learn's tools. Higher is better.

    The scorer accepts every model that `sgbt.predict_distribution` accepts. It receives
    ``sample_weight`` as scikit-learn's scorers do, and has their ``set_score_request``.

    Parameters
    ----------
    name : {"neg_crps", "neg_interval_score", "neg_log_likelihood"}
        The first two negate `mean_crps`, and `mean_interval_score` at the level 0.9. The third
        negates the log loss: it is the mean of ``logpdf`` or, for a classifier, of the true class's
        log probability. It is ``-inf`` if a regressor's distribution excludes a target. Only
        the third accepts censored durations, for which it takes the log probability of the bounds.

    Returns
    -------
    callable
        A picklable ``scorer(estimator, X, y_true, *, sample_weight=None)``.
    """
    constraints.make_options(*_LOSSES_BY_SCORER).check_value("name", name)
    return _DistributionScorer(name)
