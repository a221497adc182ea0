"""One chain in several processes."""

import os
import signal
import time
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sgbt._utils import process_group
from sgbt.backends import local
from sgbt.boosting import chain
from sgbt.losses import Loss
from tests.helpers import (
    make_classification_data,
    make_regression_data,
    make_single_chain_classifier,
    make_single_chain_regressor,
    predict_outputs,
)


@pytest.fixture
def segment_names(monkeypatch):
    """Make followers join a small fit at its third iteration, and list the memory segments."""
    names, is_ready = [], process_group.GroupLauncher.is_ready

    def wait_for_followers(launcher):
        launcher.n_calls = getattr(launcher, "n_calls", 0) + 1
        deadline = time.monotonic() + 120
        while launcher.n_calls == 3 and launcher.size > 1 and not is_ready(launcher):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return launcher.n_calls == 3 and launcher.size > 1

    def create_memory(**options):
        names.append((memory := SharedMemory(**options)).name)
        return memory

    monkeypatch.setattr(process_group.GroupLauncher, "is_ready", wait_for_followers)
    monkeypatch.setattr(process_group, "SharedMemory", create_memory)
    monkeypatch.setattr(local, "ROWS_PER_SHARD", 8000)
    monkeypatch.setattr(chain, "_MIN_SHARDED_WORK", 0)
    yield names
    for name in names:
        with pytest.raises(FileNotFoundError):
            SharedMemory(name, track=False)


@pytest.mark.parametrize(
    ("make_model", "parameters", "data"),
    [
        (make_single_chain_classifier, {"max_depth": 8}, make_classification_data(30_000, 7)),
        (make_single_chain_classifier, {"min_samples_leaf": 900}, make_classification_data(30_000)),
        (make_single_chain_regressor, {"loss": "absolute_error"}, make_regression_data(30_000)),
    ],
    ids=["classes", "depthwise", "quantile leaves"],
)
def test_predictions_are_independent_of_n_jobs(make_model, parameters, data, segment_names):
    expected, actual = (
        predict_outputs(make_model(n_estimators=6, n_jobs=n_jobs, **parameters).fit(*data), data[0])
        for n_jobs in (1, 3)
    )
    assert len(segment_names) == 1
    assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("is_killed", "error_type", "message"),
    [(False, ArithmeticError, "in a follower"), (True, RuntimeError, "ended unexpectedly")],
)
def test_failed_follower_raises_in_the_caller(is_killed, error_type, message, segment_names):
    leader = os.getpid()

    class FailingLoss(Loss):
        def value(self, y, margin):
            return (margin[0] - y) ** 2 / 2

        def derivatives(self, y, margin):
            if os.getpid() != leader:
                if is_killed:
                    os.kill(os.getpid(), signal.SIGKILL)
                raise ArithmeticError("This is raised in a follower.")
            return margin - y, np.ones(margin.shape)

    model = make_single_chain_regressor(loss=FailingLoss(), n_estimators=6, n_jobs=3)
    with pytest.raises(error_type, match=message):
        model.fit(*make_regression_data(30_000))
    assert len(segment_names) == 1
