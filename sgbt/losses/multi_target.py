"""One regression loss for each of several targets, which share their trees' splits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.losses.base import Loss, Scaling
from sgbt.losses.link import Link


@dataclass(frozen=True)
class MultiTargetLoss(Loss):
    """The mean of ``loss`` over the columns of a ``y`` of the shape (n_rows, count).

    Output j of target t has the index ``j * count + t``, so that all targets can be passed to
    ``loss`` as one long vector. Gradients are those of the sum, which keeps each target's steps and
    regularisation as they are for it alone.
    """

    loss: Loss
    count: int

    def __post_init__(self) -> None:
        for name in ("is_log_likelihood", "is_robust"):
            object.__setattr__(self, name, getattr(self.loss, name))

    def __repr__(self) -> str:
        return f"{self.loss!r} on {self.count} targets"

    @property
    def n_outputs(self) -> int:
        return self.loss.n_outputs * self.count

    @property
    def n_targets(self) -> int:
        return self.count

    @property
    def leaf_quantile(self) -> float | None:
        return self.loss.leaf_quantile

    @property
    def support(self) -> tuple[float, float]:
        return self.loss.support

    def _flatten(self, margin: Array) -> Array:
        return margin.reshape(self.loss.n_outputs, -1)

    def _unflatten(self, values: Array) -> Array:
        return np.ascontiguousarray(values.reshape(self.count, -1).T)

    def value(self, y: Array, margin: Array) -> Array:
        values = self.loss.value(y.T.ravel(), self._flatten(margin))
        return values.reshape(self.count, -1).mean(axis=0)

    def derivatives(self, y: Array, margin: Array) -> tuple[Array, Array]:
        gradient, hessian = self.loss.derivatives(y.T.ravel(), self._flatten(margin))
        return gradient.reshape(margin.shape), hessian.reshape(margin.shape)

    def compute_validation_losses(self, y: Array, margin: Array, initial: Array) -> Array:
        margins = self._flatten(margin), self._flatten(initial)
        losses = self.loss.compute_validation_losses(y.T.ravel(), *margins)
        return losses.reshape(self.count, -1).mean(axis=0)

    def compute_metrics(
        self, y: Array, raw: Array, unit: float = 1.0, threshold: float = 0.5
    ) -> Array:
        metrics = self.loss.compute_metrics(y.T.ravel(), self._flatten(raw), unit)
        return metrics.reshape(2, self.count, -1).mean(axis=1)

    def get_link(self) -> Link:
        return self.loss.get_link()

    def predict(self, raw: Array) -> Array:
        return self._unflatten(self.loss.predict(self._flatten(raw)))

    def variance(self, raw: Array) -> Array:
        return self._unflatten(self.loss.variance(self._flatten(raw)))

    def admits(self, y: Array) -> Array:
        return self.loss.admits(y)

    def summarize_target(self, y: Array, offset: Array | None) -> Array:
        return np.concatenate([self.loss.summarize_target(column, offset) for column in y.T])

    def locate_offset(self, values: Array, weights: Array) -> float:
        return self.loss.locate_offset(values, weights)

    def standardize_target(self, y: Array, scaling: Scaling) -> Array:
        pairs = zip(y.T, split_scaling(scaling, self.count), strict=True)
        # In this memory order, the transposed result is flattened without a copy.
        return np.array([self.loss.standardize_target(*pair) for pair in pairs]).T

    def remove_calibration(self, scaling: Scaling) -> Scaling:
        scalings = split_scaling(scaling, self.count)
        return stack_scalings([self.loss.remove_calibration(item) for item in scalings])


def get_target_loss(loss: Loss) -> Loss:
    """Return the loss of a single target."""
    return loss.loss if isinstance(loss, MultiTargetLoss) else loss


def count_targets(y: Array, loss: Loss) -> int:
    return 1 if y.ndim == 1 or loss.is_censored else y.shape[1]


def repeat_loss(loss: Loss, n_targets: int) -> Loss:
    return loss if n_targets == 1 else MultiTargetLoss(loss, n_targets)


def stack_scalings(scalings: Sequence[Scaling]) -> Scaling:
    """Return the scaling of all targets' outputs, given that of each target."""
    if len(scalings) == 1:
        return scalings[0]
    fields = zip(*((s.center, s.spread, s.offset, s.factor) for s in scalings), strict=True)
    center, spread, offset, factor = (tuple(np.ravel(item, order="F").tolist()) for item in fields)
    return Scaling(center, spread, offset, factor)


def split_scaling(scaling: Scaling, count: int) -> list[Scaling]:
    """Return the scaling of each of ``count`` targets."""
    if count == 1:
        return [scaling]
    return [
        Scaling(center, spread, scaling.offset[index::count], scaling.factor[index::count])
        for index, (center, spread) in enumerate(zip(scaling.center, scaling.spread, strict=True))
    ]
