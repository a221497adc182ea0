"""Link functions, which relate the raw prediction to the prediction."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from scipy.special import expit, softmax

from sgbt._utils.arrays import Array

type LinkName = Literal["identity", "log", "logistic", "softmax"]

# Just above the logarithm of the maximum target, so that squared predictions stay finite.
MAX_LOG_PREDICTION = 346.0


@dataclass(frozen=True)
class Link:
    """The identity link, and the base class of the others.

    ``unit`` is the raw prediction that corresponds to a logit of 1.
    """

    name: ClassVar[LinkName] = "identity"

    unit: float = 1.0

    def apply_inverse(self, raw: Array) -> Array:
        """Return the predictions, rows first, for ``raw`` of shape (n_outputs, n_rows)."""
        return raw[0]


class LogLink(Link):
    name = "log"

    def apply_inverse(self, raw: Array) -> Array:
        return np.exp(raw[0].clip(max=MAX_LOG_PREDICTION))


class LogisticLink(Link):
    name = "logistic"

    def apply_inverse(self, raw: Array) -> Array:
        logits = raw[0] / self.unit
        return np.column_stack([expit(-logits), expit(logits)])


class SoftmaxLink(Link):
    name = "softmax"

    def apply_inverse(self, raw: Array) -> Array:
        return softmax(np.ascontiguousarray(raw.T), axis=1)
