"""Distribution functions in float64, for which ONNX has no operators."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from sgbt._utils.arrays import Array
from sgbt.io.onnx.numpy_functions import take_values
from sgbt.io.onnx.tensor import Traced, run_loop

# Polynomials of this degree on pieces of this width match the functions below to about 1e-13.
_DEGREE, _PIECE_WIDTH = 9, 0.5
# The tabulated range of log(1 + x) in the normal tail, and of log(1 + |logit|) in its inverse.
_MAX_LOG_SCORE, _MAX_LOG_LOGIT = 25.0, 7.0
# Four terms of Stirling's series are exact to 1e-14 from this argument.
_MIN_STIRLING_ARGUMENT = 16
# Continued fractions take of the order of sqrt(shape) terms, and a gamma's shape is at most 1e8.
_MAX_FRACTION_TERMS, _FRACTION_TOLERANCE = 100_000, 1e-14
_MAX_NEWTON_STEPS, _NEWTON_TOLERANCE = 200, 1e-9
# Doubling reaches the largest float64 within half of these steps.
_MAX_SEARCH_STEPS = 2100
# Above 2**52, consecutive floats differ by more than 1.
_COUNT_RESOLUTION = 1e-15
# Replaces a denominator of 0 in Lentz's method.
_TINY = 1e-300


def _approximate_function(function: Callable[[Array], Array], x: Traced, limit: float) -> Traced:
    """Evaluate the smooth ``function`` on [0, ``limit``] by piecewise Chebyshev interpolation."""
    n_pieces = round(limit / _PIECE_WIDTH)
    nodes = np.polynomial.chebyshev.chebpts1(_DEGREE + 1) / 2
    values = function(_PIECE_WIDTH * (nodes[:, None] + np.arange(n_pieces) + 0.5))
    position = x.clip(0, limit) / _PIECE_WIDTH
    # Clipping after the cast also gives NaN a valid index.
    piece = position.astype(np.int64).clip(0, n_pieces - 1)
    result, distance = 0.0, position - piece - 0.5
    for coefficients in np.polynomial.polynomial.polyfit(nodes, values, _DEGREE)[::-1]:
        result = result * distance + take_values(coefficients, piece)
    return result


def compute_log_normal_tail(scores: Traced) -> Traced:
    """Return ``log_ndtr(-abs(scores))``."""
    remainder = _approximate_function(
        lambda x: np.log(special.erfcx(np.expm1(x) / np.sqrt(2)) / 2),
        np.log(1 + abs(scores)),
        _MAX_LOG_SCORE,
    )
    return remainder - scores * scores / 2


def _compute_ndtr(scores: Traced) -> Traced:
    tail = np.exp(compute_log_normal_tail(scores))
    return np.where(scores > 0, 1 - tail, tail)


def _compute_ndtri(probabilities: Traced) -> Traced:
    logits = np.log(probabilities / (1 - probabilities))
    return np.sign(logits) * _approximate_function(
        lambda x: -special.ndtri_exp(special.log_expit(-np.expm1(x))),
        np.log(1 + abs(logits)),
        _MAX_LOG_LOGIT,
    )


def _compute_stirling_error(x: Traced) -> Traced:
    """Return ``gammaln(x) - (x - 1/2) log(x) + x - log(2 pi) / 2``, without cancellation."""
    is_small, shift = x < _MIN_STIRLING_ARGUMENT, _MIN_STIRLING_ARGUMENT
    shifted = np.where(is_small, x + shift, x)
    square = 1 / (shifted * shifted)
    series = (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square / 1680))) / shifted
    rising_factorial = x
    for index in range(1, shift):
        rising_factorial = rising_factorial * (x + index)
    change = (shifted - 0.5) * np.log(shifted) - (x - 0.5) * np.log(x) - shift
    return series + np.where(is_small, change - np.log(rising_factorial), 0)


def _evaluate_fraction(
    first: Traced, compute_terms: Callable[[Traced], list[tuple[Traced, Traced]]]
) -> Traced:
    """Return ``first + a1 / (b1 + a2 / (b2 + ...))`` by Lentz's method.

    ``compute_terms(iteration)`` returns the next pairs (a, b), for the iterations 0, 1 and so on.
    """

    def avoid_zero(values: Traced) -> Traced:
        return np.where(values == 0, _TINY, values)

    def add_terms(iteration: Traced, value: Traced, upper: Traced, lower: Traced) -> Traced:
        previous = value
        for numerator, denominator in compute_terms(iteration):
            upper = avoid_zero(denominator + numerator / upper)
            lower = 1 / avoid_zero(denominator + numerator * lower)
            value = value * (upper * lower)
        return abs(value / previous - 1) > _FRACTION_TOLERANCE, (value, upper, lower)

    return run_loop(add_terms, (first, first, 0.0), first, _MAX_FRACTION_TERMS)[0]


def _compute_beta_tails(a: Traced, b: Traced, x: Traced, y: Traced) -> tuple[Traced, Traced]:
    """Return ``betainc(a, b, x)`` and its complement, where ``y`` is ``1 - x``."""
    is_direct = x * (b + 1) < y * (a + 1)
    a, b, x, y = (np.where(is_direct, *pair) for pair in ((a, b), (b, a), (x, y), (y, x)))
    total, excess = a + b, x * b - y * a

    def compute_log_power(shape: Traced, value: Traced, change: Traced) -> Traced:
        is_near = abs(change) < shape / 2
        return shape * np.where(is_near, np.log1p(change / shape), np.log(value * total / shape))

    def compute_terms(m: Traced) -> list[tuple[Traced, Traced]]:
        index = a + 2 * m + 1
        odd = -(a + m) * (total + m) * x / ((index - 1) * index)
        return [(odd, 1.0), ((m + 1) * (b - m - 1) * x / (index * (index + 1)), 1.0)]

    log_factor = compute_log_power(a, x, excess) + compute_log_power(b, y, -excess)
    log_factor += _compute_stirling_error(total)
    log_factor -= _compute_stirling_error(a) + _compute_stirling_error(b)
    fraction = _evaluate_fraction(0 * excess + 1, compute_terms)
    tail = np.exp(log_factor) * np.sqrt(b / (2 * np.pi * a * total)) / fraction
    return np.where(is_direct, tail, 1 - tail), np.where(is_direct, 1 - tail, tail)


def compute_count_quantiles(size: Traced, probability: Traced, scores: Traced) -> Traced:
    """Return the quantiles of the negative binomial distribution at the normal ``scores``."""
    tail = np.exp(compute_log_normal_tail(scores))
    start = np.floor(size * (1 - probability) / probability)

    # The quantile is in (low, high]. The probe doubles until ``high`` is finite, and then bisects.
    def narrow_bracket(_: Traced, low: Traced, high: Traced) -> Traced:
        count = np.where(high < np.inf, np.floor((low + high) / 2), np.maximum(start, 2 * low + 1))
        lower, upper = _compute_beta_tails(size, count + 1, probability, 1 - probability)
        is_below = np.where(scores > 0, upper - tail, tail - lower) > 0
        low, high = np.where(is_below, count, low), np.where(is_below, high, count)
        return high - low > 1 + _COUNT_RESOLUTION * abs(low), (low, high)

    return run_loop(narrow_bracket, (-1.0, np.inf), scores, _MAX_SEARCH_STEPS)[1]


def _compute_gamma_fraction(shape: Traced, x: Traced, is_lower: Traced) -> Traced:
    """Return ``x`` times the gamma density, divided by its lower or its upper tail."""

    def compute_term(index: Traced, lower_numerator: Traced) -> tuple[Traced, Traced]:
        return (
            np.where(is_lower, lower_numerator, index * (shape - index)),
            np.where(is_lower, shape + index, x - shape + (2 * index + 1)),
        )

    return _evaluate_fraction(
        np.where(is_lower, shape, x - shape + 1),
        lambda m: [compute_term(2 * m + 1, -(shape + m) * x), compute_term(2 * m + 2, (m + 1) * x)],
    )


def _compute_gammainccinv(shape: Traced, upper_tail: Traced) -> Traced:
    """Solve for ``log(x / shape)``, in which the logarithm of either tail is concave.

    Newton's method therefore converges monotonically from a bound on the side of that tail.
    """
    is_zero, solves_lower = upper_tail >= 1, upper_tail > 0.5
    log_tail = np.log(np.where(is_zero, 0.5, np.minimum(upper_tail, 1 - upper_tail)))
    log_peak = np.log(shape / (2 * np.pi)) / 2 - _compute_stirling_error(shape)
    # Chernoff's bounds, and the bound from the first term of the lower tail's series.
    spread = np.sqrt(-2 * log_tail / shape)
    series_bound = (log_tail + np.log(shape) - log_peak) / shape - 1
    lower_bound = np.maximum(np.log((1 - spread).clip(0)), series_bound)
    start = np.where(solves_lower, lower_bound, np.log1p(spread - log_tail / shape))

    def take_step(_: Traced, log_ratio: Traced) -> Traced:
        x = shape * np.exp(log_ratio)
        is_lower = x < shape + 1
        log_density = log_peak + shape * (log_ratio - np.expm1(log_ratio))
        log_value = log_density - np.log(_compute_gamma_fraction(shape, x, is_lower))
        log_value = np.where(is_lower == solves_lower, log_value, np.log(-np.expm1(log_value)))
        step = (log_tail - log_value) * np.exp(log_value - log_density)
        log_ratio = log_ratio + np.where(solves_lower, step, -step)
        return abs(step) > _NEWTON_TOLERANCE * (1 + abs(log_ratio)), (log_ratio,)

    [log_ratio] = run_loop(take_step, (start,), start, _MAX_NEWTON_STEPS)
    return np.where(is_zero, 0, shape * np.exp(log_ratio))


SPECIAL_FUNCTIONS: dict[Any, Callable[..., Traced]] = {
    special.ndtr: _compute_ndtr,
    special.ndtri: _compute_ndtri,
    special.gammainccinv: _compute_gammainccinv,
}
