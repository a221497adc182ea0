import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks.pfl_peer import fit_pfl
from sgbt import Feature, io
from tests.helpers import (
    make_classification_data,
    make_federated_classifier,
    make_federated_regressor,
    make_regression_data,
)

gbdt_model = pytest.importorskip("pfl.tree.gbdt_model")


@pytest.mark.parametrize("is_binary", [False, True])
def test_training_import_and_export_match_pfl(is_binary, tmp_path):
    # On these rows no gain is tied, which pfl breaks at random, or negative, which it ignores.
    X, y = (
        make_classification_data(1500, noise=1.0, seed=1)
        if is_binary
        else make_regression_data(1500)
    )
    client_ids, bounds = np.arange(1500) % 5, [(-3, 3)] * 4
    pfl_model = fit_pfl(
        X,
        y,
        client_ids,
        bounds,
        is_binary=is_binary,
        n_trees=4,
        depth=3,
        n_questions=5,
        cohort_size=5,
        learning_rate=0.3,
    )
    features = [Feature(j, pair, n_questions=5) for j, pair in enumerate(bounds)]
    make_estimator = make_federated_classifier if is_binary else make_federated_regressor
    sgbt_model = make_estimator(
        n_estimators=4, features=features, base_prediction=0, min_samples_leaf=1
    ).fit(X, y, client_ids=client_ids)

    pfl_model.save(tmp_path)
    imported = io.from_pfl(tmp_path, "binary" if is_binary else "regression", features=4)
    exported = type(pfl_model)(4)
    exported.load(str(io.to_pfl(sgbt_model, tmp_path / "sgbt_model")))
    # Whole numbers lie on the root's thresholds.
    X = np.vstack([X, X.round()])
    assert_allclose(exported.predict(X), pfl_model.predict(X), atol=1e-5)
    for model in (sgbt_model, imported):
        assert_allclose(
            model.predict_proba(X)[:, 1] if is_binary else model.predict(X),
            pfl_model.predict(X),
            atol=1e-5,
        )
