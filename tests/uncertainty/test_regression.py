import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm
from sklearn.model_selection import GridSearchCV, GroupKFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sgbt import SGLBRegressor, unwrap
from sgbt.data.dataset import Dataset
from sgbt.data.table import Column, MatrixTable
from sgbt.uncertainty.cross_validation import find_duplicate_groups
from sgbt.uncertainty.quantiles import QuantileTable
from tests.helpers import compute_signal, make_regression_data, make_single_chain_regressor

QUICK = {"n_estimators": 60, "max_depth": 4, "random_state": 0, "n_jobs": 1}


def find_covered_rows(model, X, y, level=0.9):
    low, high = model.predict_interval(X, level).T
    return (low <= y) & (y <= high)


def compute_noise_scale(X):
    return 0.2 + 2.0 * np.abs(X[:, 3])


def make_heteroscedastic_data(n_rows, seed):
    X, y = make_regression_data(n_rows, noise=0, seed=seed)
    return X, y + compute_noise_scale(X) * np.random.default_rng(seed + 99).normal(size=n_rows)


@pytest.fixture(scope="module")
def default_model():
    return SGLBRegressor(random_state=0, n_jobs=1).fit(*make_heteroscedastic_data(2500, 0))


@pytest.mark.parametrize("level", [0.5, 0.8, 0.9, 0.95])
def test_default_intervals_cover_as_stated(default_model, level):
    assert find_covered_rows(
        default_model, *make_heteroscedastic_data(8000, 1), level
    ).mean() == pytest.approx(level, abs=0.025)


def test_intervals_follow_the_noise(default_model):
    X, y = make_heteroscedastic_data(8000, 1)
    width = np.diff(default_model.predict_interval(X))[:, 0]
    fifths = np.array_split(find_covered_rows(default_model, X, y)[np.argsort(width)], 5)
    assert min(fifth.mean() for fifth in fifths) > 0.85
    assert width.mean() < 1.15 * 2 * norm.ppf(0.95) * compute_noise_scale(X).mean()
    prediction, std = default_model.predict(X, return_std=True)
    assert np.std((y - prediction) / std) == pytest.approx(1, abs=0.08)


def test_uncertainty_components_sum_to_total(default_model):
    X, _ = make_heteroscedastic_data(200, 1)
    members, parts = default_model.predict_members(X), default_model.predict_uncertainty(X)
    assert members.shape == (10, 200)
    assert_allclose(parts.mean, default_model.predict(X))
    variance = default_model.model_.chain_weights @ (members - parts.mean) ** 2
    assert np.mean(np.isclose(parts.knowledge, variance)) > 0.95
    assert_allclose(parts.total, parts.knowledge + parts.data)
    assert np.corrcoef(parts.data, compute_noise_scale(X) ** 2)[0, 1] > 0.7


def test_last_stage_equals_prediction(default_model):
    X, _ = make_heteroscedastic_data(60, 1)
    *_, last = default_model.staged_predict(X)
    assert_allclose(last, default_model.predict(X), atol=1e-12)
    assert default_model.apply(X).shape[1] == sum(
        len(chain.trees) for chain in default_model.model_.chains
    )


def test_conformal_quantile_has_nominal_level():
    scores = np.random.default_rng(0).standard_cauchy((8000, 20))
    below = [
        row[0]
        <= QuantileTable.from_scores(row[1:], np.ones(19)).interpolate_values(np.array([0.05, 0.9]))
        for row in scores
    ]
    assert_allclose(np.mean(below, axis=0), [0.05, 0.9], atol=0.01)


def test_quantiles_follow_skew_and_never_cross():
    X, y = make_regression_data(6000, noise=0)
    y += 3 * np.random.default_rng(1).exponential(size=6000)
    levels = np.linspace(0.02, 0.98, 49)
    quantiles = SGLBRegressor(**QUICK).fit(X[:3000], y[:3000]).predict_quantiles(X[3000:], levels)
    assert np.diff(quantiles).min() >= 0
    assert_allclose((y[3000:, None] <= quantiles).mean(axis=0), levels, atol=0.035)
    assert np.mean(quantiles[:, -1] - quantiles[:, 24]) > 3 * np.mean(
        quantiles[:, 24] - quantiles[:, 0]
    )


@pytest.mark.parametrize(
    "loss", ["absolute_error", "huber", "quantile", "poisson", "gamma", "tweedie", "gaussian"]
)
def test_every_loss_gives_intervals_in_its_range(loss):
    X, _ = make_regression_data(4000)
    y = np.random.default_rng(1).gamma(2, np.exp(compute_signal(X) / 3))
    model = SGLBRegressor(**QUICK, loss=loss, quantile=0.8, n_chains=3).fit(X[:1500], y[:1500])
    assert find_covered_rows(model, X[1500:], y[1500:]).mean() == pytest.approx(0.9, abs=0.035)
    assert model.predict_interval(X, 0.99).min() >= model.model_.loss.support[0]


def test_averaging_factor_narrows_intervals(monkeypatch):
    X, y = make_regression_data(4000, noise=0)
    model = SGLBRegressor(n_estimators=100, learning_rate=0.4, random_state=0, n_jobs=1)
    credited = find_covered_rows(model.fit(X[:1000], y[:1000]), X[1000:], y[1000:], 0.8).mean()
    monkeypatch.setattr("sgbt.uncertainty.residuals._AVERAGING_DISCOUNT", 0)
    uncredited = find_covered_rows(model.fit(X[:1000], y[:1000]), X[1000:], y[1000:], 0.8).mean()
    assert 0.78 < credited < uncredited - 0.03


@pytest.mark.parametrize("cv", [None, GroupKFold(4)])
def test_groups_give_intervals_for_new_groups(cv):
    rng, group = np.random.default_rng(0), np.arange(6000) // 15
    X = np.column_stack([rng.normal(size=(400, 2))[group], rng.normal(size=6000)])
    y = X[:, 2] + rng.normal(size=400)[group] + 0.1 * rng.normal(size=6000)
    grouped = SGLBRegressor(**QUICK, cv=cv).fit(X[:1500], y[:1500], groups=group[:1500])
    assert find_covered_rows(grouped, X[1500:], y[1500:]).mean() > 0.85
    assert (
        find_covered_rows(SGLBRegressor(**QUICK).fit(X[:1500], y[:1500]), X[1500:], y[1500:]).mean()
        < 0.7
    )


def test_forward_splits_calibrate_a_model_of_all_rows():
    X, y = make_regression_data(3000)
    model = SGLBRegressor(**QUICK, cv=TimeSeriesSplit(3)).fit(X[:1200], y[:1200])
    assert [chain.trees[0].cover.sum() for chain in model.model_.chains] == [1200] * 3
    assert find_covered_rows(model, X[1200:], y[1200:]).mean() > 0.88


@pytest.mark.parametrize("method", ["X_val", "calibrate", "recalibrate"])
def test_separate_rows_calibrate(method):
    X, y = make_regression_data(4500)
    y[500:] += np.random.default_rng(1).normal(size=4000)
    if method == "X_val":
        model = SGLBRegressor(**QUICK).fit(X[:500], y[:500], X_val=X[500:1500], y_val=y[500:1500])
    else:
        model = make_single_chain_regressor() if method == "calibrate" else SGLBRegressor(**QUICK)
        model.fit(X[:500], y[:500]).calibrate(X[500:1500], y[500:1500])
    assert find_covered_rows(model, X[1500:], y[1500:]).mean() == pytest.approx(0.9, abs=0.03)


def test_uncalibrated_model_raises_for_intervals_and_has_virtual_members():
    X, y = make_regression_data()
    model = make_single_chain_regressor(n_estimators=60, model_shrink_rate=0.05).fit(X, y)
    for predict in (
        model.predict_interval,
        lambda X: model.predict(X, return_std=True),
        lambda X: model.predict_quantiles(X, [0.5]),
    ):
        with pytest.raises(ValueError, match=r"calibrate\(X, y\)"):
            predict(X)
    assert_array_equal(model.predict_members(X), list(model.staged_predict(X))[32::3])
    assert_allclose(model.predict_uncertainty(X).data, np.mean((model.predict(X) - y) ** 2))
    assert len(make_single_chain_regressor(n_estimators=7).fit(X, y).predict_members(X)) == 3


def test_level_beyond_held_out_rows_raises():
    X, y = make_regression_data(19)
    model = SGLBRegressor(**QUICK).fit(X, y)
    assert model.predict_interval(X, 0.9).shape == (19, 2)
    with pytest.raises(ValueError, match=r"at least 39 held-out rows.*calibrated on 19"):
        model.predict_interval(X, 0.95)


def test_warm_start_on_other_rows_discards_calibration():
    X, y = make_regression_data()
    model = SGLBRegressor(**QUICK, warm_start=True).fit(X, y).set_params(n_estimators=70)
    assert model.fit(X, y).predict_interval(X).shape == (400, 2)
    with pytest.raises(ValueError, match="warm-started on other rows"):
        model.fit(X[::-1][1:], y[::-1][1:]).predict_interval(X)


def test_intervals_independent_of_n_jobs():
    X, y = make_regression_data(3000)
    one, two = (
        SGLBRegressor(**QUICK | {"n_jobs": n_jobs}).fit(X, y).predict_interval(X)
        for n_jobs in (1, 2)
    )
    assert_array_equal(one, two)


def test_unwrap_traverses_search_and_pipeline():
    X, y = make_regression_data(200)
    pipeline = make_pipeline(StandardScaler(), "passthrough", SGLBRegressor(**QUICK, n_chains=2))
    search = GridSearchCV(pipeline, {"sglbregressor__max_depth": [2]}, cv=2).fit(10 * X, y)
    estimator, transformed = unwrap(search, 10 * X)
    assert_array_equal(estimator.predict(transformed), search.predict(10 * X))
    with pytest.raises(TypeError, match="StandardScaler"):
        unwrap(StandardScaler(), X)


def test_copies_of_a_row_are_held_out_together():
    X, y = make_regression_data(2300, noise=1.0)
    model = SGLBRegressor(**QUICK).fit(X[:300].repeat(3, axis=0), y[:300].repeat(3))
    assert find_covered_rows(model, X[300:], y[300:]).mean() > 0.86
    assert np.mean(model.novelty_score(X[300:]) > 0.95) < 0.1


def test_equal_rows_of_discrete_data_are_separate_draws():
    level = np.arange(2000)[:, None] % 50
    y = np.random.default_rng(0).normal(size=50)[level[:, 0]]
    assert SGLBRegressor(**QUICK, categorical_features=[0]).fit(level, y).score(level, y) > 0.99


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_very_uneven_weights_do_not_narrow_the_intervals():
    X, y = make_regression_data(3000, noise=1.0)
    weights = np.random.default_rng(0).lognormal(0, 2, (3, 600))
    models = [SGLBRegressor(**QUICK).fit(X[:600], y[:600], weight) for weight in weights]
    assert np.mean([find_covered_rows(model, X[600:], y[600:]) for model in models]) > 0.87


def test_level_beyond_effective_sample_size_warns():
    X, y = make_regression_data()
    with pytest.warns(UserWarning, match="sample size of 5"):
        SGLBRegressor(**QUICK).fit(X, y, groups=np.arange(400) % 5).predict_interval(X, 0.99)


def test_calibration_outlier_does_not_inflate_std():
    X, y = make_regression_data(800)
    y[-1] = 1e9
    with pytest.warns(UserWarning, match="y_val holds"):
        model = SGLBRegressor(**QUICK, n_chains=1).fit(
            X[:400], y[:400], X_val=X[400:], y_val=y[400:]
        )
    assert np.median(model.predict(X, return_std=True)[1]) < 1


def test_discarded_folds_stay_discarded_in_later_warm_starts():
    X, y = make_regression_data()
    model = SGLBRegressor(**QUICK, warm_start=True).fit(X, y)
    for n_estimators in (70, 80):
        model.set_params(n_estimators=n_estimators).fit(X[:-1], y[:-1])
    with pytest.raises(ValueError, match="calibrate"):
        model.predict_interval(X)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "make_target",
    [
        lambda X, noise: np.where(X[:, 0] > 1, np.exp(3 + X[:, 1] / 2 + noise / 2), 0),
        lambda X, noise: np.where(X[:, 0] > 0.5, 100 + 10 * noise, np.where(X[:, 1] > 0, 25, 50)),
        lambda X, noise: np.minimum(2 * X[:, 0] + X[:, 1] + 0.3 * noise, -0.5),
    ],
    ids=["structural zeros", "flat fees", "cap"],
)
def test_intervals_cover_targets_that_features_partly_fix(make_target, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(5000, 3)).round(1)
    y = make_target(X, rng.normal(size=5000))
    model = SGLBRegressor(n_estimators=100, random_state=seed, n_jobs=1).fit(X[:1500], y[:1500])
    for level in (0.3, 0.5, 0.6, 0.7, 0.8, 0.9):
        assert find_covered_rows(model, X[1500:], y[1500:], level).mean() > level - 0.03


@pytest.mark.parametrize("seed", [3, 4])
def test_narrow_intervals_cover_flat_fees_in_a_small_table(seed):
    rng = np.random.default_rng(seed)
    X = np.c_[rng.integers(4, size=3400), rng.normal(size=(3400, 2))]
    y = np.where(X[:, 0] < 3, 5 + 10 * X[:, 0], 50 + 10 * X[:, 1] + 5 * rng.normal(size=3400))
    model = SGLBRegressor(random_state=0, n_jobs=1).fit(X[:400], y[:400])
    for level in (0.5, 0.6, 0.7):
        assert find_covered_rows(model, X[400:], y[400:], level).mean() > level - 0.03


@pytest.mark.parametrize(("period", "n_periods"), [(24, 40), (168, 4)])
def test_repeated_schedule_is_learned(period, n_periods):
    hour = np.arange(period * n_periods) % period
    X, y = hour[:, None] / period, 3.0 * (hour % 24 == 14) + (hour % 24 == 8)
    assert SGLBRegressor(random_state=0, n_jobs=1).fit(X, y).score(X, y) > 0.97


def test_frequently_repeated_catalogue_is_learned():
    rng = np.random.default_rng(0)
    product = rng.integers(60, size=1500)
    X, y = rng.normal(size=(60, 3))[product], rng.normal(size=60)[product]
    assert SGLBRegressor(**QUICK).fit(X, y).score(X, y) > 0.97


@pytest.mark.parametrize("settings", [{"loss": "gamma"}, {"n_chains": 1}], ids=str)
def test_uncertainty_mean_equals_predict(settings):
    X, y = make_regression_data()
    model = SGLBRegressor(**QUICK | settings).fit(X, np.exp(y / 2))
    assert_allclose(model.predict_uncertainty(X).mean, model.predict(X))


@pytest.mark.parametrize("encode", [lambda hour: hour, lambda hour: np.sin(hour * np.pi / 12)])
def test_irregular_schedule_is_learned(encode):
    rng = np.random.default_rng(0)
    departures = np.sort(rng.uniform(0, 24, 40))
    X, y = np.tile(encode(departures), 7)[:, None], np.tile(rng.normal(size=40), 7)
    assert SGLBRegressor(random_state=0, n_jobs=1).fit(X, y).score(X, y) > 0.95


@pytest.mark.parametrize(
    ("rows", "n_features"),
    [
        (np.tile(np.arange(200), 3), 1),
        (np.tile(np.arange(200), 5), 2),
        (np.arange(200).repeat(5), 1),
        (np.random.default_rng(0).integers(200, size=1000), 1),
    ],
    ids=["tripled", "concatenated measurements", "consecutive", "resampled"],
)
def test_copies_of_sorted_rows_form_groups(rows, n_features):
    rng = np.random.default_rng(0)
    X = np.c_[np.sort(rng.normal(size=200)), rng.normal(size=200)][:, :n_features]
    data = Dataset(MatrixTable(X[rows]), np.arange(len(rows)), rng.normal(size=200)[rows], None)
    groups = find_duplicate_groups(data, (Column(),) * n_features, data.hash_rows())
    assert_array_equal(groups[:, None] == groups, rows[:, None] == rows)
