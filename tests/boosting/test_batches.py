"""Chains that grow together, against the same chains grown alone."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sgbt import SGLBClassifier, SGLBRegressor
from sgbt.boosting import chain
from sgbt.uncertainty import defaults, ensemble
from tests.helpers import NOISELESS, make_mixed_frame, make_regression_data, predict_outputs


def fit_alone_and_together(model, X, y, monkeypatch, **options):
    together = model.fit(X, y, **options).predict_members(X)
    monkeypatch.setattr(ensemble, "split_into_batches", lambda jobs: [[job] for job in jobs])
    return model.fit(X, y, **options).predict_members(X), together


@pytest.mark.parametrize("n_rows", [300, pytest.param(6000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("policy", ["symmetric", "depthwise"])
@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"min_samples_leaf": 20, "min_split_gain": 5.0},
        {"monotonic_cst": {"a": 1}, "interaction_cst": "pairwise"},
        {"loss": "absolute_error"},
    ],
    ids=["plain", "small leaves", "constraints", "quantile leaves"],
)
def test_stacked_chains_equal_separate_chains(parameters, policy, n_rows, monkeypatch):
    X, y = make_mixed_frame(n_rows)
    # Only some chains train on this missing value, and on a variation of this column.
    X.loc[0, "c"], X["rare"] = np.nan, np.arange(n_rows) == 1
    fixed = {"n_chains": 6, "n_estimators": 3, "learning_rate": 0.5, "max_depth": 3, "n_jobs": 1}
    model = SGLBRegressor(**NOISELESS | fixed | parameters, grow_policy=policy)
    alone, together = fit_alone_and_together(model, X, y, monkeypatch)
    # Rounding may break a tie between splits in another way, which moves a few rows.
    assert np.isclose(alone, together, rtol=1e-5).mean() > 0.99


def test_held_out_predictions_of_batch_match_its_chains(monkeypatch):
    X, y = make_mixed_frame(400)
    batches, fit_batch = [], chain.fit_batch

    def record_batch(jobs, *arguments, **options):
        batches.append((jobs, fit_batch(jobs, *arguments, **options)))
        return batches[-1][1]

    monkeypatch.setattr(chain, "fit_batch", record_batch)
    SGLBClassifier(n_jobs=1, random_state=0).fit(X, np.digitize(y, [0, 1]))
    assert [len(jobs) for jobs, _ in batches] == [5, 5]
    for jobs, results in batches:
        losses = np.mean([[row["validation_loss"] for row in item.history] for item in results], 0)
        for job, result in zip(jobs, results, strict=True):
            assert len(result.chain.trees) == losses.argmin() + 1
            raw = result.chain.predict_raw(job.held_out.table, job.held_out.rows)
            assert_allclose(result.held_out_raw, raw, atol=1e-9)


def test_better_style_gets_more_weight(monkeypatch):
    X, y = make_regression_data(1000, noise=0.1)
    stumps = replace(defaults._SMALL_DATA_CHAINS[0], max_depth=1)
    monkeypatch.setattr(defaults, "_SMALL_DATA_CHAINS", [stumps, defaults._SMALL_DATA_CHAINS[1]])
    model = SGLBRegressor(n_estimators=40, n_jobs=1, random_state=0).fit(X, X[:, 0] * X[:, 1] + y)
    weights = model.model_.chain_weights
    assert weights[:5].sum() == pytest.approx(0.05)
    assert_allclose(weights @ model.predict_members(X), predict_outputs(model, X))


def test_refitted_leaves_are_newton_steps_on_all_rows():
    X, y = make_regression_data(300)
    parameters = NOISELESS | {"n_estimators": "auto", "early_stopping": True, "n_chains": 4}
    model = SGLBRegressor(**parameters | {"l2_regularization": 2, "learning_rate": 0.5}).fit(X, y)
    fitted = model.model_.chains[0]
    residuals = fitted.scaling.standardise(y) - fitted.baseline_prediction
    for tree, leaves in zip(fitted.trees[:3], model.apply(X).T, strict=False):
        sums, counts = (np.bincount(leaves, item, len(tree.values)) for item in (residuals, None))
        assert_allclose(tree.values[:, 0], 0.5 * sums / (counts + 2), atol=1e-9)
        residuals = residuals - tree.values[leaves, 0]


def test_warm_start_after_refitted_leaves_equals_uninterrupted_fit():
    X, y = make_regression_data(100)
    model = SGLBRegressor(n_chains=4, learning_rate=0.5, random_state=0).fit(X, y)
    model.set_params(warm_start=True, n_estimators=300).fit(X, y)
    expected = SGLBRegressor(n_chains=4, learning_rate=0.5, n_estimators=300, random_state=0)
    assert_allclose(model.predict_interval(X), expected.fit(X, y).predict_interval(X))


@pytest.mark.parametrize("is_set_at_first", [True, False])
def test_warm_start_with_another_learning_rate_keeps_the_trees(is_set_at_first):
    X, y = make_regression_data(100)
    model = SGLBRegressor(n_chains=4, warm_start=is_set_at_first, random_state=0).fit(X, y)
    expected = model.model_.chains[0].trees[0].values
    model.set_params(warm_start=True, learning_rate=0.005, n_estimators=300).fit(X, y)
    assert_allclose(model.model_.chains[0].trees[0].values, expected)
