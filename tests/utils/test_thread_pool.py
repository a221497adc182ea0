import threading

import numpy as np
import pytest
from scipy.stats import kstest

from sgbt._utils.parallel import ThreadPool
from sgbt._utils.random import RandomStreams, StreamId, draw_coarse_normals


def test_map_keeps_order_and_uses_two_threads():
    barrier = threading.Barrier(2, timeout=30)

    def square_number(number):
        barrier.wait()
        return number**2

    with ThreadPool(2) as thread_pool:
        assert thread_pool.map(square_number, range(6)) == [0, 1, 4, 9, 16, 25]


def test_worker_exception_propagates_to_caller():
    with pytest.raises(ZeroDivisionError), ThreadPool(2) as thread_pool:
        thread_pool.map(lambda number: 1 / number, [1, 0, 2, 3])


def test_coarse_normals_are_gaussian_and_independent_across_keys():
    keys = [
        (StreamId.STRUCTURE, 0, 0),
        (StreamId.STRUCTURE, 1, 0),
        (StreamId.STRUCTURE, 0, 1),
        (StreamId.LEAVES, 0, 0),
    ]
    streams = [draw_coarse_normals(RandomStreams(1).create_generator(*key), 50_001) for key in keys]
    assert kstest(np.concatenate(streams), "norm").pvalue > 0.001
    assert np.abs(np.corrcoef(streams) - np.eye(4)).max() < 0.02
