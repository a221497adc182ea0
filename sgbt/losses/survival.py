"""The accelerated failure time (AFT) loss for censored durations.

The log of the duration is ``location + scale * e``, where e has the logistic distribution F. With a
and b as a row's bounds on e, its likelihood factorises, so one formula serves all censoring:

    F(b) - F(a) = F(b) F(-a) (1 - exp(a - b)).

For an observed duration a equals b, and the density has ``1 / scale`` as its last factor.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, exprel

from sgbt._utils.arrays import Array
from sgbt._utils.imports import export_from
from sgbt.losses.base import Loss, Scaling
from sgbt.losses.link import Link, LogLink

# The standardised log duration of an open end. It is finite, so that no product is NaN.
_OPEN_END = 1e6
# An event at time 0 counts as one before half the shortest other time. If training had none, it is
# one before this standardised log duration, where F is 0.7%.
_ZERO_DURATION = -5.0
# Marks such an event in a summary, where 0 is a row that is censored at once.
_ZERO_EVENT = 2.0**-1000
# In standardised units. The lower limit keeps exactly fitted rows from dominating the sums.
_LOG_SCALE_RANGE = (-5.0, 5.0)
# With the mean absolute gradient, this is the Fisher information of the log scale, 1.43.
_LOG_SCALE_HESSIAN = 0.5
# The weight, in rows, of the observed durations' moments. It keeps the baseline finite.
_PRIOR_ROWS = 0.05
# Durations that are all equal get this scale, on the log scale.
_MIN_SPREAD = 1e-3
# A sample of this size gives the baseline to about a hundredth of the scale.
_MAX_BASELINE_ROWS = 20_000


@export_from("sgbt.losses")
@dataclass(frozen=True)
class AFT(Loss):
    """The negative log-likelihood of a log-logistic duration. Predicts the median.

    Its outputs are the log of the median, and the log of one scale for all rows.
    """

    is_log_likelihood = True
    is_censored = True
    n_constant_outputs = 1

    @property
    def n_outputs(self) -> int:
        return 2

    @property
    def support(self) -> tuple[float, float]:
        return 0.0, np.inf

    def get_link(self) -> Link:
        return LogLink()

    def summarize_target(self, y: Array, offset: Array | None) -> Array:
        """Return one duration for each row, which is negated if it is right-censored."""
        lower, upper = y.T
        durations = np.where(upper == np.inf, -lower, lower / 2 + upper / 2)
        durations = durations if offset is None else durations * np.exp(-offset)
        return np.where(upper == 0, _ZERO_EVENT, durations)[None]

    def locate_offset(self, values: Array, weights: Array) -> float:
        return float(np.average(values, weights=weights))

    def fit_baseline(
        self, values: Array, weights: Array, min_spread: float = 0.0
    ) -> tuple[Scaling, Array]:
        is_informative = (np.abs(values) > _ZERO_EVENT) & (weights > 0)
        if not is_informative.any():
            return self.scaling(0.0, 1.0), np.zeros(2)
        is_zero_event = (values > 0) & (values <= _ZERO_EVENT)
        resolution = float(np.abs(values[is_informative]).min() / 2 * is_zero_event.any())
        values, is_informative = (
            np.where(is_zero_event, resolution, values),
            is_informative | is_zero_event,
        )
        # Sorting and merging make the result independent of the rows' order and repetitions.
        values, indices = np.unique(values[is_informative], return_inverse=True)
        step = 1 + len(values) // _MAX_BASELINE_ROWS
        values, weights = values[::step], np.bincount(indices // step, weights[is_informative])
        logs = np.log(np.abs(values))
        center, spread = self.locate(logs, weights)
        spread = max(spread, _MIN_SPREAD)
        lower = (logs - center) / spread
        y = np.column_stack([lower, np.where(values < 0, _OPEN_END, lower)])

        def compute_objective(margin: Array) -> tuple[float, Array]:
            margins = margin[:, None].repeat(len(y), axis=1)
            loss = (self.value(y, margins) * weights).sum() + _PRIOR_ROWS * (margin**2).sum() / 2
            gradient = (self.derivatives(y, margins)[0] * weights).sum(axis=1)
            return loss / weights.sum(), (gradient + _PRIOR_ROWS * margin) / weights.sum()

        bounds = [(None, None), _LOG_SCALE_RANGE]
        result = minimize(compute_objective, np.zeros(2), jac=True, bounds=bounds, tol=1e-12)
        location, log_scale = result.x
        scale = max(spread * np.exp(log_scale), min_spread)
        scaling = self.scaling(center + spread * location, scale)
        return replace(scaling, resolution=resolution), np.zeros(2)

    def scaling(self, center: float, spread: float) -> Scaling:
        center, spread = float(center), float(spread)
        return Scaling(center, spread, (center, float(np.log(spread))), (spread, 1.0))

    def remove_calibration(self, scaling: Scaling) -> Scaling:
        return replace(self.scaling(scaling.center, scaling.spread), resolution=scaling.resolution)

    def standardize_target(self, y: Array, scaling: Scaling) -> Array:
        with np.errstate(divide="ignore"):
            bounds = scaling.standardise(np.log(y)).clip(-_OPEN_END, _OPEN_END)
            zero = scaling.standardise(np.log([scaling.resolution]))
        bounds[y[:, 1] == 0, 1] = zero if scaling.resolution else _ZERO_DURATION
        return bounds

    def get_metric_unit(self, scaling: Scaling) -> float:
        return float(np.exp(scaling.center))

    def compute_metrics(
        self, y: Array, raw: Array, unit: float = 1.0, threshold: float = 0.5
    ) -> Array:
        # The error is the distance from the prediction to the row's interval.
        return super().compute_metrics(self.predict(raw).clip(*y.T), raw, unit)

    def value(self, y: Array, margin: Array) -> Array:
        log_scale = margin[1].clip(*_LOG_SCALE_RANGE)
        lower, upper = (y.T - margin[0]) * np.exp(-log_scale)
        is_observed = lower == upper
        last_factor = -np.expm1(np.where(is_observed, -1, lower - upper))
        last_term = np.where(is_observed, log_scale, -np.log(last_factor))
        return np.logaddexp(0, lower) + np.logaddexp(0, -upper) + last_term

    def derivatives(self, y: Array, margin: Array) -> tuple[Array, Array]:
        log_scale = margin[1].clip(*_LOG_SCALE_RANGE)
        precision = np.exp(-log_scale)
        lower, upper = (y.T - margin[0]) * precision
        below, above = expit(lower), expit(-upper)
        scale_gradient = upper * above - lower * below + 1 / exprel(upper - lower)
        scale_gradient[(margin[1] < log_scale) & (scale_gradient > 0)] = 0
        # The true Hessian vanishes far from the bounds. The second term bounds a step by 2 scales.
        hessian = np.maximum(below * (1 - below) + above * (1 - above), np.abs(above - below) / 2)
        return (
            np.stack([(above - below) * precision, scale_gradient]),
            np.stack([hessian * precision**2, _LOG_SCALE_HESSIAN + np.abs(scale_gradient)]),
        )
