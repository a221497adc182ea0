"""Choose which of many sparse columns the next trees search.

Histograms of all columns would take time for every zero. A few sums over the non-zero values show
instead which columns can lower the loss now, and only those are binned. The choice is repeated
every few trees, like the working set of a coordinate descent solver.

A column's score is the gain of a Newton step on three terms: an indicator of its positive values,
one of its other non-zero values, and the logarithm of their magnitude. No unit changes it.
"""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from sgbt._utils.arrays import Array

# Far more than the trees between two choices can use up, and few enough for dense kernels.
N_SELECTED_COLUMNS = 96
N_SCREENING_SUMS = 7
# The outputs that one choice considers, which bounds its time and memory.
_MAX_OUTPUTS = 8
# Logarithms are rounded to this many steps per unit, and bounded, so that int64 holds their sums.
_LOG_STEPS, _MAX_LOG = 4, 64.0
_L2 = 1.0


def select_screened_outputs(n_outputs: int, rng: np.random.Generator) -> Array:
    return np.sort(rng.permutation(n_outputs)[:_MAX_OUTPUTS])


class ScreeningTerms:
    """The terms of the CSR array ``values`` (n_rows, n_columns), as integers."""

    def __init__(self, values: Any) -> None:
        logs = np.nan_to_num(np.log(np.abs(values.data))).clip(-_MAX_LOG, _MAX_LOG)
        logs, is_positive = np.rint(logs * _LOG_STEPS), values.data > 0
        self._terms = [
            csr_array((data.astype(np.int64), values.indices, values.indptr), values.shape).T
            for data in (is_positive, ~is_positive, logs, logs**2)
        ]

    def compute_sums(self, gradient: Array, hessian: Array) -> Array:
        """Return (N_SCREENING_SUMS, n_outputs, n_columns), for derivatives (n_outputs, n_rows).

        The three terms' gradient sums come first, then their Hessian sums, and last the Hessian
        sum of the squared logarithm. Integer derivatives give exact sums.
        """
        derivatives = np.vstack([gradient, hessian]).T
        sums = np.array([(term @ derivatives).T for term in self._terms])
        return np.concatenate([sums[:3, : len(gradient)], sums[:, len(gradient) :]])


def select_columns(sums: Array) -> Array:
    """Return the sorted indices of the best columns, given `ScreeningTerms.compute_sums`."""
    gradient, log_gradient, hessian, (log_hessian, square_hessian) = (
        sums[:2],
        sums[2],
        sums[3:5].clip(0),
        sums[5:],
    )
    mean_log = log_hessian / hessian.sum(axis=0).clip(1e-30)
    log_variance = (square_hessian - mean_log * log_hessian).clip(0)
    scores = (gradient**2 / (hessian + _L2)).sum(axis=0)
    centered_gradient = log_gradient - mean_log * gradient.sum(axis=0)
    scores += centered_gradient**2 / (log_variance + _L2 * _LOG_STEPS**2)
    return np.sort(np.argsort(-scores.sum(axis=0), kind="stable")[:N_SELECTED_COLUMNS])
