"""Adapters for the peer libraries. Each ``fit_*`` returns a function from X to predictions."""

from importlib.util import find_spec

import numpy as np
import pandas as pd

from sgbt import FederatedGBDTClassifier, FederatedGBDTRegressor, SGLBClassifier, SGLBRegressor


def is_installed(module):
    if find_spec(module) is None:
        print(f"{module} is not installed, so it is skipped.")
        return False
    return True


def get_text_columns(X):
    is_frame = isinstance(X, pd.DataFrame)
    return [name for name in X if not pd.api.types.is_numeric_dtype(X[name])] if is_frame else []


def convert_text_to_categories(X, X_train):
    """Convert the text columns of ``X`` to categoricals with the categories of ``X_train``."""
    dtypes = {name: X_train[name].astype("category").dtype for name in get_text_columns(X_train)}
    return X.astype(dtypes) if dtypes else X


def fill_missing_text(X):
    return X.fillna(dict.fromkeys(get_text_columns(X), "missing")) if get_text_columns(X) else X


def split_validation_rows(X, y):
    """Return ``(X, y)`` for the first 80% of the rows, and for the last 20%."""
    n_train = len(y) * 4 // 5
    return (X[:n_train], y[:n_train]), (X[n_train:], y[n_train:])


def make_sglb_estimator(split, **parameters):
    return (SGLBRegressor if split.task == "regression" else SGLBClassifier)(**parameters)


def make_predictor(model, split, preprocess=lambda X: X):
    method = model.predict if split.task == "regression" else model.predict_proba
    return lambda X: method(preprocess(X))


def fit_sgbt(split, **parameters):
    X_val, y_val = split.validation or (None, None)
    model = make_sglb_estimator(split, **parameters).fit(
        split.X, split.y, split.sample_weight, X_val=X_val, y_val=y_val
    )
    return make_predictor(model, split)


def is_log_link(loss):
    return any(word in str(loss).lower() for word in ("poisson", "gamma", "tweedie"))


def fit_catboost(split, **parameters):
    import catboost

    is_regression = split.task == "regression"
    estimator_class = catboost.CatBoostRegressor if is_regression else catboost.CatBoostClassifier
    model = estimator_class(verbose=0, allow_writing_files=False, **parameters)
    # CatBoost shrinks the intercept with the model, so it gets a centred target.
    center = (
        split.y.mean() if is_regression and not is_log_link(parameters.get("loss_function")) else 0
    )
    model.fit(
        fill_missing_text(split.X),
        split.y - center,
        cat_features=get_text_columns(split.X),
        sample_weight=split.sample_weight,
        eval_set=split.validation and (split.validation[0], split.validation[1] - center),
    )
    predict = make_predictor(model, split, fill_missing_text)
    # For a multi-output loss, output 0 is the mean.
    return lambda X: (
        predict(X).reshape(X.shape[0], -1)[:, 0] + center if is_regression else predict(X)
    )


def fit_hessboost(split, n_iterations, **parameters):
    import hessboost

    parameters = {
        "regression": {"objective": "reg:squarederror"},
        "binary": {"objective": "binary:logistic"},
        "multiclass": {"objective": "multi:softprob", "num_class": int(split.y.max()) + 1},
    }[split.task] | parameters
    # Its noise has the target's units, so it gets a standardised target.
    is_scaled = split.task == "regression" and not is_log_link(parameters["objective"])
    center, scale = (split.y.mean(), split.y.std()) if is_scaled else (0, 1)

    def make_dmatrix(X, y, weight=None):
        return hessboost.DMatrix(
            convert_text_to_categories(X, split.X), (y - center) / scale, weight=weight
        )

    early_stopping_parameters = (
        {"evals": [(make_dmatrix(*split.validation), "validation")], "early_stopping_rounds": 10}
        if split.validation
        else {}
    )
    booster = hessboost.train(
        parameters,
        make_dmatrix(split.X, split.y, split.sample_weight),
        n_iterations,
        verbose_eval=False,
        **early_stopping_parameters,
    )
    return lambda X: (
        center + scale * np.asarray(booster.predict(convert_text_to_categories(X, split.X)))
    )


def fit_lightgbm(split, **parameters):
    import lightgbm

    estimator_class = (
        lightgbm.LGBMRegressor if split.task == "regression" else lightgbm.LGBMClassifier
    )
    validation = {}
    if split.validation:
        X_val, y_val = split.validation
        validation = {"eval_X": convert_text_to_categories(X_val, split.X), "eval_y": y_val}
    model = estimator_class(verbose=-1, **parameters).fit(
        convert_text_to_categories(split.X, split.X), split.y, **validation
    )
    return make_predictor(model, split, lambda X: convert_text_to_categories(X, split.X))


def fit_catboost_uncertainty(split, early_stopping, seed, n_threads):
    """Return a function from X to the mean, the predictive variance and the knowledge variance."""
    import catboost

    X, center, scale = fill_missing_text(split.X), split.y.mean(), split.y.std()
    y = (split.y - center) / scale
    model = catboost.CatBoostRegressor(
        loss_function="RMSEWithUncertainty",
        posterior_sampling=True,
        random_seed=seed,
        thread_count=n_threads,
        verbose=0,
        allow_writing_files=False,
        cat_features=get_text_columns(X),
    )
    if early_stopping:
        train, validation = split_validation_rows(X, y)
        model.fit(*train, eval_set=validation, early_stopping_rounds=50)
    else:
        model.fit(X, y)

    def predict(X):
        mean, knowledge, noise = model.virtual_ensembles_predict(
            fill_missing_text(X),
            prediction_type="TotalUncertainty",
            virtual_ensembles_count=min(10, model.tree_count_ // 4),
        ).T
        return center + scale * mean, scale**2 * (knowledge + noise), scale**2 * knowledge

    return predict


def encode_one_hot(X, X_train):
    """One-hot encode ``X``, and impute missing values with the medians of ``X_train``."""
    encoded_train = pd.get_dummies(X_train, dtype=float)
    return (
        pd.get_dummies(X, dtype=float)
        .reindex(columns=encoded_train.columns, fill_value=0.0)
        .fillna(encoded_train.median())
        .to_numpy(float)
    )


def make_federated_estimator(split, **parameters):
    estimator_class = (
        FederatedGBDTRegressor if split.task == "regression" else FederatedGBDTClassifier
    )
    return estimator_class(**parameters)
