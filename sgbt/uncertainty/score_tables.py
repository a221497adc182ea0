"""Estimate the quantiles of normal scores from their histogram, which may be censored or noisy."""

import numpy as np
from scipy.special import expit, ndtr, ndtri, softmax

from sgbt._utils.arrays import Array
from sgbt.uncertainty.quantiles import QuantileTable

# Bins widen in proportion to the score, by 8% or by 30%, so one grid serves any scale and tail.
SCORE_EDGES = 0.1 * np.sinh(np.arange(-9, 9.01, 0.08))
NOISY_SCORE_EDGES = 0.1 * np.sinh(np.arange(-5.1, 5.11, 0.3))
# A table has its points at these normal scores.
_TABLE_SCORES = np.linspace(-4, 4, 41)
# The prior counts as this many rows. It is the family itself, with a few wider scores.
_PRIOR_ROWS, _WIDE_FRACTION, _WIDE_STDDEV = 10.0, 0.05, 2.5
# Expectation maximisation converges slowly if most rows are censored.
_N_EM_ITERATIONS = 300
# The held-out rows also select the stopping iteration, and their extreme quantiles are too close.
_MAX_MARGIN, _MARGIN_ROWS, _QUANTILE_MARGIN_ROWS = 0.02, 15, 2
# The logistic distributions that a noisy histogram is compared with.
_STDDEVS, _RELATIVE_MEDIANS = np.geomspace(0.02, 8, 45), np.linspace(-1, 1, 11)
# The prior on their standard deviation has its mode at 1, and these log slopes below and above.
_STDDEV_PRIOR_SLOPES = (1.5, -1.5)
# The relative error of a cell under the best logistic distribution, and its least absolute error.
_RELATIVE_MISFIT, _MIN_MISFIT = 0.4, 0.003
# The relative error of the expected number of rows.
_ROW_COUNT_ERROR = 0.2
# Each tail gets this many standard deviations of its noisy estimate as a margin.
_NOISE_MARGIN = 1.0


def _compute_masses(cdf: Array) -> Array:
    return np.diff(cdf, prepend=0, append=1)


def _impute_censored(counts: Array, prior: Array) -> Array:
    """Return the scores' probabilities by Turnbull's estimator, of which Kaplan-Meier's is a case.

    ``counts`` has the channels of `ScoreHistogram`. A bound lies in the middle of its bin.
    """
    observed, *censored = counts
    masses = observed + _PRIOR_ROWS * prior if not censored else prior
    for _ in range(_N_EM_ITERATIONS if censored else 0):
        expected = observed + _PRIOR_ROWS * prior
        for bounds, step in zip(censored, (1, -1), strict=True):
            ordered = masses[::step]
            ratios = bounds[::step] / (ordered[::-1].cumsum()[::-1] - ordered / 2).clip(1e-200)
            expected += (ordered * (ratios.cumsum() - ratios / 2))[::step]
        masses = expected / expected.sum()
    return masses / masses.sum()


def _tabulate_masses(masses: Array, edges: Array, n_rows: float) -> QuantileTable:
    lower, upper = masses.cumsum()[:-1], masses[::-1].cumsum()[::-1][1:]
    scores = np.where(lower < 0.5, ndtri(lower.clip(max=1)), -ndtri(upper.clip(max=1)))
    values = np.interp(_TABLE_SCORES, np.maximum.accumulate(scores.clip(-40, 40)), edges)
    margin = min(_MAX_MARGIN, _MARGIN_ROWS / n_rows) + _QUANTILE_MARGIN_ROWS / n_rows
    values += (values - values[len(values) // 2]) * margin + 1e-6 * _TABLE_SCORES
    return QuantileTable(ndtr(_TABLE_SCORES), values, n_rows)


def tabulate_histogram(counts: Array) -> QuantileTable:
    """Return the quantiles, given exact ``counts`` (n_channels, n_bins) in `SCORE_EDGES`."""
    wide = _WIDE_FRACTION * ndtr(SCORE_EDGES / _WIDE_STDDEV)
    prior = _compute_masses((1 - _WIDE_FRACTION) * ndtr(SCORE_EDGES) + wide).clip(1e-100)
    return _tabulate_masses(_impute_censored(counts, prior), SCORE_EDGES, max(counts.sum(), 1))


def tabulate_noisy_histogram(counts: Array, noise_stddev: float, n_rows: float) -> QuantileTable:
    """Return quantiles that allow for the noise on ``counts`` (n_bins,) in `NOISY_SCORE_EDGES`.

    The posterior over logistic distributions gives each cell an expected count, which its own count
    corrects as far as the noise permits. What remains uncertain is added to each tail.
    """
    # ``n_rows`` is an estimate too.
    variances = len(counts) * noise_stddev**2, (_ROW_COUNT_ERROR * n_rows) ** 2
    n_rows = max(float(np.average([n_rows, counts.sum()], weights=variances)), n_rows / 4, 1.0)
    observed, noise_variance = counts / n_rows, (noise_stddev / n_rows) ** 2
    standardized = NOISY_SCORE_EDGES / _STDDEVS[:, None, None] - _RELATIVE_MEDIANS[:, None]
    expected = _compute_masses(expit(standardized * np.pi / 3**0.5))
    variance = noise_variance + (_RELATIVE_MISFIT * expected) ** 2 + _MIN_MISFIT**2
    log_posterior = -((observed - expected) ** 2 / variance + np.log(variance)).sum(axis=2) / 2
    log_posterior += np.outer(np.log(_STDDEVS), _STDDEV_PRIOR_SLOPES).min(axis=1, keepdims=True)
    posterior = softmax(log_posterior - 2 * _RELATIVE_MEDIANS**2)[..., None]

    misfit = variance - noise_variance
    gain = misfit / variance
    mean = expected + gain * (observed - expected)
    # A tail's mass given each distribution, averaged over the posterior, with a margin.
    tails = []
    for step in (1, -1):
        tail, tail_variance = (item[..., ::step].cumsum(axis=2) for item in (mean, gain))
        tail_mean = (posterior * tail).sum(axis=(0, 1))
        spread = (tail - tail_mean) ** 2 + tail_variance * noise_variance
        margin = _NOISE_MARGIN * np.sqrt((posterior * spread).sum(axis=(0, 1)))
        # A margin larger than the tail itself would make the far quantiles useless.
        tail_mean = np.maximum(
            tail_mean, (posterior * expected).sum(axis=(0, 1))[::step].cumsum() / 4
        )
        tails.append(np.maximum.accumulate(tail_mean + np.minimum(margin, tail_mean))[:-1][::step])
    lower, upper = tails[0], 1 - tails[1]
    weight = np.clip(2 * (lower + upper) - 1.5, 0, 1)
    cdf = np.maximum.accumulate((1 - weight) * lower + weight * upper).clip(0, 1)
    # A cell is wide, and is taken as uniform, because the scores may end abruptly within it.
    edges = np.interp(np.arange(8 * len(cdf) - 7) / 8, np.arange(len(cdf)), NOISY_SCORE_EDGES)
    return _tabulate_masses(
        _compute_masses(np.interp(edges, NOISY_SCORE_EDGES, cdf)), edges, n_rows
    )
