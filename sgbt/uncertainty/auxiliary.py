"""Small cross-fitted models of held-out residuals."""

from dataclasses import replace

import numpy as np

from sgbt._utils.arrays import Array
from sgbt._utils.random import RandomStreams, StreamId
from sgbt.boosting.chain import fit_chains, split_into_batches
from sgbt.boosting.jobs import ChainJob
from sgbt.boosting.settings import ChainSettings
from sgbt.data.dataset import Dataset
from sgbt.data.table import Column
from sgbt.losses import Loss
from sgbt.model.ensemble import Model
from sgbt.tree.grower import TreeParams
from sgbt.tree.leaf_values import Regularization
from sgbt.uncertainty.cross_validation import assign_stratified_folds

# Residuals are a noisy target, so the trees are shallow, strongly regularised and stopped early.
_DEPTH_RANGE, _RANDOM_STRENGTH = (2, 6), 0.5
_MAX_ITERATIONS, _LEARNING_RATE, _MAX_BINS = 200, 0.15, 64


def fit_auxiliary_model(
    data: Dataset,
    columns: tuple[Column, ...],
    loss: Loss,
    groups: Array | None,
    streams: RandomStreams,
    n_jobs: int | None,
    *,
    n_folds: int,
    l2: float,
    n_iter_no_change: int,
    n_training_only: int = 0,
) -> tuple[Model, Array]:
    """Return a model of one chain per fold, and the out-of-fold raw predictions for ``data``.

    The last ``n_training_only`` rows are never held out, and get no prediction.
    """
    n_rows, rng = len(data.y) - n_training_only, streams.create_generator(StreamId.CALIBRATION)
    fold_indices = np.full(len(data.y), -1)
    fold_indices[:n_rows] = assign_stratified_folds(
        data.compute_target_key()[:n_rows], groups, n_folds, rng
    )
    tree_params = TreeParams(
        max_depth=int(np.clip(np.log2(len(data.y)) / 2 - 1.5, *_DEPTH_RANGE)),
        symmetric=True,
        regularization=Regularization(l2=l2),
        random_strength=_RANDOM_STRENGTH,
    )
    settings = ChainSettings(
        n_iterations=_MAX_ITERATIONS,
        tree_params=tree_params,
        streams=streams,
        learning_rate=_LEARNING_RATE,
        max_bins=_MAX_BINS,
        n_iter_no_change=n_iter_no_change,
    )
    jobs = [
        ChainJob(
            columns=columns,
            loss=loss,
            settings=replace(
                settings, streams=streams.spawn_streams(StreamId.CALIBRATION, 1 + fold)
            ),
            training=data.take_rows(np.flatnonzero(fold_indices != fold)),
            held_out=data.take_rows(np.flatnonzero(fold_indices == fold)),
        )
        for fold in range(n_folds)
    ]
    raw, chains = np.empty((loss.n_outputs, n_rows)), []
    for fold, result in enumerate(fit_chains(split_into_batches(jobs), n_jobs)):
        raw[:, fold_indices[:n_rows] == fold] = result.held_out_raw
        chains.append(result.chain)
    return Model(columns=columns, loss=loss, chains=tuple(chains)), raw
