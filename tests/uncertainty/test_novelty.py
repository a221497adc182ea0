import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from sgbt import SGLBClassifier, SGLBRegressor
from tests.helpers import make_mixed_frame, make_regression_data, make_single_chain_regressor


@pytest.fixture(scope="module")
def model():
    X, y = make_mixed_frame(2000)
    return make_single_chain_regressor().fit(X.assign(unused=1.0), y)


def make_new_rows(**changes):
    return make_mixed_frame(4000, seed=1)[0].assign(unused=1.0).assign(**changes)


@pytest.mark.parametrize("level", [0.5, 0.95])
def test_ordinary_rows_have_uniform_scores(model, level):
    assert np.mean(model.novelty_score(make_new_rows()) > level) == pytest.approx(
        1 - level, abs=0.1 * (1 - level) + 0.01
    )


@pytest.mark.parametrize(
    "change", [{"a": 8.0}, {"c": -np.inf}, {"city": "Quito"}, {"a": np.nan}], ids=str
)
def test_unseen_values_are_flagged(model, change):
    scores = model.novelty_score(make_new_rows(**change))
    assert np.mean(scores > 0.95) > 0.99
    assert scores.max() <= 1


def test_unused_column_is_ignored(model):
    assert (
        model.novelty_score(make_new_rows(unused=1e9)) == model.novelty_score(make_new_rows())
    ).all()


def test_unusual_combinations_of_ordinary_values_score_high():
    X, y = make_regression_data(3000)
    X[:, 1:] = X[:, :1] + 0.2 * X[:, 1:]
    model = make_single_chain_regressor().fit(X[:2000], y[:2000])
    shuffled = np.random.default_rng(0).permuted(X[2000:], axis=0)
    assert (
        roc_auc_score(np.arange(2000) >= 1000, model.novelty_score(np.vstack([X[2000:], shuffled])))
        > 0.95
    )


@pytest.mark.parametrize("n_features", [1, 2])
def test_low_dimensional_novelty_follows_the_density(n_features):
    rng = np.random.default_rng(0)
    X, X_new = rng.normal(size=(2, 2000, n_features))
    model = make_single_chain_regressor().fit(X, X.sum(axis=1) + 0.1 * rng.normal(size=2000))
    scores, radii = model.novelty_score(X_new), np.linalg.norm(X_new, axis=1)
    assert np.mean(scores > 0.95) == pytest.approx(0.05, abs=0.02)
    assert roc_auc_score(radii > np.quantile(radii, 0.9), scores) > 0.98
    assert scores[radii < 1].max() < 0.95


@pytest.mark.parametrize("n_features", [1, 2, 5])
def test_novelty_knowledge_and_intervals_grow_in_a_gap_and_beyond_the_range(n_features):
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 3, (1200, n_features))
    X[::2, 0] += 7
    y = np.sin(X[:, 0]) + 0.1 * rng.normal(size=1200)
    model = SGLBRegressor(n_chains=3, n_estimators=80, random_state=0).fit(X, y)
    for positions in ([2, 4, 5], [9, 11, 14], [1, -1, -4]):
        X_new = np.full((3, n_features), 1.5)
        X_new[:, 0] = positions
        knowledge = model.predict_uncertainty(X_new).knowledge
        assert 9 * knowledge[0] < knowledge[1] < knowledge[2]
        assert (np.diff(np.diff(model.predict_interval(X_new))[:, 0]) > 0).all()
        assert (model.novelty_score(X_new)[1:] > 0.95).all()


def test_classifier_knowledge_grows_beyond_the_range():
    X = np.random.default_rng(0).uniform(-1, 1, (800, 2))
    model = SGLBClassifier(n_chains=3, n_estimators=40, random_state=0).fit(X, X[:, 0] > 0)
    knowledge = model.predict_uncertainty([[0.8, 0], [2, 0], [6, 0]]).knowledge
    assert 9 * knowledge[0] < knowledge[1] < knowledge[2] <= np.log(2)
