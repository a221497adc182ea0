"""MAPIE's intervals over LightGBM, and its prediction sets over CatBoost, for the test rows."""

import numpy as np

from benchmarks import peers

CONFIDENCE_LEVEL = 0.9


def encode_features(split):
    """Return the training and test features as arrays, with dates as days."""
    date_columns = split.X.select_dtypes("datetime").columns
    X, X_test = (
        X.assign(**{name: (X[name] - split.X[name].min()).dt.days for name in date_columns})
        for X in (split.X, split.X_test)
    )
    return peers.encode_one_hot(X, X), peers.encode_one_hot(X_test, X)


def make_lightgbm(seed, n_threads):
    from lightgbm import LGBMRegressor

    return LGBMRegressor(random_state=seed, n_jobs=n_threads, verbose=-1)


def predict_cross_conformal_interval(split, seed, n_threads):
    from mapie.regression import CrossConformalRegressor

    X, X_test = encode_features(split)
    model = CrossConformalRegressor(
        make_lightgbm(seed, n_threads), CONFIDENCE_LEVEL, random_state=seed
    )
    return model.fit_conformalize(X, split.y).predict_interval(X_test)[1][:, :, 0]


def predict_split_conformal_interval(split, seed, n_threads):
    """Calibrate on the last 20% of the training rows, which are the latest in a time series."""
    from mapie.regression import SplitConformalRegressor

    X, X_test = encode_features(split)
    train, calibration = peers.split_validation_rows(X, split.y)
    model = SplitConformalRegressor(make_lightgbm(seed, n_threads).fit(*train), CONFIDENCE_LEVEL)
    return model.conformalize(*calibration).predict_interval(X_test)[1][:, :, 0]


def predict_enbpi_interval(split, seed, n_threads):
    from mapie.regression import TimeSeriesRegressor
    from mapie.subsample import BlockBootstrap

    X, X_test = encode_features(split)
    bootstrap = BlockBootstrap(n_resamplings=10, n_blocks=10, random_state=seed)
    model = TimeSeriesRegressor(make_lightgbm(seed, n_threads), cv=bootstrap).fit(X, split.y)
    return model.predict(X_test, ensemble=True, confidence_level=CONFIDENCE_LEVEL)[1][:, :, 0]


def predict_class_conditional_set(split, seed, n_threads):
    """Calibrate once per class (Mondrian conformal prediction), which MAPIE has no option for."""
    from catboost import CatBoostClassifier
    from mapie.classification import SplitConformalClassifier

    X, X_test = encode_features(split)
    train, (X_calibration, y_calibration) = peers.split_validation_rows(X, split.y)
    classifier = CatBoostClassifier(
        random_seed=seed, thread_count=n_threads, verbose=0, allow_writing_files=False
    ).fit(*train)

    def predict_membership(label):
        is_label = y_calibration == label
        model = SplitConformalClassifier(classifier, CONFIDENCE_LEVEL)
        model.conformalize(X_calibration[is_label], y_calibration[is_label])
        return model.predict_set(X_test)[1][:, label, 0]

    return np.column_stack([predict_membership(label) for label in np.unique(split.y)])
