import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import entropy
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from sgbt import SGLBClassifier
from sgbt.losses import BinaryLogLoss, Loss
from tests.helpers import make_classification_data, make_single_chain_classifier

QUICK = {"n_estimators": 60, "max_depth": 3, "random_state": 0, "n_jobs": 1}


@pytest.mark.parametrize(("n_classes", "class_weight"), [(2, None), (5, None), (3, {0: 10})])
def test_sets_cover_as_stated(n_classes, class_weight):
    X, y = make_classification_data(6000, n_classes, noise=2.0)
    model = SGLBClassifier(**QUICK, class_weight=class_weight).fit(X[:2000], y[:2000])
    for level in (0.8, 0.95):
        sets = model.predict_set(X[2000:], level)
        assert sets[np.arange(4000), y[2000:]].mean() == pytest.approx(level, abs=0.025)
        assert sets.any(axis=1).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": "smooth_zero_one"},
        {"learning_rate": 0.003},
        {"early_stopping": False, "learning_rate": 0.8},
    ],
    ids=str,
)
def test_probabilities_are_calibrated_even_if_the_chains_are_not(settings):
    X, y = make_classification_data(8000, noise=1.5)
    chance = (
        SGLBClassifier(**QUICK | settings).fit(X[:2000], y[:2000]).predict_proba(X[2000:])[:, 1]
    )
    for part in np.array_split(np.argsort(chance), 4):
        assert chance[part].mean() == pytest.approx(y[2000:][part].mean(), abs=0.1)


def test_calibrate_is_platt_scaling_of_the_margin():
    X, y = make_classification_data(20_000, noise=1.5)
    model = make_single_chain_classifier(learning_rate=0.9).fit(X[:300], y[:300])
    margin, before = (
        model.decision_function(X[300:])[:, None],
        log_loss(y[300:], model.predict_proba(X[300:])),
    )
    after = model.calibrate(X[300:], y[300:]).predict_proba(X[300:])
    assert_allclose(
        after,
        LogisticRegression(C=1e9, tol=1e-9).fit(margin, y[300:]).predict_proba(margin),
        atol=0.003,
    )
    assert log_loss(y[300:], after) < 0.95 * before


@pytest.mark.parametrize(
    "model", [SGLBClassifier(**QUICK), make_single_chain_classifier()], ids=["chains", "plain"]
)
def test_the_decomposition_is_of_the_members_entropies(model):
    X, y = make_classification_data(300, 3)
    members, parts = model.fit(X, y).predict_members(X), model.predict_uncertainty(X)
    weights = model.model_.chain_weights if len(model.model_.chains) > 1 else None
    assert_allclose(parts.total, entropy(np.average(members, 0, weights), axis=1))
    assert_allclose(parts.data, np.average(entropy(members, axis=2), 0, weights))
    assert_allclose(parts.knowledge, parts.total - parts.data)
    assert parts.knowledge.min() >= 0


def test_plain_mode_refuses_sets():
    X, y = make_classification_data()
    with pytest.raises(ValueError, match=r"calibrate\(X, y\)"):
        make_single_chain_classifier().fit(X, y).predict_set(X)


def test_a_warm_start_notices_other_rows_under_the_same_labels():
    X, y = make_classification_data()
    model = SGLBClassifier(**QUICK, warm_start=True).fit(X, y)
    X[y == 1] = X[y == 1][::-1]
    with pytest.raises(ValueError, match="warm-started on other rows"):
        model.fit(X, y).predict_set(X)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_staged_probabilities_equal_shorter_fits(n_classes):
    X, y = make_classification_data(600, n_classes, noise=1.0)
    model = SGLBClassifier(**QUICK | {"n_estimators": 30, "early_stopping": False}).fit(X, y)
    stages = list(model.staged_predict_proba(X))
    assert_allclose(model.predict_uncertainty(X).mean, model.predict_proba(X))
    for n_estimators, tolerance in [(1, 1e-9), (5, 1e-9), (20, 0.01), (30, 1e-9)]:
        expected = model.set_params(n_estimators=n_estimators).fit(X, y).predict_proba(X)
        assert_allclose(stages[n_estimators - 1], expected, atol=tolerance)


def test_custom_loss_start_receives_class_totals():
    class PriorLoss(Loss):
        value, derivatives = BinaryLogLoss.value, BinaryLogLoss.derivatives

        def start(self, class_totals):
            return np.diff(np.log(class_totals))

    X, y = np.zeros((100, 1)), np.arange(100) < 20
    model = make_single_chain_classifier(loss=PriorLoss(), n_estimators=1, langevin=False).fit(X, y)
    assert_allclose(model.predict_proba(X)[:, 1], 0.2, atol=1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_calibrated_sets_include_rows_tied_with_the_threshold(seed):
    rng = np.random.default_rng(seed)
    X = rng.integers(3, size=(1500, 2))
    y = rng.random(1500) < 0.1 + X.sum(axis=1) / 5
    model = make_single_chain_classifier().fit(X[:500], y[:500]).calibrate(X[500:], y[500:])
    sets = model.predict_set(X[500:], confidence_level=0.9)
    assert min(sets[~y[500:], 0].mean(), sets[y[500:], 1].mean()) >= 0.9
