"""Random frames and parameters give the expected model, or the expected error."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier

from sgbt import ClippingBound, ReportFormat, load_model
from tests.helpers import make_estimators
from tests.serialization.stored import compute_all_outputs

COLUMNS = [
    lambda rng, n_rows: rng.normal(size=n_rows) * 10.0 ** rng.integers(-300, 300),
    lambda rng, n_rows: rng.choice(
        [np.nan, np.inf, -np.inf, 0, -0.0, 1.7e308, -1.7e308, 5e-324], n_rows
    ),
    lambda rng, n_rows: rng.integers(-(2**63), 2**63 - 1, n_rows),
    lambda rng, n_rows: rng.integers(3, size=n_rows).astype(np.uint8),
    lambda rng, n_rows: np.ones(n_rows),
    lambda rng, n_rows: [None] * n_rows,
    lambda rng, n_rows: pd.array(rng.choice([True, False, None], n_rows), dtype="boolean"),
    lambda rng, n_rows: rng.choice(
        np.array(["a", "b", "", " é", "\0", None], dtype=object), n_rows
    ),
    lambda rng, n_rows: [f"level {code}" for code in rng.integers(n_rows, size=n_rows)],
    lambda rng, n_rows: pd.Categorical(rng.choice([1.5, 2, np.nan], n_rows)),
    lambda rng, n_rows: pd.cut(rng.normal(size=n_rows), 3),
    lambda rng, n_rows: pd.to_datetime(rng.integers(2**62, size=n_rows)),
]
INVALID_COLUMNS = [
    lambda rng, n_rows: [[1, 2]] * n_rows,
    lambda rng, n_rows: np.ones(n_rows, complex),
    lambda rng, n_rows: [b"x", 1] * (n_rows // 2) + [1] * (n_rows % 2),
    lambda rng, n_rows: [10**400] * n_rows,
]
PARAMETER_VALUES = {
    "max_depth": [1, 9],
    "grow_policy": ["symmetric", "depthwise"],
    "max_bins": [2, 256],
    "learning_rate": [1e-9, 1.0, 1e6],
    "l2_regularization": [0, 1e30],
    "l1_regularization": [0.5],
    "min_child_weight": [3, 1e9],
    "max_delta_step": [0.1],
    "min_split_gain": [1e9],
    "subsample": [1e-9, 0.5],
    "max_features": [1e-9],
    "random_strength": [1e6],
    "categorical_features": [[0]],
    "monotonic_cst": [{"x0": 1}],
    "early_stopping": [True, False],
    "class_weight": ["balanced", {0: 0}, {1: 1e9}],
    "diffusion_temperature": ["posterior", 1e-6, 1e300],
    "model_shrink_rate": [0.9],
    "posterior_sampling": [True],
    "n_chains": [1, 7],
    "cv": [2],
    "min_samples_leaf": [1, 3],
    "clipping_bound": [1e-9, ClippingBound(1e9, 0.1)],
    "report": [ReportFormat(), ReportFormat(False, False, True, True, True)],
    "alpha": [1],
    "base_prediction": [3.0],
    "pipelined": [True],
}
LOSSES = ["squared_error", "absolute_error", "huber", "poisson", "gamma", "tweedie", "gaussian"]


def choose_option(rng, options):
    return options[rng.integers(len(options))]


def make_random_problem(seed):
    rng, model = np.random.default_rng(seed), make_estimators()[seed % 4]
    n_rows = choose_option(rng, [1, 2, 3, 17, 60, 200])
    column_factories = [
        choose_option(rng, INVALID_COLUMNS if rng.random() < 0.02 else COLUMNS)
        for _ in range(rng.integers(1, 5))
    ]
    X = pd.DataFrame(
        {
            f"x{index}": pd.Series(
                make_column(rng, n_rows),
                dtype=object if make_column is INVALID_COLUMNS[-1] else None,
            )
            for index, make_column in enumerate(column_factories)
        }
    )
    defaults = model.get_params()
    model.set_params(
        n_estimators=4,
        **{
            name: choose_option(rng, values)
            for name, values in PARAMETER_VALUES.items()
            if name in defaults and rng.random() < 0.15
        },
    )
    if is_classifier(model):
        y = rng.integers(choose_option(rng, [2, 2, 6]), size=n_rows)
    else:
        y = choose_option(
            rng, [rng.lognormal(0, 3, n_rows), rng.poisson(0.3, n_rows), np.zeros(n_rows)]
        ) * 10.0 ** rng.integers(-100, 100)
        model.set_params(loss=choose_option(rng, LOSSES))
    return (
        model,
        X,
        y,
        choose_option(rng, [None, None, rng.lognormal(0, 5, n_rows), rng.integers(3, size=n_rows)]),
    )


def list_expected_errors(model, X, y, weight):
    """Return the patterns of the acceptable error messages, or none for a valid problem."""
    parameters, patterns = model.get_params(), []
    is_declared_categorical = parameters["categorical_features"] == [0]
    for name, column in X.items():
        values = column.tolist()
        if isinstance(values[0], list):
            patterns.append(f"Column '{name}' holds a list")
        elif name == "x0" and is_declared_categorical:
            continue
        elif isinstance(values[0], complex):
            patterns.append(f"Complex data not supported, but column '{name}'")
        elif isinstance(values[0], bytes):
            patterns.append(f"Column '{name}' holds a bytes")
        elif isinstance(values[0], int) and values[0] > 10**308:
            patterns.append(f"Column '{name}' holds a number too large")
    has_labels = X.x0.dtype == "category" or any(isinstance(value, str) for value in X.x0)
    has_values = (X.x0.notna() & (X.x0 != "")).any()
    if parameters["monotonic_cst"] and has_values and (is_declared_categorical or has_labels):
        patterns.append("monotonic_cst.*categorical")
    if parameters.get("posterior_sampling"):
        patterns += [
            f"posterior_sampling=True.*conflicts with {name}"
            for name in ("diffusion_temperature", "model_shrink_rate")
            if parameters[name] != "auto"
        ]
    if parameters["learning_rate"] == 1e6 and (
        parameters.get("posterior_sampling")
        or parameters.get("model_shrink_rate") == 0.9
        or parameters.get("diffusion_temperature") == 1e-6
    ):
        patterns.append("would multiply the model by -")
    if parameters.get("cv") == 2:
        folds = np.array_split(np.ones(len(y)) if weight is None else weight, 2)
        if not all(fold.any() for fold in folds):
            patterns.append("n_splits=2|cv has no training row")
    labels = y if weight is None else y[weight > 0]
    if not len(labels):
        return [*patterns, "sample_weight is zero for every row"]
    if is_classifier(model):
        classes = set(labels.tolist())
        if len(classes) == 1:
            patterns.append("only one class")
        class_weight = parameters["class_weight"]
        if isinstance(class_weight, dict) and not class_weight.keys() <= classes:
            patterns.append("class_weight has the key")
        if parameters["monotonic_cst"] and len(classes) > 2:
            patterns.append("monotonic_cst")
        if parameters.get("base_prediction") == 3.0 and len(classes) > 2:
            patterns.append("base_prediction")
    elif parameters["loss"] == "gamma" and not labels.all():
        patterns.append("Tweedie.* is not defined for the value 0|y holds zero")
    return patterns


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(200))
def test_random_problem_fits_or_raises_expected_error(seed, tmp_path):
    model, X, y, weight = make_random_problem(seed)
    if patterns := list_expected_errors(model, X, y, weight):
        with pytest.raises((ValueError, TypeError), match="|".join(patterns)):
            model.fit(X, y, weight)
        return
    results = compute_all_outputs(model.fit(X, y, weight), X)
    assert all(np.isfinite(result).all() for result in results.values())
    if is_classifier(model):
        assert_array_equal(model.classes_, np.unique(y if weight is None else y[weight > 0]))
        assert_allclose(results["predict_proba"].sum(axis=1), 1)
    assert_array_equal(model.predict(X[::-1])[::-1], results["predict"])
    model.save_model(tmp_path / "model.json")
    for name, result in compute_all_outputs(load_model(tmp_path / "model.json"), X).items():
        assert_array_equal(result, results[name])
