"""Classification losses. Derivatives are in float32, whose ``exp`` is four times faster."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from sgbt._utils.arrays import Array
from sgbt._utils.imports import export_from
from sgbt.losses.base import Loss, Scaling
from sgbt.losses.link import Link, LogisticLink, SoftmaxLink

# Below this, float32 rounds 1 - p to 0, and a misclassified row would get an unbounded step.
_MIN_HESSIAN = np.float32(1e-7)
# Keeps the reported log loss finite.
_MIN_PROBABILITY = 1e-15
# The weight of a class that is absent from one chain's rows, which keeps its logit finite.
_ABSENT_CLASS_WEIGHT = 0.5
# Much lower logits have subnormal exponentials, which would slow every later operation.
_MIN_LOGIT = -60


def _compute_sigmoid(margin: Array) -> Array:
    # tanh is vectorised and cannot overflow.
    probability: Array = np.multiply(margin, 0.5, dtype=np.float32)
    np.tanh(probability, out=probability)
    probability += 1
    probability *= 0.5
    return probability


def _compute_hessian(probability: Array) -> Array:
    hessian: Array = 1 - probability
    hessian *= probability
    hessian += _MIN_HESSIAN
    return hessian


def _shift_logits(margin: Array) -> Array:
    """Return ``margin`` in float32, minus each row's maximum."""
    shifted = margin.astype(np.float32)
    shifted -= shifted.max(axis=0)
    return np.maximum(shifted, _MIN_LOGIT, out=shifted)


class ClassificationLoss(Loss):
    """Base class of the classifiers' losses: one output for two classes, else one for each."""

    is_classification = True
    metric_names = ("accuracy", "log_loss")

    def get_link(self) -> Link:
        return LogisticLink() if self.n_outputs == 1 else SoftmaxLink()

    def start(self, class_totals: Array) -> Array:
        totals = np.where(class_totals > 0, class_totals, _ABSENT_CLASS_WEIGHT)
        log_priors = np.log(totals / class_totals.sum())
        return np.diff(log_priors) if self.n_outputs == 1 else log_priors - log_priors.mean()

    def fit_baseline(
        self, values: Array, weights: Array, min_spread: float = 0.0
    ) -> tuple[Scaling, Array]:
        class_totals = np.bincount(values.astype(np.intp), weights, max(2, self.n_outputs))
        return self.scaling(0.0, 1.0), self.start(class_totals)

    def locate_offset(self, values: Array, weights: Array) -> float:
        return float(np.average(values, weights=weights))

    def standardize_target(self, y: Array, scaling: Scaling) -> Array:
        # Class indices are exact in float32, the dtype of the derivatives.
        return y.astype(np.float32)

    def remove_calibration(self, scaling: Scaling) -> Scaling:
        return self.scaling(0.0, 1.0)

    def compute_metrics(
        self, y: Array, raw: Array, unit: float = 1.0, threshold: float = 0.5
    ) -> Array:
        probabilities = self.predict(raw)
        predicted = probabilities[:, 1] > threshold if len(raw) == 1 else probabilities.argmax(1)
        true_probability = probabilities[np.arange(len(y)), y].clip(_MIN_PROBABILITY)
        return np.stack([predicted == y, -np.log(true_probability)])


class LogitLossAdapter(ClassificationLoss):
    """Adapts a plain `Loss` for classification, by interpreting its margins as logits."""

    def __init__(self, loss: Loss) -> None:
        self.loss = loss
        delegated = ("mean", "start", "is_log_likelihood")
        vars(self).update({name: getattr(loss, name) for name in delegated})

    @property
    def n_outputs(self) -> int:
        return self.loss.n_outputs

    def value(self, y: Array, margin: Array) -> Array:
        return self.loss.value(y, margin)

    def derivatives(self, y: Array, margin: Array) -> tuple[Array, Array]:
        return self.loss.derivatives(y, margin)


@export_from("sgbt.losses")
@dataclass(frozen=True)
class BinaryLogLoss(ClassificationLoss):
    """The logistic loss; the margin is the log-odds of the second class."""

    is_log_likelihood = True

    def value(self, y: Array, margin: Array) -> Array:
        negated_margin = (1 - 2 * y) * margin[0]
        return np.maximum(negated_margin, 0) + np.log1p(np.exp(-np.abs(negated_margin)))

    def derivatives(self, y: Array, margin: Array) -> tuple[Array, Array]:
        probability = _compute_sigmoid(margin)
        return np.subtract(probability, y, dtype=np.float32), _compute_hessian(probability)


@export_from("sgbt.losses")
@dataclass(frozen=True)
class MultinomialLogLoss(ClassificationLoss):
    """The cross-entropy of a softmax over ``n_classes`` margins."""

    is_log_likelihood = True

    n_classes: int

    @property
    def n_outputs(self) -> int:
        return self.n_classes

    def value(self, y: Array, margin: Array) -> Array:
        shifted = _shift_logits(margin)
        true_logit = shifted[y.astype(np.intp), np.arange(len(y))]
        return np.log(np.exp(shifted).sum(axis=0), dtype=float) - true_logit

    def derivatives(self, y: Array, margin: Array) -> tuple[Array, Array]:
        probability = np.exp(_shift_logits(margin))
        # NumPy's summation order differs for a single row. Summing in float64 removes the effect.
        probability /= probability.sum(axis=0, dtype=float).astype(np.float32)
        hessian = _compute_hessian(probability)
        probability[y.astype(np.intp), np.arange(len(y))] -= 1
        return probability, hessian


@export_from("sgbt.losses")
@dataclass(frozen=True)
class SmoothZeroOne(ClassificationLoss):
    """``1 - sigmoid(±margin / width)``, a smooth and non-convex error rate for two classes.

    Its second derivative changes sign, so leaves take plain gradient steps.
    """

    width: float = 0.1

    def __post_init__(self) -> None:
        if not 0 < self.width < np.inf:
            raise ValueError(f"width must be positive and finite, got {self.width!r}.")

    def get_link(self) -> Link:
        return LogisticLink(unit=self.width)

    def start(self, class_totals: Array) -> Array:
        # The prior's log-odds would start on the flat part of the loss.
        return np.zeros(1)

    def value(self, y: Array, margin: Array) -> Array:
        return expit((1 - 2 * y) * margin[0] / self.width)

    def derivatives(self, y: Array, margin: Array) -> tuple[Array, Array]:
        probability = _compute_sigmoid(margin / self.width)
        gradient = probability * (1 - probability) * ((1 - 2 * y) / self.width)
        return gradient, np.ones(margin.shape, dtype=np.float32)
