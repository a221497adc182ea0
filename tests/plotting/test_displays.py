import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import shap
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.pipeline import make_pipeline

from sgbt import Feature, plotting
from tests.helpers import (
    make_classification_data,
    make_estimators,
    make_federated_regressor,
    make_mixed_frame,
    make_regression_data,
    make_target,
)

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(params=[0, 1], ids=["regressor", "classifier"])
def fitted(request):
    model, (X, y) = make_estimators()[request.param], make_mixed_frame(600)
    y = make_target(model, y)
    return model.fit(X[:300], y[:300]), X[300:], y[300:]


def test_the_interval_plot_marks_the_rows_outside():
    X, y = make_regression_data(500)
    pipeline = make_pipeline(make_estimators()[0]).fit(X[:300], y[:300])
    low, high = pipeline[-1].predict_interval(X[300:]).T
    display = plotting.IntervalDisplay.from_estimator(pipeline, X[300:], y[300:])
    assert len(display.ax_.collections[-1].get_offsets()) == np.sum(
        (y[300:] < low) | (y[300:] > high)
    )


def test_coverage_rises_with_the_level(fitted):
    display = plotting.CoverageDisplay.from_estimator(*fitted)
    assert np.diff(display.coverage).min() >= 0
    assert (display.coverage > display.levels - 0.1).all()


def test_the_rejection_curves_start_at_the_error_of_all_rows(fitted):
    model, X, y = fitted
    error = np.mean((model.predict(X) - y) ** 2) ** (1 if hasattr(model, "classes_") else 0.5)
    display = plotting.RejectionDisplay.from_estimator(*fitted)
    assert_allclose([curve[0] for curve in display.errors.values()], error)


def test_learning_curves_show_every_chain(fitted):
    assert len(plotting.LearningCurveDisplay.from_estimator(fitted[0]).ax_.lines) == 2 * 3


def test_federated_learning_curves_need_validation():
    X, y = make_regression_data()
    with pytest.raises(ValueError, match="X_val"):
        plotting.LearningCurveDisplay.from_estimator(
            make_federated_regressor(early_stopping=False).fit(X, y)
        )
    [curve] = plotting.LearningCurveDisplay.from_estimator(
        make_federated_regressor().fit(X, y, X_val=X, y_val=y)
    ).curves.values()
    assert curve[0].tolist() == list(range(1, 11))


@pytest.mark.parametrize("by_contributions", [False, True])
def test_column_names_stay_text(by_contributions):
    X, y = make_mixed_frame()
    X = X.rename(columns={"a": r"$\not math$"})
    display = plotting.ImportanceDisplay.from_estimator(
        make_federated_regressor().fit(X, y), X if by_contributions else None
    )
    display.figure_.canvas.draw()
    assert {label.get_text() for label in display.ax_.get_yticklabels()} == set(X.columns)


def test_the_privacy_plot_refits_at_each_epsilon():
    X, y = make_regression_data(1000)
    model = make_federated_regressor(
        features=[Feature(j, (-4, 4)) for j in range(3)], target_bounds=(-8, 8), noise_seed=0
    )
    display = plotting.PrivacyDisplay.from_estimator(
        model, X, y, X, y, epsilons=[0.05, 5], n_repeats=1
    )
    assert display.scores[0] < display.scores[1] < display.score_without_privacy


@pytest.mark.filterwarnings("ignore")
def test_shaps_plots_accept_the_contributions():
    X, y = make_regression_data()
    values = make_federated_regressor().fit(X, y).predict_contributions(X)
    explanation = shap.Explanation(values[:, :-1], values[:, -1], X, feature_names=list("abcd"))
    assert shap.plots.beeswarm(explanation, show=False).get_yticklabels()[-1].get_text() == "a"


def test_coverage_by_class_matches_prediction_sets():
    X, y = make_classification_data(600, n_classes=3)
    labels = np.array([r"$\bad$", "_b", "c"])[y]
    model = make_estimators()[1].fit(X[:300], labels[:300])
    display = plotting.CoverageDisplay.from_estimator(
        model, X[300:], labels[300:], groups=labels[300:], name=r"$\bad$"
    )
    display.figure_.canvas.draw()
    sets = model.predict_set(X[300:])
    expected = [sets[y[300:] == index, index].mean() for index in range(3)]
    assert_allclose(display.ax_.lines[-1].get_xdata(), expected)
    assert display.ax_.get_yticklabels()[0].get_text() == rf"$\bad$ (n = {sum(y[300:] == 0)})"


def test_coverage_by_group_has_each_level(fitted):
    groups = fitted[1]["flag"]
    display = plotting.CoverageDisplay.from_estimator(*fitted, groups=groups, levels=[0.5, 0.8])
    assert display.subset_sizes.tolist() == [sum(~groups), sum(groups)]
    assert_allclose(display.subset_coverage @ display.subset_sizes / 300, display.coverage)


def test_coverage_plot_draws_only_largest_groups():
    groups = np.arange(40).repeat(np.arange(1, 41))
    intervals = np.tile([0, 20], (len(groups), 1))
    display = plotting.CoverageDisplay.from_predictions(groups, intervals, groups=groups)
    assert display.subset_coverage.tolist() == [[1] * 21 + [0] * 19]
    assert display.ax_.lines[-1].get_xdata().tolist() == [1] * 11 + [0] * 19


@pytest.mark.parametrize(
    "periods",
    [
        pd.Series([2020, 2021, 2022]),
        pd.Series(pd.date_range("2020", periods=3)),
        pd.Series(pd.date_range("2020", periods=3, tz="Asia/Tokyo")),
        pd.Series(pd.date_range("2020", periods=3).date),
    ],
    ids=["number", "datetime", "timezone", "date"],
)
def test_coverage_by_time_sorts_rows_and_keeps_ties_together(periods):
    y = np.random.default_rng(0).permutation(np.arange(3).repeat([500, 100, 300]))
    display = plotting.CoverageDisplay.from_predictions(
        y, np.tile([1, 2], (900, 1)), time=periods.iloc[y]
    )
    display.figure_.canvas.draw()
    assert display.subset_sizes.tolist() == [500, 100, 300]
    assert display.ax_.lines[-1].get_ydata().tolist() == [0, 1, 1]
    assert len(set(display.subset_labels)) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [0, 1], "time": [0, 1]}, "only one"),
        ({"groups": [0]}, "groups should be a 1d array"),
        ({"time": ["May", "June"]}, "numbers or dates"),
        ({"time": [0, np.nan]}, "time contains NaN"),
    ],
)
def test_invalid_groups_or_time_raise_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        plotting.CoverageDisplay.from_predictions([0, 1], [[0, 1], [0, 1]], **options)


@pytest.fixture(scope="module")
def survival_fit():
    X, y = make_regression_data(200)
    bounds = np.exp([y.clip(max=1), np.where(y < 1, y, np.inf)]).T
    return make_estimators()[0].set_params(loss="aft", n_estimators=4).fit(X, bounds), X, bounds


def test_survival_curves_match_each_row(survival_fit):
    model, X, _ = survival_fit
    display = plotting.SurvivalCurveDisplay.from_estimator(make_pipeline(model), X[:3])
    assert len(display.ax_.lines) == 3
    for row, line in zip(X, display.ax_.lines, strict=False):
        times, survival = line.get_data()
        assert_allclose(survival, model.predict_distribution(row[None]).ccdf(times))


def test_survival_groups_have_mean_and_kaplan_meier_curves():
    y = [[1, 1], [2, np.inf], [3, 3], [4, np.inf], [5, 5]]
    groups, means = [r"$\bad$"] * 4 + ["_b"], np.arange(5.0)
    display = plotting.SurvivalCurveDisplay.from_predictions(
        y, stats.Normal(mu=means), groups=groups, times=[3, 1]
    )
    display.figure_.canvas.draw()
    survival = stats.norm.sf([1, 3], means[:, None])
    assert_allclose(display.survival, [survival[:4].mean(axis=0), survival[4]])
    assert_allclose(display.ax_.lines[2].get_data(), [range(5), [1, 3 / 4, 3 / 4, 3 / 8, 3 / 8]])
    labels = [text.get_text() for text in display.ax_.get_legend().get_texts()]
    assert labels == [r"$\bad$", "_b", "Kaplan-Meier"]


@pytest.mark.parametrize(
    ("y", "means", "times", "message"),
    [
        ([[1, 1], [1, 2]], [0, 0], None, "row 1 of y is left- or interval-censored"),
        (None, range(11), None, "at most 10 curves"),
        (None, [[0, 0]], None, "several targets"),
        (None, [0], 5, "at least 2 values"),
    ],
)
def test_invalid_survival_input_raises_value_error(y, means, times, message):
    with pytest.raises(ValueError, match=message):
        plotting.SurvivalCurveDisplay.from_predictions(y, stats.Normal(mu=means), times=times)


@pytest.mark.parametrize("name", ["IntervalDisplay", "CoverageDisplay", "RejectionDisplay"])
def test_error_plots_reject_censored_durations(survival_fit, name):
    with pytest.raises(ValueError, match="censored durations"):
        getattr(plotting, name).from_estimator(*survival_fit)


def test_plots_average_or_reject_several_targets():
    X, _ = make_regression_data(200)
    y = X[:, 2:] * [1, 1000]
    model = make_estimators()[0].set_params(n_estimators=6).fit(X, y)
    low, high = model.predict_interval(X).T
    display = plotting.CoverageDisplay.from_estimator(model, X, y, levels=[0.9])
    assert_allclose(display.coverage, np.mean((low <= y.T) & (high >= y.T)))
    importance = plotting.ImportanceDisplay.from_estimator(model, X, max_features=2)
    assert set(importance.names) == {"x2", "x3"}
    assert_allclose(importance.importances, 0.5, atol=0.1)
    for display_class in (plotting.IntervalDisplay, plotting.RejectionDisplay):
        with pytest.raises(ValueError, match="several targets"):
            display_class.from_estimator(model, X, y)


def test_federated_estimator_has_coverage_and_interval_plots():
    X, y = make_regression_data(1500)
    model, rows = make_federated_regressor(early_stopping=True), (X[1000:], y[1000:])
    model.fit(X[:1000], y[:1000])
    display = plotting.CoverageDisplay.from_estimator(model, *rows)
    assert_allclose(display.coverage, display.levels, atol=0.12)
    assert plotting.IntervalDisplay.from_estimator(model, *rows).interval.shape == (500, 2)
    with pytest.raises(TypeError, match="predict_uncertainty"):
        plotting.RejectionDisplay.from_estimator(model, *rows)
