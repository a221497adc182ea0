"""Loss functions. ``loss`` takes an instance of one, or of a custom subclass of `Loss`."""

from sgbt.losses.base import Loss, Scaling
from sgbt.losses.classification import (
    BinaryLogLoss,
    ClassificationLoss,
    MultinomialLogLoss,
    SmoothZeroOne,
)
from sgbt.losses.regression import Gaussian, Huber, Quantile, SquaredError, Tweedie
from sgbt.losses.survival import AFT

__all__ = [
    "AFT",
    "BinaryLogLoss",
    "ClassificationLoss",
    "Gaussian",
    "Huber",
    "Loss",
    "MultinomialLogLoss",
    "Quantile",
    "Scaling",
    "SmoothZeroOne",
    "SquaredError",
    "Tweedie",
]
