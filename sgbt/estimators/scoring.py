"""Apply a scikit-learn scorer to the predictions that early stopping already has."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring, get_scorer_names
from sklearn.utils import _safe_indexing

from sgbt._utils.arrays import Array
from sgbt.data.dataset import Dataset
from sgbt.losses import Loss
from sgbt.model.ensemble import Model


def _get_stored_raw(held_out_X: Any, raw: Array, X: Any) -> Array:
    if X is not held_out_X:
        raise ValueError("During early stopping, scoring can only predict the X that it is given.")
    return raw


class HeldOutScorer:
    """Calls ``scoring`` on a copy of the estimator whose raw predictions are fixed.

    ``data`` are rows of the user's ``X``.
    """

    def __init__(self, estimator: Any, loss: Loss, X: Any, data: Dataset) -> None:
        if isinstance(name := estimator.scoring, str) and name not in get_scorer_names():
            raise ValueError(
                f"scoring={name!r} is neither 'loss' nor in sklearn.metrics.get_scorer_names(). "
                "A score of the predictive distribution cannot stop a fit, which calibrates last."
            )
        self._scorer, self._loss = check_scoring(estimator, estimator.scoring), loss
        self._type, self._parameters = type(estimator), estimator.get_params(deep=False)
        self._parameters |= {"cv": None}
        self._attributes = {"classes_": estimator.classes_} if is_classifier(estimator) else {}
        self._X = _safe_indexing(X, data.rows)
        self._y = estimator.classes_[data.y] if is_classifier(estimator) else data.y
        self._options = {} if data.weight is None else {"sample_weight": data.weight}

    def __call__(self, raw: Array) -> float:
        estimator = self._type(**self._parameters)
        vars(estimator).update(
            self._attributes,
            model_=Model(columns=(), loss=self._loss, chains=()),
            _predict_raw=partial(_get_stored_raw, self._X, raw),
        )
        score = float(self._scorer(estimator, self._X, self._y, **self._options))
        if np.isnan(score):
            raise ValueError(
                f"scoring={estimator.scoring!r} is NaN on the {len(self._y)} held-out rows of a "
                "chain, which may lack a class. Use scoring='loss', or pass X_val and y_val."
            )
        return score
