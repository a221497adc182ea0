import pytest
from distributed import Client, LocalCluster

from sgbt.cluster import rows

SAMPLE_ROWS = 1500


def create_cluster(n_workers, processes):
    return LocalCluster(
        n_workers=n_workers,
        threads_per_worker=1,
        processes=processes,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=50,
    )


@pytest.fixture(autouse=True)
def shrink_samples(monkeypatch):
    """Make a few thousand rows too many to collect."""
    monkeypatch.setattr(rows, "_SAMPLE_ROWS", SAMPLE_ROWS)


@pytest.fixture
def client():
    with create_cluster(2, processes=False) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def process_client():
    with create_cluster(2, processes=True) as cluster, Client(cluster) as client:
        yield client
