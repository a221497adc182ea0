import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.compose import TransformedTargetRegressor
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.pipeline import make_pipeline

import sgbt
from sgbt import FederatedGBDTClassifier, SGLBRegressor

SHORT = {"n_estimators": 15, "n_chains": 1, "random_state": 0}
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "size": np.where(RNG.random(400) < 0.1, np.nan, RNG.normal(size=400)),
        "<city>": RNG.choice(["Oslo", "Lima", "7"], 400),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(RNG.integers(300, size=400), "D"),
        "is_new": RNG.random(400) < 0.5,
    }
)
Y = FRAME["size"].fillna(2) + 3 * (FRAME["<city>"] == "7") + FRAME["day"].dt.month + FRAME["is_new"]


@pytest.fixture(scope="module")
def model():
    return SGLBRegressor(**SHORT).fit(FRAME, Y)


def test_json_rows_in_any_key_order_equal_the_frame(model):
    text = (
        FRAME.iloc[:, ::-1]
        .assign(id=1)
        .to_json(orient="records", date_format="iso", double_precision=15)
    )
    rows, expected = json.loads(text), model.predict_interval(FRAME)
    np.testing.assert_allclose(model.predict_interval(rows), expected)
    np.testing.assert_allclose(model.predict_interval(rows[5]), expected[5:6])
    assert_array_equal(model.predict_interval(FRAME.iloc[:, ::-1].to_dict("list")), expected)


def test_fit_on_dicts_equals_fit_on_frame(model):
    fitted = SGLBRegressor(**SHORT).fit(FRAME.to_dict("records"), Y)
    assert_array_equal(fitted.predict(FRAME), model.predict(FRAME))


def test_invalid_dict_raises_error_that_names_its_cause(model):
    row = FRAME.iloc[0].to_dict()
    with pytest.raises(
        ValueError, match=r"Row 1 of X lacks the columns \['size'\], and has \['Size'\]"
    ):
        model.predict([row, {key.replace("size", "Size"): value for key, value in row.items()}])
    with pytest.raises(ValueError, match="'size' held numbers"):
        model.predict(row | {"size": "large"})
    with pytest.raises(TypeError, match="'size' holds a list"):
        model.predict(row | {"size": [1, 2]})
    with pytest.raises(ValueError, match="without column names"):
        SGLBRegressor(**SHORT).fit(np.eye(4), range(4)).predict(row)


def test_calibrated_pipeline_covers_after_supervised_selection():
    X, y = RNG.normal(size=(2900, 1500)), np.exp(RNG.normal(size=2900))
    pipeline = make_pipeline(SelectKBest(f_regression, k=40), SGLBRegressor(**SHORT))
    model = TransformedTargetRegressor(pipeline, func=np.log, inverse_func=np.exp).fit(
        X[:200], y[:200]
    )
    assert sgbt.calibrate(model, X[200:900], y[200:900]) is model
    low, high = sgbt.predict_distribution(model, X[900:]).interval(0.9).T
    assert 0.87 < np.mean((low <= y[900:]) & (y[900:] <= high)) < 0.93


def test_notebook_view_summarises_the_fit_and_escapes_text(model):
    assert "sgbt-summary" not in SGLBRegressor()._repr_html_()
    summary = model._repr_mimebundle_()["text/html"].partition("sgbt-summary")[2]
    assert "&lt;city&gt;" in summary
    assert "Intervals are available at the 95% level" in summary
    classifier = FederatedGBDTClassifier(n_estimators=2).fit(FRAME, np.where(Y > 7, "<img>", "a"))
    html = classifier._repr_html_()
    assert "Not differentially private" in html
    assert "<img>" not in html


def test_verbose_fit_redraws_one_bar_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setattr("sgbt.estimators.progress._PRINT_INTERVAL", 1e-9)
    SGLBRegressor(**SHORT | {"n_estimators": 10}, verbose=1).fit(FRAME, Y)
    output = capsys.readouterr().out
    assert "\r[##########..........] round 5 of 10" in output
    assert output.count("\n") == 1
