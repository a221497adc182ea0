import pytest
from joblib import Parallel, delayed, parallel_config
from joblib.parallel import LokyBackend

from sgbt import SGLBRegressor
from sgbt._utils import parallel
from sgbt._utils.parallel import count_threads, count_workers
from sgbt.boosting import chain
from tests.helpers import make_regression_data


@pytest.fixture(autouse=True)
def simulate_eight_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(parallel, "cpu_count", lambda: 8)


class ClusterBackend(LokyBackend):
    """A joblib backend that, like Dask's, reports the cores of remote machines."""

    default_n_jobs = -1

    def effective_n_jobs(self, n_jobs):
        return 32


@pytest.mark.parametrize(
    ("variable", "configured_n_jobs", "n_jobs", "expected"),
    [
        ("", None, None, (8, 8)),
        ("", 1, None, (1, 1)),
        ("", 3, None, (3, 3)),
        ("", 1, 4, (4, 4)),
        ("2", None, None, (2, 2)),
        ("2,1", None, None, (2, 2)),
        ("2", 3, None, (2, 3)),
        ("2", None, 4, (4, 4)),
        ("64", None, None, (8, 8)),
        ("many", None, None, (8, 8)),
    ],
)
def test_thread_and_worker_counts(variable, configured_n_jobs, n_jobs, expected, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    with parallel_config(n_jobs=configured_n_jobs):
        assert (count_threads(n_jobs), count_workers(n_jobs)) == expected


@pytest.mark.parametrize("n_jobs", [None, -1])
def test_cluster_size_sets_workers_but_not_threads(n_jobs):
    with parallel_config(backend=ClusterBackend()):
        assert (count_threads(n_jobs), count_workers(n_jobs)) == (8, 32)


@pytest.mark.parametrize(
    "config", [{"backend": "threading"}, {"backend": "loky", "inner_max_num_threads": 1}], ids=str
)
def test_default_n_jobs_respects_limit_in_workers(config):
    with parallel_config(**config):
        counts = Parallel(2)(delayed(count_threads)(SGLBRegressor().n_jobs) for _ in range(2))
    assert counts == [1, 1]


def test_chains_use_only_their_workers_threads(monkeypatch):
    thread_counts, fit_batch = set(), chain.fit_batch
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(chain, "_MIN_PARALLEL_WORK", 0)
    monkeypatch.setattr(chain, "Parallel", lambda *_, **__: Parallel(1, backend="sequential"))
    monkeypatch.setattr(
        chain,
        "fit_batch",
        lambda jobs, n_jobs, is_alone: thread_counts.add(n_jobs) or fit_batch(jobs, 1, is_alone),
    )
    X, y = make_regression_data(60)
    with parallel_config(backend=ClusterBackend()):
        SGLBRegressor(n_estimators=2, n_chains=2).fit(X, y)
    assert thread_counts - {None} == {1}
