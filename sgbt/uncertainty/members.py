"""Predictions of ensemble members, and the decomposition into knowledge and data uncertainty."""

from typing import NamedTuple

import numpy as np
from scipy.special import entr

from sgbt._utils.arrays import Array
from sgbt.data.table import Table
from sgbt.model.ensemble import Model, add_offset, map_row_blocks

# The default size of CatBoost's virtual ensembles.
_MAX_VIRTUAL_MEMBERS = 10
# Keeps the data uncertainty positive where the members' variance exceeds the residual variance.
_MIN_DATA_VARIANCE_FRACTION = 0.25


class Uncertainty(NamedTuple):
    """Variances in the target's squared units, or a classifier's entropies in nats.

    Attributes
    ----------
    mean : ndarray
        The output of ``predict`` or ``predict_proba``.
    knowledge : ndarray of shape (n_samples,)
        The disagreement between ensemble members, which more training data reduces.
    data : ndarray of shape (n_samples,)
        The irreducible noise in the target.
    total : ndarray of shape (n_samples,)
        The sum of ``knowledge`` and ``data``.
    """

    mean: Array
    knowledge: Array
    data: Array
    total: Array


def predict_member_raws(model: Model, table: Table, n_jobs: int | None) -> tuple[Array, Array]:
    """Return the raw predictions of the members and of the whole model.

    The shapes are (n_members, n_outputs, n_rows) and (n_outputs, n_rows). The members are the
    chains or, if there is only one, its states at evenly spaced iterations of its second half.
    """

    def predict_chains(rows: slice) -> Array:
        raw_predictions = [chain.predict_raw(table, rows) for chain in model.chains]
        return np.array([*raw_predictions, model.average_chains(raw_predictions)])

    def predict_virtual_members(rows: slice) -> Array:
        [chain], n_iterations = model.chains, model.n_iterations
        n_members = max(1, min(_MAX_VIRTUAL_MEMBERS, n_iterations // 2))
        tree_counts = n_iterations - n_iterations // (2 * n_members) * np.arange(n_members)
        states = chain.iterate_states(
            chain.compute_used_features(table, rows), tree_counts[::-1].tolist()
        )
        raw_predictions = [chain.scaling.to_raw(state) for state in states]
        return np.array([*raw_predictions, raw_predictions[-1]])

    raw_predictions = map_row_blocks(
        predict_chains if len(model.chains) > 1 else predict_virtual_members, table.shape, n_jobs
    )
    offset = model.offset.compute_values(table, slice(None))
    raw_predictions = add_offset(raw_predictions, offset, model.loss)
    return raw_predictions[:-1], raw_predictions[-1]


def _average_members(model: Model, values: Array) -> Array:
    weights = model.chain_weights if len(model.chains) > 1 else None
    return np.average(values, axis=0, weights=weights)


def decompose_entropy(
    model: Model, prediction: Array, member_probabilities: Array, relative_variance: Array
) -> Uncertainty:
    """Decompose the predictive entropy into mutual information and expected entropy.

    ``member_probabilities`` has shape (n_members, n_rows, n_classes). The larger a row's
    ``relative_variance``, the more weight goes to further members, each certain of another class.
    """
    weight = 1 / (1 + relative_variance)
    mean = _average_members(model, member_probabilities)
    total = entr(weight[:, None] * mean + (1 - weight[:, None]) / mean.shape[1]).sum(axis=1)
    data = np.minimum(
        weight * _average_members(model, entr(member_probabilities).sum(axis=2)), total
    )
    return Uncertainty(prediction, total - data, data, total)


def decompose_variance(
    model: Model,
    prediction: Array,
    member_means: Array,
    variance: Array,
    added_variance: Array,
    includes_members: bool,
) -> Uncertainty:
    """Decompose the predictive variance, given ``member_means`` of shape (n_members, n_rows).

    ``variance`` is that of held-out residuals if ``includes_members``, or else that of the noise.
    ``added_variance`` is for rows that are unlike the training rows.
    """
    deviations = member_means - _average_members(model, member_means)
    knowledge, data = _average_members(model, deviations**2), variance
    if includes_members:
        # Where the lower bound applies, the total exceeds the calibrated variance.
        data = np.maximum(variance - knowledge, variance * _MIN_DATA_VARIANCE_FRACTION)
    knowledge += added_variance
    return Uncertainty(prediction, knowledge, data, knowledge + data)
