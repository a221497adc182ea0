"""Sites' validation rows, and evaluation-only runs."""

import json

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score

from sgbt import FederatedGBDTClassifier
from sgbt.federated import SecureAggregator
from tests.helpers import make_federated_classifier
from tests.sites.deployment import (
    LABELS,
    PRIVATE,
    SITE_INDICES,
    InProcessTransport,
    X,
    fit_on_sites,
)

IS_VALIDATION = np.arange(len(X)) % 5 < 2


def create_transport(directory, validation_labels=LABELS):
    transport = InProcessTransport(directory=directory)
    for index in transport.tables:
        rows, held_out = (
            mask & (index == SITE_INDICES) for mask in (~IS_VALIDATION, IS_VALIDATION)
        )
        transport.tables[index] = {"X": X[rows], "y": LABELS[rows]}
        transport.tables[index] |= {"X_val": X[held_out], "y_val": validation_labels[held_out]}
    return transport


def evaluate_on_sites(model, transport, directory, **options):
    aggregator = SecureAggregator(transport, n_sites=3, timeout=0.05)
    return model.evaluate_federated(aggregator, directory, **options)


def test_evaluation_matches_scikit_learn_overall_and_at_each_site(tmp_path):
    transport = create_transport(tmp_path)
    model = fit_on_sites(
        make_federated_classifier(early_stopping=True), transport, tmp_path / "run"
    )
    overall = evaluate_on_sites(model, transport, tmp_path / "run")
    local = json.loads((tmp_path / "1" / "evaluation.json").read_text())
    for results, rows in [(overall, IS_VALIDATION), (local, IS_VALIDATION & (SITE_INDICES == 1))]:
        y, probabilities = LABELS[rows], model.predict_proba(X[rows])[:, 1]
        is_covered = model.predict_set(X[rows])[np.arange(len(y)), (y == "low").astype(int)]
        assert results["n_rows"] == rows.sum()
        assert results["accuracy"] == pytest.approx(accuracy_score(y, model.predict(X[rows])))
        assert results["log_loss"] == pytest.approx(log_loss(y, probabilities), abs=1e-4)
        assert results["roc_auc"] == pytest.approx(roc_auc_score(y, probabilities), abs=0.003)
        assert results["coverage"] == pytest.approx(is_covered.mean())


def test_early_stopping_uses_validation_rows_of_sites(tmp_path):
    transport = create_transport(tmp_path, np.where(LABELS == "low", "high", "low"))
    model = make_federated_classifier(early_stopping=True, n_iter_no_change=2)
    assert fit_on_sites(model, transport, tmp_path / "run").n_estimators_ == 1


def test_private_model_is_evaluated_exactly_only_on_public_rows(tmp_path):
    transport = create_transport(tmp_path)
    model = FederatedGBDTClassifier(**PRIVATE, n_estimators=2, public_validation=True)
    fit_on_sites(model, transport, tmp_path / "run").set_params(epsilon=None)
    with pytest.raises(ValueError, match="public_rows=True"):
        evaluate_on_sites(model, transport, tmp_path / "run")
    noisy = evaluate_on_sites(model, transport, tmp_path / "noisy", epsilon=1.0)
    exact = evaluate_on_sites(model, transport, tmp_path / "exact", public_rows=True)
    assert exact["n_rows"] == IS_VALIDATION.sum() != noisy["n_rows"]


def test_default_fit_stays_within_exchanges_of_slow_transport(tmp_path):
    transport = InProcessTransport()
    model = fit_on_sites(FederatedGBDTClassifier(), transport, tmp_path, max_exchanges=80)
    assert len(transport.log) <= 80
    assert model.score(X, LABELS) > 0.85
