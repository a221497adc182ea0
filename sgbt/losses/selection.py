"""Resolve the ``loss`` parameter of an estimator to a `Loss`."""

from sgbt.losses.base import Loss
from sgbt.losses.classification import (
    BinaryLogLoss,
    ClassificationLoss,
    LogitLossAdapter,
    MultinomialLogLoss,
    SmoothZeroOne,
)
from sgbt.losses.multi_target import get_target_loss
from sgbt.losses.regression import Gaussian, Huber, Quantile, SquaredError, Tweedie
from sgbt.losses.survival import AFT

REGRESSION_LOSSES: dict[str, Loss] = {
    "squared_error": SquaredError(),
    "absolute_error": Quantile(0.5),
    "huber": Huber(),
    "poisson": Tweedie(1.0),
    "gamma": Tweedie(2.0),
    "tweedie": Tweedie(1.5),
    "gaussian": Gaussian(),
    "aft": AFT(),
}


def resolve_regression_loss(loss: str | Loss, quantile: float | None) -> Loss:
    if isinstance(loss, Loss):
        return loss
    if loss != "quantile":
        return REGRESSION_LOSSES[loss]
    if quantile is None:
        raise ValueError("loss='quantile' needs quantile, a number in (0, 1), but it is None.")
    return Quantile(float(quantile))


def resolve_classification_loss(loss: str | Loss, n_classes: int) -> Loss:
    resolved: Loss = BinaryLogLoss() if n_classes == 2 else MultinomialLogLoss(n_classes)
    if isinstance(loss, Loss):
        resolved = loss if isinstance(loss, ClassificationLoss) else LogitLossAdapter(loss)
    elif loss == "smooth_zero_one":
        resolved = SmoothZeroOne()
    if (n_supported := max(2, resolved.n_outputs)) != n_classes:
        # scikit-learn's estimator checks look for this sentence.
        prefix = "Only binary classification is supported. " * (resolved.n_outputs == 1)
        raise ValueError(f"{prefix}loss={loss!r} needs {n_supported} classes; y has {n_classes}.")
    return resolved


def check_warm_start_loss(loss: Loss, initial_loss: Loss) -> None:
    """Raise a ValueError if the losses differ. Custom ones without ``__eq__`` are not compared."""
    if loss.n_targets != initial_loss.n_targets:
        raise ValueError(
            f"warm_start=True continues a model of {initial_loss.n_targets} targets, but y has "
            f"{loss.n_targets}."
        )
    if loss != initial_loss and type(get_target_loss(loss)).__eq__ is not object.__eq__:
        raise ValueError(
            f"warm_start=True continues a model fitted with {initial_loss}, but loss is now "
            f"{loss}. Restore the loss, or set warm_start=False."
        )
