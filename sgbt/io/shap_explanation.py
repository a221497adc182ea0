"""Wrap a model's SHAP values for the plots of the shap package."""

from contextlib import suppress
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy.sparse import issparse
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from sgbt._utils.arrays import Array
from sgbt._utils.imports import import_extra
from sgbt.data.input_data import InputData
from sgbt.estimators.base import BaseBoosting
from sgbt.estimators.unwrapping import unwrap
from sgbt.io import exporting


def _list_transformers(model: Any) -> list[Any]:
    """Return the transformers that `unwrap` has applied, in order."""
    if isinstance(model, BaseBoosting):
        return []
    if isinstance(model, Pipeline):
        *steps, last = (step for _, step in model.steps)
        transformers = [step for step in steps if not isinstance(step, str | None)]
        return transformers + _list_transformers(last)
    is_frozen = isinstance(model, FrozenEstimator)
    return _list_transformers(model.estimator if is_frozen else model.best_estimator_)


def _find_column_names(model: Any, estimator: Any, X: Any) -> list[str]:
    """Return the names of the columns that ``estimator`` receives when ``model`` is given ``X``."""
    if not hasattr(estimator, "feature_names_in_"):
        is_frame = nw.dependencies.is_into_dataframe(X)
        names = (InputData(X).text_names or None) if is_frame else None
        for transformer in _list_transformers(model):
            # A transformer without output names leaves its columns unnamed.
            input_names, names = names, None
            with suppress(AttributeError):
                names = transformer.get_feature_names_out(input_names)
        if names is not None:
            return list(map(str, names))
    return exporting.get_column_names(estimator)


def _read_display_values(X: Any) -> Array:
    """Return the values of ``X`` as numbers or text, which are the types that shap can format."""
    if nw.dependencies.is_into_dataframe(X):
        columns = [series.to_list() for series in nw.from_native(X, eager_only=True).iter_columns()]
    elif issparse(matrix := InputData(X).validated_input):
        return matrix.toarray()
    elif matrix.dtype.kind in "biuf":
        return matrix.copy()
    else:
        # NumPy registers its durations as integers.
        columns = matrix.T.astype(str) if matrix.dtype.kind == "m" else matrix.T
    values = [
        [item if isinstance(item, Real) else str(item) for item in items] for items in columns
    ]
    return np.array(values, dtype=object).T


def to_shap_explanation(estimator: Any, X: Any) -> Any:
    """Compute exact SHAP values, in the form that the plots of the shap package take.

    Parameters
    ----------
    estimator : estimator
        A fitted sgbt estimator, or fitted pipelines and searches that end in one. The explained
        columns are the output of their transformers.
    X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
        The input of ``estimator``.

    Returns
    -------
    shap.Explanation
        ``values`` has the shape (n_samples, n_features), and a last axis for more than two classes
        or for several targets. With ``base_values``, it sums to the raw prediction, as in
        ``predict_contributions``. ``display_data`` has the columns' values, with dates as text.
        ``data``, by which plots colour points, has numbers as float64, and categories as text.
    """
    shap = import_extra("shap", "shap")
    final_estimator, features = unwrap(estimator, X)
    contributions, model = final_estimator.predict_contributions(features), final_estimator.model_
    output_names = None
    if model.loss.n_targets > 1:
        contributions = contributions.transpose(0, 2, 1)
        output_names = [f"y{index}" for index in range(model.loss.n_targets)]
    elif is_classifier(final_estimator) and contributions.ndim == 3:
        output_names = list(map(str, final_estimator.classes_))
    display_data = _read_display_values(features)
    table = InputData(features).read_table(model.columns)
    data = table.get_block(np.arange(len(model.columns)), slice(None)).T
    if any(is_categorical := [column.kind == "category" for column in model.columns]):
        # Codes have no order, so they must not colour the points.
        data = data.astype(object)
        data[:, is_categorical] = display_data[:, is_categorical].astype(str)
    return shap.Explanation(
        values=contributions[:, :-1],
        base_values=contributions[:, -1],
        data=data,
        display_data=display_data,
        feature_names=_find_column_names(estimator, final_estimator, X),
        output_names=output_names,
    )
