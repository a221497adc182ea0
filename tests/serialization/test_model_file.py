import inspect
import json
import os
import pickle
import pickletools
import re
import subprocess
import sys
from datetime import date
from decimal import Decimal
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import KFold

import sgbt
from sgbt import ClippingBound, Feature, ReportFormat, load_model
from sgbt.serialization import files
from sgbt.serialization.encoding import decode_array, encode_array
from tests.helpers import (
    make_federated_classifier,
    make_mixed_frame,
    make_regression_data,
    make_single_chain_classifier,
    make_single_chain_regressor,
)
from tests.losses.custom import Expectile
from tests.serialization.stored import MODEL_DIRECTORY, ROWS, compute_all_outputs, fit_small_models

SUBPROCESS_CODE = """
import pickle, sys
from pathlib import Path
from sgbt import load_model
from tests.serialization.stored import ROWS, compute_all_outputs
for path in Path(sys.argv[1]).glob("*.json"):
    models = load_model(path), pickle.loads(path.with_suffix(".pickle").read_bytes())
    outputs = [compute_all_outputs(model, ROWS) for model in models]
    path.with_suffix(".out").write_bytes(pickle.dumps(outputs))
"""


@pytest.fixture(scope="module")
def models():
    return fit_small_models()


def test_file_and_pickle_round_trips_preserve_outputs_across_processes(models, tmp_path):
    for index, model in enumerate(models):
        model.save_model(tmp_path / f"{index}.json")
        (tmp_path / f"{index}.pickle").write_bytes(pickle.dumps(model))
    subprocess.run(
        [sys.executable, "-c", SUBPROCESS_CODE, tmp_path], check=True, cwd=Path(__file__).parents[2]
    )
    for index, model in enumerate(models):
        for results in pickle.loads((tmp_path / f"{index}.out").read_bytes()):
            np.testing.assert_equal(results, compute_all_outputs(model, ROWS))
        loaded = load_model(tmp_path / f"{index}.json")
        for name in vars(model).keys() - {"model_", "calibration_"}:
            np.testing.assert_equal(getattr(loaded, name), getattr(model, name))


@pytest.mark.parametrize(
    "path",
    [*sorted(MODEL_DIRECTORY.glob("v*/*.json")), *sorted(MODEL_DIRECTORY.glob("v*/*.pickle"))],
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_stored_models_reproduce_expected_outputs(path):
    model = load_model(path) if path.suffix == ".json" else pickle.loads(path.read_bytes())
    results = compute_all_outputs(model, ROWS)
    stored = json.loads(path.with_suffix(".expected").read_text())
    if "mean" in stored:
        # Version 1 stored the members' mean, which disagreed with the prediction.
        stored["mean"] = stored.get("predict_proba", stored["predict"])
    for name, expected in stored.items():
        assert_allclose(results[name], expected, rtol=1e-10, atol=1e-12, err_msg=name)


def test_pickle_refers_only_to_public_names(models):
    for model in models:
        texts = [
            argument
            for _, argument, _ in pickletools.genops(pickle.dumps(model))
            if isinstance(argument, str)
        ]
        names = {text for text in texts if text.startswith(("sgbt", "numpy"))}
        assert {name.partition(":")[0] for name in names} == {"sgbt", "sgbt._utils.imports"}
        assert f"class {type(model).__name__}(" in inspect.getsource(type(model))
        assert type(model).__name__ in sgbt.__all__


@pytest.mark.parametrize(
    "random_state", [0, None, np.random.RandomState(0)], ids=["seed", "none", "generator"]
)
def test_warm_start_from_file_equals_uninterrupted_fit(random_state, tmp_path):
    X, y = make_mixed_frame()
    model = make_single_chain_regressor(
        n_estimators=10, random_state=random_state, warm_start=True
    ).fit(X, y)
    model.save_model(tmp_path / "model.json")
    resumed_model = load_model(tmp_path / "model.json").set_params(n_estimators=30).fit(X, y)
    uninterrupted_model = (
        make_single_chain_regressor() if random_state == 0 else model.set_params(n_estimators=30)
    )
    assert_array_equal(resumed_model.predict(X), uninterrupted_model.fit(X, y).predict(X))


def test_round_trip_preserves_parameter_types(tmp_path):
    X, y = make_mixed_frame()
    X["c"] = np.datetime64("2024-01-01") + (X.c * 100).to_numpy().astype("m8[D]")
    dates = np.datetime64("2020-01-01", "us"), np.datetime64("2030-01-01", "us")
    features = [
        Feature("a", (-3, 3), int, 4, "random"),
        Feature("c", dates),
        Feature("city", categories={"Oslo", "Lima"}),
    ]
    model = make_federated_classifier(
        features=features,
        class_weight={True: 2},
        clipping_bound=ClippingBound(9, 0.9),
        report=ReportFormat(),
        loss=sgbt.losses.SmoothZeroOne(0.3),
    )
    model.fit(X, y > 0).save_model(tmp_path / "model.json")
    assert load_model(tmp_path / "model.json").get_params() == model.get_params()


def test_model_with_cv_splitter_round_trips(tmp_path):
    X, y = make_regression_data()
    model = make_single_chain_regressor(cv=KFold(3), early_stopping=True).fit(X, y)
    model.save_model(tmp_path / "model.json")
    assert_array_equal(
        load_model(tmp_path / "model.json").predict_interval(X), model.predict_interval(X)
    )


def test_custom_loss_pickles_and_is_rejected_by_save_model(tmp_path):
    X, y = make_regression_data()
    model = make_single_chain_regressor(loss=Expectile()).fit(X, y)
    assert isinstance(pickle.loads(pickle.dumps(model)).model_.loss, Expectile)
    with pytest.raises(ValueError, match=r"Expectile.*pickle"):
        model.save_model(tmp_path / "model.json")


def test_failed_save_keeps_existing_file(models, tmp_path, monkeypatch):
    path = tmp_path / "model.json"
    models[0].save_model(path)
    expected_content = path.read_bytes()

    def raise_disk_full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        models[1].save_model(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [expected_content]


def test_reformatted_file_loads(models, tmp_path):
    path = tmp_path / "model.json"
    models[0].save_model(path)
    path.write_text(
        json.dumps(json.loads(path.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n"
    )
    assert_array_equal(load_model(path).predict(ROWS), models[0].predict(ROWS))


@pytest.mark.parametrize(
    ("corrupt_text", "message"),
    [
        (lambda text: text[: len(text) // 2], "invalid"),
        (lambda text: "", "invalid"),
        (lambda text: "[" * 10**6, "invalid"),
        (lambda text: "[]", "not an sgbt model"),
        (lambda text: text.replace('"version": 2', '"version": 99'), "version 99.*Upgrade"),
        (lambda text: text.replace("Oslo", "Olso"), "checksum"),
    ],
)
def test_invalid_file_raises_value_error(models, corrupt_text, message, tmp_path):
    path = tmp_path / "model.json"
    models[0].save_model(path)
    path.write_text(corrupt_text(path.read_text()))
    with pytest.raises(ValueError, match=message):
        load_model(path)


@pytest.mark.parametrize(
    ("keys", "value", "expected"),
    [
        (
            ["model", "chains", 1, "shrinkage_factors"],
            1.5,
            "chains[1].shrinkage_factors[2] must be in (0, 1], got 1.5.",
        ),
        (
            ["model", "chains", 2, "trees", "gain"],
            np.inf,
            "chains[2].trees.gain[2] must be finite, got inf.",
        ),
        (
            ["model", "chains", 0, "averaging_fraction"],
            -1.0,
            "chains[0].averaging_fraction must be in [0, 1], got -1.0.",
        ),
        (
            ["calibration", "novelty", "ranks", "values"],
            np.nan,
            "calibration.novelty.ranks.values[2] must be finite, got nan.",
        ),
    ],
)
def test_invalid_field_error_names_path_index_and_value(models, keys, value, expected, tmp_path):
    path = tmp_path / "model.json"
    models[0].save_model(path)
    content = files.read_document(path, "sgbt model")
    parent = reduce(getitem, keys[:-1], content["state"])
    if isinstance(parent[keys[-1]], dict):
        array = decode_array(parent[keys[-1]])
        array[2] = value
        value = encode_array(array)
    parent[keys[-1]] = value
    files.write_document(path, "sgbt model", content)
    with pytest.raises(ValueError, match=re.escape(f"{path} is invalid: {expected}")):
        load_model(path)


def test_oversized_file_raises_value_error(tmp_path):
    with (tmp_path / "model.json").open("wb") as file:
        file.truncate(files.MAX_FILE_BYTES + 1)
    with pytest.raises(ValueError, match="limit"):
        load_model(tmp_path / "model.json")


def iterate_entries(document):
    for key in range(len(document)) if isinstance(document, list) else document:
        if key != "history":
            yield document, key
            if isinstance(document[key], dict | list):
                yield from iterate_entries(document[key])


def mutate_content(content, rng):
    entries = list(iterate_entries(content))
    container, key = entries[rng.integers(len(entries))]
    if key == "data" and (array := decode_array(container)).size:
        extremes = [np.nan, np.inf, -1.0] if array.dtype == float else [-1, 0, 1, 7, 2**62]
        array.flat[rng.integers(array.size)] = extremes[rng.integers(len(extremes))]
        container.update(encode_array(array))
    elif rng.random() < 0.2:
        del container[key]
    else:
        container[key] = [None, -1, 0, 10**12, "x", [], {}, [0], True, "inf"][rng.integers(10)]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(8))
def test_mutated_file_with_valid_checksum_raises_or_predicts_without_nan(models, seed, tmp_path):
    rng, path, n_rejected = np.random.default_rng(seed), tmp_path / "model.json", 0
    mutated_path = tmp_path / "edited.json"
    models[seed % 4].save_model(path)
    for _ in range(60):
        content = files.read_document(path, "sgbt model")
        mutate_content(content, rng)
        files.write_document(mutated_path, "sgbt model", content)
        try:
            mutated_model = load_model(mutated_path)
        except ValueError:
            n_rejected += 1
            continue
        if list(getattr(mutated_model, "feature_names_in_", ROWS.columns)) == list(ROWS.columns):
            assert not any(
                np.isnan(result).any()
                for result in compute_all_outputs(mutated_model, ROWS).values()
            )
    assert n_rejected > 30


@pytest.mark.parametrize(
    "labels",
    [pd.interval_range(0, 2), [Decimal("0.5"), Decimal(2)], [date(2024, 1, 1), date(2025, 1, 1)]],
    ids=["interval", "decimal", "date"],
)
def test_object_labels_survive_pickling_and_are_rejected_by_save_model(labels, tmp_path):
    X, y = make_regression_data()
    y = np.array(list(labels), dtype=object)[(y > 0).astype(int)]
    model = make_single_chain_classifier().fit(X, y)
    loaded = pickle.loads(pickle.dumps(model))
    assert list(loaded.classes_) == list(labels)
    assert_array_equal(loaded.predict(X), model.predict(X))
    with pytest.raises(ValueError, match=rf"{type(labels[0]).__name__}.*pickle"):
        model.save_model(tmp_path / "model.json")
