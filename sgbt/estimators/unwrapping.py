"""Find the sgbt estimator inside scikit-learn's meta-estimators."""

import warnings
from functools import partial
from typing import Any

import numpy as np
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from sgbt._utils.arrays import Array
from sgbt.estimators.base import BaseBoosting
from sgbt.uncertainty.distribution import MultiTargetDistribution, PredictiveDistribution
from sgbt.uncertainty.transformed import TransformedDistribution


def _unwrap_model(model: Any, X: Any) -> tuple[Any, Any, list[Any]]:
    """Return the sgbt estimator, its input, and the target's transformers, outermost first."""
    target_transformers = []
    while not isinstance(model, BaseBoosting):
        if isinstance(model, Pipeline):
            for _, step in model.steps[:-1]:
                X = X if step is None or isinstance(step, str) else step.transform(X)
            model = model.steps[-1][1]
        elif isinstance(model, FrozenEstimator):
            model = model.estimator
        elif isinstance(model, TransformedTargetRegressor):
            check_is_fitted(model)
            target_transformers.append(model.transformer_)
            model = model.regressor_
        elif hasattr(model, "refit"):
            message = "This %(name)s must be fitted with refit=True."
            check_is_fitted(model, "best_estimator_", msg=message)
            model = model.best_estimator_
        else:
            raise TypeError(
                f"Found a {type(model).__name__}, which is neither an sgbt estimator, a pipeline "
                "nor a search."
            )
    check_is_fitted(model)
    return model, X, target_transformers


def unwrap(model: Any, X: Any) -> tuple[Any, Any]:
    """Return the sgbt estimator inside fitted pipelines and searches, and its input.

    Parameters
    ----------
    model : estimator
        An sgbt estimator, or fitted pipelines and searches that end in one.
    X : array-like, sparse matrix or data frame
        The input of ``model``.

    Returns
    -------
    estimator
        The sgbt estimator.
    X
        ``X`` after all transformers that precede the estimator.
    """
    estimator, X, target_transformers = _unwrap_model(model, X)
    if target_transformers:
        raise TypeError(
            "The estimator inside a TransformedTargetRegressor predicts the transformed target. "
            "Use sgbt.predict_distribution(model, X) for the original target."
        )
    return estimator, X


def calibrate(model: Any, X: Any, y: Any, sample_weight: Any = None) -> Any:
    """Calibrate the estimator inside a fitted pipeline, on rows that none of its steps has seen.

    A supervised step, such as ``SelectKBest`` or a search, has seen the targets of the rows that
    the estimator holds out, so its intervals and sets are too small until this is called.

    Parameters
    ----------
    model : estimator
        As in `predict_distribution`. It may also end in a classifier.
    X : array-like, sparse matrix or data frame
        New rows, as the input of ``model``.
    y : array-like
        Their target, before any transform.
    sample_weight : array-like of shape (n_samples,), default=None
        How many times each row counts.

    Returns
    -------
    estimator
        ``model``, which is changed in place.
    """
    estimator, X, transformers = _unwrap_model(model, X)
    for transformer in transformers:
        y = np.asarray(transformer.transform(np.reshape(np.asarray(y), (len(y), -1))))
        y = y[:, 0] if y.ndim == 2 and y.shape[1] == 1 else y
    estimator.calibrate(X, y, sample_weight)
    return model


def _apply_transforms(methods: list[Any], other_row: Array, index: int, values: Array) -> Array:
    """Pass ``values`` through each method, as target ``index`` beside those of ``other_row``.

    Values outside a domain become NaN.
    """
    matrix = np.tile(other_row.astype(values.dtype), (len(values), 1))
    matrix[:, index] = values
    # The distribution probes beyond the domain on purpose, so the warnings are not the user's.
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for method in methods:
            is_finite, output = np.isfinite(matrix).all(axis=1), matrix[:0]
            if is_finite.any():
                output = np.asarray(method(matrix[is_finite])).reshape(-1, len(other_row))
            matrix = np.full(matrix.shape, np.nan, np.result_type(output, np.float32))
            matrix[is_finite] = output
    return matrix[:, index].astype(float)


def _transform_targets(
    targets: list[PredictiveDistribution], transformers: list[Any]
) -> list[PredictiveDistribution]:
    outward = [step.inverse_transform for step in reversed(transformers)]
    inward = [step.transform for step in transformers]
    medians = np.array([target.median() for target in targets])
    inner_row = np.median(medians, axis=1)
    functions = [partial(_apply_transforms, outward, inner_row, i) for i in range(len(targets))]
    outer_row = np.array([f(inner_row[i, None])[0] for i, f in enumerate(functions)])
    for index, function in enumerate(functions if len(targets) > 1 else []):
        shifted = _apply_transforms(outward, medians.max(axis=1), index, inner_row[index, None])
        if not np.isclose(shifted, function(inner_row[index, None]), rtol=1e-6, atol=0):
            raise ValueError(
                "The target transform mixes the columns of y, and only each column's own "
                "distribution is known. Use a transform that acts on each column separately."
            )
    return [
        TransformedDistribution(target, f, partial(_apply_transforms, inward, outer_row, index))
        for index, (target, f) in enumerate(zip(targets, functions, strict=True))
    ]


def predict_distribution(model: Any, X: Any) -> PredictiveDistribution:
    """Predict the distribution of each row's target through scikit-learn's meta-estimators.

    Parameters
    ----------
    model : estimator
        A fitted sgbt regressor, inside any nesting of pipelines, searches, ``FrozenEstimator``
        and ``TransformedTargetRegressor``. A target transform must be monotone.
    X : array-like, sparse matrix or data frame
        The input of ``model``.

    Returns
    -------
    PredictiveDistribution
        The distributions of the original target. Under a nonlinear transform, their means differ
        from ``model.predict(X)``, which is the inverse transform of a mean. The transform also
        applies to the tails: ``exp`` turns exponential tails into power laws, which can dominate
        the moments and the CRPS.
    """
    estimator, X, transformers = _unwrap_model(model, X)
    if not hasattr(estimator, "predict_distribution"):
        name = type(estimator).__name__
        raise TypeError(f"{name} has no predictive distribution. Use predict_proba.")
    distribution = estimator.predict_distribution(X)
    if not transformers:
        return distribution
    targets = distribution.split_targets()
    transformed = _transform_targets(targets, transformers)
    return transformed[0] if len(targets) == 1 else MultiTargetDistribution(transformed)
