"""Projections and category pairs, through fitting, files and exports."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from sgbt import SGLBClassifier, SGLBRegressor, io, load_model

QUICK = {"n_chains": 4, "n_estimators": 60, "max_depth": 3, "random_state": 0, "n_jobs": 1}


def make_frame(n_rows, seed):
    """The target has an oblique step, a ratio, and an effect of a pair of categories alone."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n_rows, 3)), columns=["a", "b", "noise"])
    X["households"] = rng.lognormal(5, 1, n_rows)
    X["rooms"] = X.households * rng.lognormal(1, 0.2, n_rows)
    first, second = rng.integers(12, size=(2, n_rows))
    X["shop"], X["item"] = np.char.add("s", first.astype(str)), np.char.add("i", second.astype(str))
    effects = np.random.default_rng(0).normal(size=(12, 12))
    y = 2 * (X.a + 2 * X.b > 0) + X.rooms / X.households + effects[first, second]
    X.loc[::50, "a"], X.loc[::70, "shop"] = np.nan, None
    return X, y.to_numpy() + rng.normal(0, 0.1, n_rows)


X, y = make_frame(2500, 0)
X_NEW, Y_NEW = make_frame(2000, 1)
X_NEW.loc[:3, "item"], X_NEW.loc[4:7, "rooms"] = "unseen", [0, -1, np.inf, np.nan]


@pytest.fixture(scope="module")
def model():
    return SGLBRegressor(**QUICK, derived_features=True).fit(X, y)


def test_error_falls_and_intervals_cover(model):
    plain = SGLBRegressor(**QUICK).fit(X, y)
    assert 1 - model.score(X_NEW, Y_NEW) < 0.4 * (1 - plain.score(X_NEW, Y_NEW))
    low, high = model.predict_interval(X_NEW).T
    assert 0.87 < np.mean((low <= Y_NEW) & (high >= Y_NEW)) < 0.96


def test_chains_stay_plain_where_held_out_loss_does_not_fall():
    target = np.random.default_rng(0).random(len(X)) < np.where(X.b > 0, 0.9, 0.1)
    plain = SGLBClassifier(**QUICK).fit(X, target)
    derived = clone(plain).set_params(derived_features=True).fit(X, target)
    assert_array_equal(derived.predict_proba(X_NEW), plain.predict_proba(X_NEW))


def test_contributions_sum_to_prediction_in_the_original_columns(model):
    contributions = model.predict_contributions(X_NEW[:200])
    assert_allclose(contributions.sum(axis=1), model.predict(X_NEW[:200]), atol=1e-8)
    assert X.columns[np.abs(contributions[:, :-1]).mean(axis=0).argmin()] == "noise"
    assert X.columns[model.feature_importances_.argmin()] == "noise"


def test_file_and_pickle_keep_predictions(model, tmp_path):
    model.save_model(tmp_path / "model.json")
    for loaded in (load_model(tmp_path / "model.json"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(loaded.predict_interval(X_NEW), model.predict_interval(X_NEW))


@pytest.mark.parametrize("n_columns", [5, 7])
def test_onnx_matches_predict(n_columns):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = SGLBRegressor(**QUICK, derived_features=True).fit(X.iloc[:, :n_columns], y)
    assert model.model_.chains[0].joint_encodings
    session = onnxruntime.InferenceSession(io.to_onnx(model, dtype=float).SerializeToString())
    frame = X_NEW.iloc[:, :n_columns]
    inputs = {name: frame[[name]].to_numpy() for name in frame.select_dtypes("number")}
    inputs |= {name: frame[[name]].fillna("").to_numpy(object) for name in frame.columns[5:]}
    [prediction] = session.run(None, inputs if n_columns == 7 else {"X": frame.to_numpy()})
    assert_allclose(prediction, model.predict(frame), atol=1e-4)


def test_xgboost_export_is_refused_and_text_names_the_columns(model):
    with pytest.raises(ValueError, match="derived_features=True"):
        io.to_xgboost(model)
    text = io.to_text(model, max_trees=60)
    assert "statistic of (shop, item)" in text
    assert "* log(rooms)" in text


def test_warm_start_goes_on_with_the_features(model):
    continued = pickle.loads(pickle.dumps(model)).set_params(warm_start=True, n_estimators=90)
    assert continued.fit(X, y).score(X_NEW, Y_NEW) > model.score(X_NEW, Y_NEW) - 0.002
    assert continued.n_estimators_ > 60


def test_monotonic_column_is_in_no_projection():
    model = SGLBRegressor(**QUICK, derived_features=True, monotonic_cst={"b": 1}).fit(X, y)
    predictions = [model.predict(X_NEW.assign(b=value)) for value in np.linspace(-3, 3, 13)]
    assert (np.diff(predictions, axis=0) >= -1e-12).all()


@pytest.mark.parametrize(
    "parameters", [{"interaction_cst": "pairwise"}, {"n_chains": 1, "early_stopping": False}]
)
def test_conflicting_parameter_raises(parameters):
    with pytest.raises(ValueError, match=f"derived_features=True .*{next(iter(parameters))}"):
        SGLBRegressor(derived_features=True, **parameters).fit(X, y)
