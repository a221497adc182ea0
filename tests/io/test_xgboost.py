"""Imports and exports compared with XGBoost's own predictions."""

import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xgboost
from numpy.testing import assert_allclose

from sgbt import Feature, io, load_model
from tests.helpers import (
    make_federated_regressor,
    make_single_chain_classifier,
    make_single_chain_regressor,
    predict_outputs,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:xgboost")

TOLERANCE = {"rtol": 2e-5, "atol": 2e-5}
OBJECTIVES = [
    {"objective": "reg:squarederror"},
    {"objective": "reg:absoluteerror"},
    {"objective": "reg:pseudohubererror", "huber_slope": 2},
    {"objective": "reg:quantileerror", "quantile_alpha": 0.8},
    {"objective": "count:poisson"},
    {"objective": "reg:gamma"},
    {"objective": "reg:tweedie", "tweedie_variance_power": 1.2},
    {"objective": "binary:logistic", "scale_pos_weight": 2},
    {"objective": "multi:softprob", "num_class": 2},
    {"objective": "multi:softprob", "num_class": 3},
]
BOOSTERS = [
    {},
    {"booster": "dart", "rate_drop": 0.4, "one_drop": 1},
    {"rate_drop": 0.5, "normalize_type": "forest", "num_parallel_tree": 2},
    {"num_parallel_tree": 3, "subsample": 0.7, "colsample_bytree": 0.6},
]
TREE_OPTIONS = [
    {"max_cat_to_onehot": 1},
    {"tree_method": "approx", "max_cat_to_onehot": 10},
    {"tree_method": "exact", "gamma": 1.0},
    {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 9, "base_score": 0.3},
]
DUMP_ARGUMENTS = {"objective": "reg:squarederror", "base_score": 0}
INTEGER_DTYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def make_data(rng, n_samples=200):
    X = pd.DataFrame(
        {
            "amount": rng.normal(size=n_samples).round(1),
            "count": pd.array(rng.integers(-3, 4, n_samples), dtype="Int64"),
            "flag": rng.random(n_samples) < 0.4,
            "color": pd.Categorical.from_codes(rng.integers(-1, 4, n_samples), list("rgbk")),
            "store": pd.Categorical(rng.choice([7, 3, 200], n_samples).astype(np.uint8)),
        }
    )
    y = X.amount + 2 * X.flag + X.color.cat.codes % 2 + (X.store == 7) + 0.3 * X["count"]
    for name, effect in (("amount", 2), ("count", -2)):
        is_missing = rng.random(n_samples) < 0.2
        X[name], y = X[name].mask(is_missing), y + effect * is_missing
    return X, y.to_numpy(float)


def train_booster(X, y, n_iterations=4, **parameters):
    matrix = xgboost.DMatrix(X, y, enable_categorical=True)
    return xgboost.train({"max_depth": 3, "nthread": 1} | parameters, matrix, n_iterations)


def write_dump(booster, directory):
    booster.dump_model(directory / "dump.json", dump_format="json")
    return directory / "dump.json"


@pytest.mark.parametrize("booster_index", range(len(BOOSTERS)))
@pytest.mark.parametrize("objective_index", range(len(OBJECTIVES)))
def test_model_and_dump_imports_match_xgboost(objective_index, booster_index, tmp_path):
    rng = np.random.default_rng([objective_index, booster_index])
    tree_options = TREE_OPTIONS[(objective_index + booster_index) % len(TREE_OPTIONS)]
    parameters = OBJECTIVES[objective_index] | BOOSTERS[booster_index] | tree_options
    (X, y), (X_test, _) = make_data(rng), make_data(rng)
    if parameters.get("tree_method") == "exact":
        X, X_test = X.iloc[:, :3], X_test.iloc[:, :3]
    objective, n_classes = parameters["objective"], parameters.get("num_class", 2)
    is_classification = objective.startswith(("binary", "multi"))
    y = pd.qcut(y, n_classes, labels=False) if is_classification else np.exp(y / 4)
    booster = train_booster(X, y, **parameters)
    expected = booster.predict(xgboost.DMatrix(X_test, enable_categorical=True))
    if objective == "binary:logistic":
        expected = np.column_stack([1 - expected, expected])

    learner = json.loads(booster.save_raw("json"))["learner"]
    dump_model = io.from_xgboost(
        write_dump(booster, tmp_path),
        objective=objective,
        base_score=json.loads(learner["learner_model_param"]["base_score"]),
        weight_drop=learner["gradient_booster"]["model"].get("weight_drop", 1),
        num_parallel_tree=parameters.get("num_parallel_tree", 1),
        classes=range(n_classes) if is_classification else None,
        features=list(X),
        categories={name: X[name].cat.categories for name in X.select_dtypes("category")},
    )
    assert_allclose(predict_outputs(dump_model, X_test), expected, **TOLERANCE)
    assert_allclose(predict_outputs(io.from_xgboost(booster), X_test), expected, **TOLERANCE)


def test_early_stopped_dart_import_matches_xgboost():
    X, y = make_data(np.random.default_rng(0))
    source = xgboost.XGBRegressor(
        n_estimators=30, rate_drop=0.3, early_stopping_rounds=2, enable_categorical=True, n_jobs=1
    ).fit(X, y, eval_set=[(X, 0.6 * y + 0.4 * y.mean())], verbose=False)
    assert 0 < source.best_iteration < source.get_booster().num_boosted_rounds() - 1
    assert_allclose(io.from_xgboost(source).predict(X), source.predict(X), **TOLERANCE)


def test_dart_file_with_separate_booster_layout_keeps_weights(tmp_path):
    X, y = make_data(np.random.default_rng(0))
    booster = train_booster(X, y, rate_drop=0.5, one_drop=1)
    document = json.loads(booster.save_raw("json"))
    trees = document["learner"]["gradient_booster"]
    weights = trees["model"].pop("weight_drop")
    document["learner"]["gradient_booster"] = {
        "name": "dart",
        "gbtree": trees,
        "weight_drop": weights,
    }
    (tmp_path / "dart.json").write_text(json.dumps(document))
    imported = io.from_xgboost(tmp_path / "dart.json")
    assert_allclose(imported.predict(X), booster.inplace_predict(X), **TOLERANCE)


@pytest.mark.parametrize("base_score", [1e-9, 0.99999, 1.0])
def test_extreme_logistic_base_score_matches_xgboost(base_score):
    X = np.arange(20.0)[:, None]
    booster = train_booster(X, X % 2, objective="binary:logistic", base_score=base_score)
    expected = booster.inplace_predict(X, predict_type="margin")
    assert_allclose(io.from_xgboost(booster).decision_function(X), expected, **TOLERANCE)


def test_export_preserves_extreme_logistic_intercept():
    X = np.arange(100.0)[:, None]
    y = X[:, 0] > 9
    model = make_single_chain_classifier(n_estimators=2).fit(
        X, y, sample_weight=np.where(y, 1, 1e-5)
    )
    actual = io.to_xgboost(model).inplace_predict(X, predict_type="margin")
    assert_allclose(actual, model.decision_function(X), **TOLERANCE)


@pytest.mark.parametrize(
    ("parameters", "n_targets", "message"),
    [
        ({"objective": "binary:logistic"}, 2, "several labels.*num_target=2"),
        ({"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9]}, 1, "num_target=2"),
        (
            {"objective": "multi:softprob", "num_class": 3, "multi_strategy": "multi_output_tree"},
            1,
            "leaf.*multi_strategy",
        ),
        ({"objective": "rank:ndcg"}, 1, "rank:ndcg"),
        ({"objective": "binary:logitraw"}, 1, "binary:logitraw"),
        ({"objective": "binary:hinge"}, 1, "binary:hinge"),
    ],
)
def test_unsupported_model_raises_value_error(parameters, n_targets, message):
    X = np.arange(30.0)[:, None]
    booster = train_booster(X, np.tile(X > 9, n_targets), **parameters)
    with pytest.raises(ValueError, match=message):
        io.from_xgboost(booster)


def test_unknown_model_field_raises_value_error(monkeypatch):
    booster = train_booster(*make_data(np.random.default_rng(0)))
    document = json.loads(booster.save_raw("json"))
    document["learner"]["gradient_booster"]["model"]["tree_scales"] = [2.0] * 4
    monkeypatch.setattr(booster, "save_raw", lambda raw_format: json.dumps(document))
    with pytest.raises(ValueError, match="unknown field `tree_scales`"):
        io.from_xgboost(booster)


def test_unknown_dump_field_raises_value_error(tmp_path):
    (tmp_path / "dump.json").write_text('[{"nodeid": 0, "leaf": 1, "scale": 2}]')
    with pytest.raises(ValueError, match="unknown field `scale`"):
        io.from_xgboost(tmp_path / "dump.json", **DUMP_ARGUMENTS)


@pytest.mark.parametrize(
    ("values", "arguments", "message"),
    [
        ([0.0, 1.0], {"weight_drop": [1, 1]}, r"weight_drop must .* shape \(4,\)"),
        ([0.0, 1.0], {"base_score": [1, 2]}, "Multiple targets"),
        ([0.0, 1.0], {"features": None}, r"\['x'\]. Pass features"),
        (
            [0.0, 1.0],
            {
                "objective": "multi:softprob",
            },
            "record classes",
        ),
        ([0.0, 1.0], {"num_parallel_tree": 3}, "4 trees.*multiple of 3"),
        (pd.Categorical([*"ab"]), {"categories": {"x": []}}, "Pass categories"),
    ],
)
def test_ambiguous_dump_raises_value_error(values, arguments, message, tmp_path):
    booster = train_booster(pd.DataFrame({"x": values}).iloc[[0, 1] * 10], [0, 1] * 10)
    with pytest.raises(ValueError, match=message):
        io.from_xgboost(
            write_dump(booster, tmp_path), **DUMP_ARGUMENTS | {"features": ["x"]} | arguments
        )


@pytest.mark.parametrize("tree_method", ["hist", "exact"])
def test_dump_with_missing_bools_raises_value_error(tree_method, tmp_path):
    X = pd.DataFrame({"x": pd.array([False, True, None] * 20, dtype="boolean")})
    booster = train_booster(X, [0, 1, 5] * 20, tree_method=tree_method)
    with pytest.raises(ValueError, match=r"bool column 'x'.*save_model"):
        io.from_xgboost(write_dump(booster, tmp_path), features=["x"], **DUMP_ARGUMENTS)


@pytest.mark.parametrize("seed", range(20))
def test_multiclass_dump_infers_num_parallel_tree(seed, tmp_path):
    rng = np.random.default_rng(seed)
    n_classes, X = int(rng.integers(2, 8)), rng.normal(size=(300, 5))
    booster = train_booster(
        X,
        (X @ rng.normal(size=(5, n_classes))).argmax(axis=1),
        n_iterations=int(rng.integers(4, 9)),
        objective="multi:softprob",
        num_class=n_classes,
        num_parallel_tree=1 + seed % 5,
        subsample=rng.choice([0.7, 1]),
        colsample_bytree=rng.choice([0.8, 1]),
        base_score=0,
    )
    model = io.from_xgboost(
        write_dump(booster, tmp_path),
        objective="multi:softprob",
        base_score=0,
        classes=range(n_classes),
        features=5,
    )
    assert_allclose(model.predict_proba(X), booster.inplace_predict(X), **TOLERANCE)


def test_multiclass_dump_without_layout_evidence_raises_value_error(tmp_path):
    (tmp_path / "dump.json").write_text(json.dumps([{"nodeid": 0, "leaf": 0.1}] * 6))
    with pytest.raises(ValueError, match="Pass the model's num_parallel_tree"):
        io.from_xgboost(
            tmp_path / "dump.json", objective="multi:softprob", base_score=0, classes=[0, 1, 2]
        )


@pytest.mark.parametrize("make_model", [make_single_chain_regressor, make_federated_regressor])
@pytest.mark.parametrize(("new_category", "dtype"), [(5, "uint8"), (-300, "int32")])
def test_category_dtype_survives_warm_start_and_storage(make_model, new_category, dtype, tmp_path):
    values, y = pd.Series([100, 2, 11] * 20), [0.0, 5.0, 2.0] * 20
    model = make_model(n_estimators=3).fit(
        values.astype("uint8").astype("category").to_frame("x"), y
    )
    X = values.replace(2, new_category).astype(dtype).astype("category").to_frame("x")
    model.set_params(warm_start=True, n_estimators=6).fit(X, y).save_model(tmp_path / "model.json")
    for restored in (load_model(tmp_path / "model.json"), pickle.loads(pickle.dumps(model))):
        assert_allclose(io.to_xgboost(restored).inplace_predict(X), model.predict(X), **TOLERANCE)


def test_private_model_does_not_record_the_category_dtype():
    X = pd.DataFrame({"x": pd.Categorical(np.array([1, 2] * 50, np.uint8))})
    model = make_federated_regressor(
        epsilon=1.0, features=[Feature("x", categories=[1, 2])], target_bounds=(0, 1)
    ).fit(X, [0.0, 1.0] * 50)
    assert model.model_.columns[0].integer_dtype is None


def test_too_few_declared_categories_raise_value_error():
    X = pd.DataFrame({"x": pd.Categorical([*"abc"] * 10)})
    booster = train_booster(X, [0, 0, 1] * 10)
    with pytest.raises(ValueError, match=r"lists 2 levels.*'x'.*code 2"):
        io.from_xgboost(booster, categories={"x": ["a", "b"]})


def test_export_with_empty_category_set_can_be_imported():
    X = pd.DataFrame({"x": pd.Categorical([*"abc"] * 20)})
    model = make_single_chain_regressor().fit(X, [0.0, 5.0, 2.0] * 20)
    subset = pd.DataFrame({"x": pd.Categorical(["a", None])})
    imported = io.from_xgboost(io.to_xgboost(model, subset))
    assert_allclose(imported.predict(subset), model.predict(subset), **TOLERANCE)


def test_dump_without_names_is_read_by_position(tmp_path):
    X = np.random.default_rng(0).normal(size=(100, 2))
    booster, names = train_booster(X, X.sum(axis=1), base_score=0), ["f1", "f2"]
    model = io.from_xgboost(write_dump(booster, tmp_path), features=names, **DUMP_ARGUMENTS)
    actual = model.predict(pd.DataFrame(X, columns=names))
    assert_allclose(actual, booster.inplace_predict(X), **TOLERANCE)


@pytest.mark.parametrize("dtype", [*INTEGER_DTYPES, "Int32", "str"])
def test_export_accepts_the_category_dtype_of_training(dtype):
    X = pd.DataFrame({"store": pd.Series([100, 2, 11] * 20).astype(dtype).astype("category")})
    model = make_single_chain_regressor().fit(X, [0.0, 5.0, 2.0] * 20)
    booster = io.to_xgboost(io.from_xgboost(io.to_xgboost(model)))
    assert_allclose(booster.inplace_predict(X), model.predict(X), **TOLERANCE)
    reloaded = xgboost.Booster(model_file=booster.save_raw())
    subset = X[1:3].apply(lambda series: series.cat.remove_unused_categories())
    actual = reloaded.predict(xgboost.DMatrix(subset, enable_categorical=True))
    assert_allclose(actual, model.predict(subset), **TOLERANCE)


@pytest.mark.parametrize("make_model", [make_single_chain_regressor, make_federated_regressor])
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_export_routes_unseen_blank_and_non_ascii_categories_of_x(make_model, library):
    X = pd.DataFrame({"city": ["Åre", "Zug", "東京", None] * 20})
    model = make_model().fit(X, [0.0, 5.0, 2.0, 9.0] * 20)
    values = ["東京", "Bern", " Zug", "Zug", "", "Åre"]
    if library == "pandas":
        X_test = pd.DataFrame({"city": pd.Categorical([*values, None])})
    else:
        X_test = pl.DataFrame({"city": pl.Series([*values, None], dtype=pl.Enum(values))})
    actual = io.to_xgboost(model, X_test).inplace_predict(X_test)
    assert_allclose(actual, model.predict(X_test), **TOLERANCE)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (pd.DataFrame({"store": [1, 2]}), "'store'.*categorical dtype"),
        (pd.DataFrame({"store": pd.Categorical([1.0, 2.0])}), "integer or string.*'store'"),
        (pd.DataFrame({"shop": pd.Categorical([1, 2])}), "feature names"),
    ],
)
def test_export_with_incompatible_x_raises_value_error(X, message):
    model = make_single_chain_regressor().fit(
        pd.DataFrame({"store": pd.Categorical([1, 2] * 20)}), [0, 1] * 20
    )
    with pytest.raises(ValueError, match=message):
        io.to_xgboost(model, X)


def test_dump_with_overflowed_threshold_raises_value_error(tmp_path):
    X = pd.DataFrame({"x": [0, 10**10] * 10})
    booster = train_booster(X, [0, 1] * 10, base_score=0)
    path = write_dump(booster, tmp_path)
    model = io.from_xgboost(path, features=["x"], **DUMP_ARGUMENTS)
    assert_allclose(model.predict(X), booster.inplace_predict(X), **TOLERANCE)
    # Before version 3.5, XGBoost wrote this threshold as an int32.
    path.write_text(path.read_text().replace(str(10**10), str(-(2**31))))
    with pytest.raises(ValueError, match="'x' overflowed int32"):
        io.from_xgboost(path, features=["x"], **DUMP_ARGUMENTS)


def test_non_ascii_categories_are_imported():
    X = pd.DataFrame({"city": pd.Categorical(["Åre", "Zug", "東京"] * 20)})
    booster = train_booster(X, [0.0, 5.0, 2.0] * 20)
    assert_allclose(io.from_xgboost(booster).predict(X), booster.inplace_predict(X), **TOLERANCE)
