"""The base class of losses, and the scaling between their margins and raw predictions.

The trees sum to a *margin*, which models the standardised target. A `Scaling` converts it to the
*raw prediction*, which does not depend on that standardisation. The loss's inverse link converts
the raw prediction to the prediction.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.losses.link import Link

# The cap on a row's initial validation loss. Its units are median absolute deviations.
_MAX_CONSTANT_LOSS = 100.0
# No margin reaches this value, and the loss of a larger target would lose its changes to rounding.
_MAX_ROBUST_TARGET = 1e9


@dataclass(frozen=True, slots=True)
class Scaling:
    """Training uses ``(y - center) / spread``; raw predictions are ``offset + factor * margin``.

    ``offset`` and ``factor`` have an entry for each output. With several targets, ``center`` and
    ``spread`` are tuples with an entry for each.
    """

    center: Any
    spread: Any
    offset: tuple[float, ...]
    factor: tuple[float, ...]
    resolution: float = 0.0  # If it is not 0, a censored duration below it is recorded as 0.

    def standardise(self, y: Array) -> Array:
        return (y - self.center) / self.spread

    def compose_affine_map(self, slope: float, shift: Array) -> Scaling:
        """Return the composition of this scaling and ``slope * raw + shift``."""
        offset, factor = slope * np.array(self.offset) + shift, slope * np.array(self.factor)
        return replace(self, offset=tuple(offset.tolist()), factor=tuple(factor.tolist()))

    def to_raw(self, margin: Array) -> Array:
        """Return the raw predictions for margins of shape (n_outputs, n_rows)."""
        return margin * np.array(self.factor)[:, None] + np.array(self.offset)[:, None]


class Loss(ABC):
    """Base class of all losses. A subclass needs only `value` and `derivatives`.

    In every method ``y`` has shape (n_rows,), and ``margin`` and ``raw`` have shape
    (n_outputs, n_rows). A classifier's ``y`` holds class indices 0, 1, ...
    """

    #: Whether the loss is a negative log-likelihood with no scale left to estimate.
    is_log_likelihood: ClassVar[bool] = False
    #: Whether `locate` uses quantiles, which a mean and a variance cannot replace.
    is_robust: ClassVar[bool] = False
    #: Whether targets are class indices, and predictions are probabilities.
    is_classification: ClassVar[bool] = False
    #: Whether ``y`` has the shape (n_rows, 2), with a lower and an upper bound on each target.
    is_censored: ClassVar[bool] = False
    #: The number of last outputs that are the same for all rows, such as a scale.
    n_constant_outputs: ClassVar[int] = 0
    #: The names of the rows of `compute_metrics`.
    metric_names: ClassVar[tuple[str, str]] = ("mae", "mse")

    @property
    def n_outputs(self) -> int:
        """Number of margins for each row."""
        return 1

    @property
    def n_targets(self) -> int:
        """Number of targets. Offsets and constraints apply to that many first outputs."""
        return 1

    @property
    def leaf_quantile(self) -> float | None:
        """The quantile of a leaf's residuals that minimises the loss, if one does."""
        return None

    @property
    def support(self) -> tuple[float, float]:
        """The closed range in which targets lie."""
        return -np.inf, np.inf

    @abstractmethod
    def value(self, y: Array, margin: Array) -> Array:
        """Return each row's loss, shape (n_rows,)."""

    @abstractmethod
    def derivatives(self, y: Array, margin: Array) -> tuple[Array, Array]:
        """Return the gradient and a non-negative Hessian, each in the shape of ``margin``."""

    def mean(self, y: Array, margin: Array, weight: Array | None) -> float:
        """Return the weighted mean of `value`."""
        values = self.value(y, margin)
        if weight is None:
            return float(values.sum()) / len(y)
        return float((values * weight).sum() / weight.sum())

    def get_link(self) -> Link:
        """Return the link function, which exports and calibration apply to raw predictions."""
        return Link()

    def predict(self, raw: Array) -> Array:
        """Return each row's prediction, by applying the inverse link to ``raw``."""
        return self.get_link().apply_inverse(raw)

    def variance(self, raw: Array) -> Array:
        """Return each row's noise variance, up to a common factor unless `is_log_likelihood`."""
        return np.ones(raw.shape[1])

    def admits(self, y: Array) -> Array:
        """Return a mask of the targets for which the loss is defined."""
        low, high = self.support
        return (y >= low) & (y <= high)

    def locate(self, y: Array, weight: Array) -> tuple[float, float]:
        """Return the target's location and scale, by default its mean and standard deviation."""
        mean = np.average(y, weights=weight)
        # Dividing by the largest deviation first keeps the squares from overflowing.
        unit = np.abs(y - mean).max() or 1.0
        return mean, unit * np.sqrt(np.average(((y - mean) / unit) ** 2, weights=weight))

    def scaling(self, center: float, spread: float) -> Scaling:
        """Return the scaling of a target with ``center`` and ``spread``; by default, identity."""
        return Scaling(0.0, 1.0, (0.0,) * self.n_outputs, (1.0,) * self.n_outputs)

    def start(self, class_totals: Array) -> Array:
        """Return the initial margin. For a classifier, ``class_totals`` has each class's weight."""
        return np.zeros(self.n_outputs)

    def fit_baseline(
        self, values: Array, weights: Array, min_spread: float = 0.0
    ) -> tuple[Scaling, Array]:
        """Return the scaling and the initial margin for the target ``values`` with ``weights``."""
        center, spread = self.locate(values, weights)
        return self.scaling(center, max(spread, min_spread)), self.start(np.empty(0))

    def summarize_target(self, y: Array, offset: Array | None) -> Array:
        """Return the values for `fit_baseline`, shape (n_targets, n_rows)."""
        return y[None]

    def locate_offset(self, values: Array, weights: Array) -> float:
        """Return the constant part of the offsets ``values`` that `fit_baseline` accounts for."""
        return 0.0

    def standardize_target(self, y: Array, scaling: Scaling) -> Array:
        """Return ``y`` in the form that `value` and `derivatives` take."""
        return scaling.standardise(y)

    def remove_calibration(self, scaling: Scaling) -> Scaling:
        """Return ``scaling`` as it was in training, without the calibration applied to it."""
        return scaling

    def get_metric_unit(self, scaling: Scaling) -> float:
        """Return a typical error, in the target's units."""
        return float(np.max(scaling.spread))

    def compute_metrics(
        self, y: Array, raw: Array, unit: float = 1.0, threshold: float = 0.5
    ) -> Array:
        """Return each row's two metrics, shape (2, n_rows), for ``y`` in its original units.

        Regression errors are in multiples of ``unit``. Of two classes, the second is predicted if
        its probability exceeds ``threshold``.
        """
        error = np.abs(self.predict(raw) - y) / unit
        return np.stack([error, error**2])

    def compute_validation_losses(self, y: Array, margin: Array, initial: Array) -> Array:
        """Return each row's `value`, minus a constant for an outlier under a robust loss.

        The tolerance of early stopping is relative to the mean, which an outlier would dominate.
        ``initial`` is a margin that does not change during training.
        """
        if not self.is_robust:
            return self.value(y, margin)
        y = y.clip(-_MAX_ROBUST_TARGET, _MAX_ROBUST_TARGET)
        initial_losses = self.value(y, initial)
        return self.value(y, margin) - (initial_losses - _MAX_CONSTANT_LOSS).clip(0)
