import subprocess
import sys

import distributed
import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import StackingRegressor
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.model_selection import GridSearchCV, HalvingGridSearchCV
from sklearn.multioutput import MultiOutputRegressor

from sgbt._utils.parallel import count_threads
from tests.helpers import make_classification_data, make_estimators, make_regression_data

REGRESSORS = pytest.mark.parametrize("model", make_estimators()[::2], ids=["sglb", "federated"])
CLASSIFIERS = pytest.mark.parametrize("model", make_estimators()[1::2], ids=["sglb", "federated"])


@REGRESSORS
def test_inspection_recovers_true_effects(model):
    X, y = make_regression_data(800)
    model = clone(model).fit(X, y)
    dependence = partial_dependence(model, X, [1], grid_resolution=9)
    assert (
        np.corrcoef(dependence["average"][0], np.sin(2 * dependence["grid_values"][0]))[0, 1] > 0.9
    )
    importances = permutation_importance(model, X, y, n_repeats=1, random_state=0).importances_mean
    assert (importances.argmax(), importances.argmin()) == (0, 3)


@REGRESSORS
def test_meta_regressors_accept_estimator(model):
    X, y = make_regression_data()
    assert StackingRegressor([("boost", model)], cv=2).fit(X, y).score(X, y) > 0.8
    assert (
        TransformedTargetRegressor(model, func=np.log, inverse_func=np.exp)
        .fit(X, y + 20)
        .score(X, y + 20)
        > 0.8
    )
    targets = np.column_stack([y, X[:, 3]])
    assert MultiOutputRegressor(model).fit(X, targets).score(X, targets) > 0.8


@CLASSIFIERS
def test_meta_classifiers_accept_estimator(model):
    X, y = make_classification_data(400, 3)
    assert CalibratedClassifierCV(model, cv=2).fit(X, y).score(X, y) > 0.8
    search = HalvingGridSearchCV(
        model, {"min_split_gain": [0, 1e9]}, resource="n_estimators", max_resources=12, cv=2
    )
    assert search.fit(X, y).best_params_["min_split_gain"] == 0


@REGRESSORS
def test_verbose_reports_progress(model, capsys):
    clone(model).fit(*make_regression_data())
    assert not capsys.readouterr().out
    model = clone(model).set_params(verbose=2).fit(*make_regression_data())
    output = capsys.readouterr().out
    assert "round 15" in output
    assert f"finished with {model.n_estimators_} trees" in output


@pytest.mark.slow
def test_chains_and_searches_give_the_same_result_on_dask():
    X, y = make_regression_data(8000)
    model = make_estimators()[0].set_params(n_jobs=2)
    search = GridSearchCV(model, {"max_depth": [1, 2]}, cv=2, n_jobs=2, refit=False)
    expected = clone(model).set_params(n_jobs=1).fit(X, y).predict_interval(X)
    expected_scores = (
        clone(search).set_params(n_jobs=1).fit(X[:300], y[:300]).cv_results_["mean_test_score"]
    )
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )
    with (
        cluster,
        distributed.Client(cluster),
        joblib.parallel_config(backend="dask"),
        distributed.get_task_stream() as tasks,
    ):
        assert_array_equal(model.fit(X, y).predict_interval(X), expected)
        assert_array_equal(
            search.fit(X[:300], y[:300]).cv_results_["mean_test_score"], expected_scores
        )
        assert distributed.get_client().submit(count_threads, None).result() == 1
    assert any("fit_batch" in str(task["key"]) for task in tasks.data)


def test_multiprocessing_backend_gives_same_predictions():
    X, y = make_regression_data(8000)
    model = make_estimators()[0]
    expected = clone(model).set_params(n_jobs=1).fit(X, y).predict_interval(X)
    with joblib.parallel_config(backend="multiprocessing", n_jobs=2):
        assert_array_equal(model.fit(X, y).predict_interval(X), expected)


def test_site_does_not_import_scikit_learn():
    code = "import sys, sgbt.federated.client.site; print('sklearn' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
