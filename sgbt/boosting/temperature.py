"""Estimate the temperature at which a chain samples the Bayesian posterior."""

from dataclasses import replace

import numpy as np

from sgbt._utils.arrays import Array, find_run_starts
from sgbt._utils.parallel import ThreadPool
from sgbt._utils.random import RandomStreams
from sgbt.backends.base import SearchSampling
from sgbt.backends.local import LocalBackend
from sgbt.backends.sharded import BackendOptions
from sgbt.backends.stacking import StackedLayout
from sgbt.backends.validation import ValidationWorker
from sgbt.backends.worker import BinnedDataset
from sgbt.boosting.callbacks import EarlyStopping
from sgbt.boosting.settings import choose_row_fraction
from sgbt.boosting.trainer import BoostingParams, grow_trees, train_chains
from sgbt.losses import Loss
from sgbt.model.ensemble import Chain
from sgbt.tree.grower import TreeParams
from sgbt.tree.layout import HistogramLayout
from sgbt.tree.leaf_values import Regularization

# Pilot fits only estimate the noise variance, so they are shallow, fast and stopped early.
_PILOT_TREE_PARAMS = TreeParams(max_depth=4, symmetric=True, regularization=Regularization(l2=3.0))
_PILOT_LEARNING_RATE = 0.2
_PILOT_ITERATIONS = range(500)
_PILOT_N_ITER_NO_CHANGE = 10
_N_PILOT_FOLDS = 5
# This many validation rows estimate a variance to about 2%.
_MAX_PILOT_VALIDATION_ROWS = 5000


def _sum_dispersion_terms(loss: Loss, rows: BinnedDataset) -> Array:
    """Return the weighted sums of the squared gradients and of the Hessians."""
    gradient, hessian = loss.derivatives(rows.y, rows.margin)
    weight = 1.0 if rows.weight is None else rows.weight
    return np.array([(weight * gradient**2).sum(), (weight * hessian).sum()], dtype=float)


def estimate_posterior_temperature(
    rows: BinnedDataset,
    layout: HistogramLayout,
    loss: Loss,
    chain: Chain,
    streams: RandomStreams,
) -> float:
    """Return the inverse temperature at which the chain samples the Bayesian posterior.

    It is 1 / v for squared error with noise variance v, and 1 for a log-likelihood. Both are the
    reciprocal of the dispersion at a good fit, which noise-free pilot fits estimate on other rows.
    """
    if loss.is_log_likelihood:
        return 1.0
    # A warm start must find the same temperature as the first fit.
    chain = replace(chain, trees=(), shrinkage_factors=np.empty(0))
    rows = replace(rows, margin=chain.baseline_prediction[:, None] + rows.get_offset())
    params = BoostingParams(
        learning_rate=_PILOT_LEARNING_RATE,
        tree_params=_PILOT_TREE_PARAMS,
        leaf_regularization=_PILOT_TREE_PARAMS.regularization,
        streams=streams,
    )

    stack = StackedLayout([layout], [chain.feature_columns])

    def run_pilot(training: BinnedDataset, held_out: BinnedDataset) -> Array:
        """Return the dispersion terms of ``held_out`` at the best iteration."""
        validation = ValidationWorker(held_out, stack, held_out.margin, 0.0)
        sampling = SearchSampling(row_fraction=choose_row_fraction(len(training.y)))
        backend = LocalBackend(training, stack, BackendOptions(loss, sampling, streams), validation)
        early_stopping = EarlyStopping(_PILOT_N_ITER_NO_CHANGE)
        early_stopping.record_loss(0, *validation.compute_metrics(loss)["validation_loss"])
        terms = [_sum_dispersion_terms(loss, held_out)]
        [result] = train_chains(
            [chain],
            grow_trees(backend, params, _PILOT_ITERATIONS, ThreadPool()),
            [[lambda event: terms.append(_sum_dispersion_terms(loss, held_out))]],
            collect_scores=backend.collect_scores,
            early_stopping=early_stopping,
        )
        return terms[len(result.chain.trees)]

    estimates = [_sum_dispersion_terms(loss, rows)]
    n_rows, n_distinct = len(rows.y), len(find_run_starts(*rows.binned))
    if 2 * n_distinct <= n_rows:
        # Rows share their bins, and a merged row is all the copies of its target, so holding one
        # out would distort the others. Each distinct combination counts as a parameter instead.
        size = n_rows if rows.weight is None else max(n_rows, rows.weight.sum())
        in_sample = run_pilot(rows, rows.take_rows(slice(None)))
        estimates.append(in_sample * [size / (size - n_distinct), 1])
    elif n_rows >= 2 * _N_PILOT_FOLDS:
        fold, total = np.arange(n_rows) % _N_PILOT_FOLDS, np.zeros(2)
        n_folds = min(_N_PILOT_FOLDS, -(-_MAX_PILOT_VALIDATION_ROWS * _N_PILOT_FOLDS // n_rows))
        for index in range(n_folds):
            training, held_out = np.flatnonzero(fold != index), np.flatnonzero(fold == index)
            total += run_pilot(rows.take_rows(training), rows.take_rows(held_out))
        estimates.append(total)
    return 1 / max(min(float(squares / hessian) for squares, hessian in estimates), 1e-12)
