"""Data and assertions for the deployment tests of both transports."""

import numpy as np
import pandas as pd
from numpy.testing import assert_array_equal
from sklearn.base import clone

from examples.nvflare.study import write_site_tables
from sgbt import load_model
from tests.helpers import make_mixed_frame


def write_tables(directory):
    X, y = make_mixed_frame(600)
    return write_site_tables(X.assign(target=1 * (y > 0.5)), directory)


def read_pooled_rows(tables):
    X = pd.concat(map(pd.read_csv, tables.values()))
    return X, X.pop("target")


def assert_equals_simulation(directories, tables, estimator):
    """Assert that the model in each directory predicts exactly as the simulated one."""
    X, y = read_pooled_rows(tables)
    expected = clone(estimator).fit(X, y, client_ids=np.arange(600) // 200).predict_proba(X)
    for directory in directories:
        assert_array_equal(load_model(directory / "model.json").predict_proba(X), expected)
