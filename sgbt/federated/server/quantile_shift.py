"""Shift a model of a quantile so that it reaches its level on the held-out rows.

Leaves hold the quantiles of their own training rows. For new rows those lie too near the median.
"""

from dataclasses import replace

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.federated.messages import RowStatisticRequest
from sgbt.federated.server.job import TrainingJob
from sgbt.model.ensemble import Model, apply_raw_map
from sgbt.tree.leaf_values import RESIDUAL_EDGES, interpolate_leaf_quantiles
from sgbt.uncertainty.statistics import ResidualHistogram


def _estimate_shift(weights: Array, level: float, n_rows: float) -> float:
    """Return the shift in units of the spread, given the weights between `RESIDUAL_EDGES`."""
    if not weights.any() or n_rows < 1:
        return 0.0
    # As in conformal prediction, a new row is one more among the held-out ones.
    level = float(np.clip(level + (level - 0.5) / n_rows, 0.5 / n_rows, 1 - 0.5 / n_rows))
    shift = float(interpolate_leaf_quantiles(weights[None, :, None], level).item())
    # The bias is toward the median, so a shift in that direction is sampling error.
    return shift if shift * (level - 0.5) > 0 else 0.0


def shift_to_level(job: TrainingJob, model: Model, n_rows: int) -> Model:
    """Return ``model``, shifted if its loss is a quantile's. It was fitted on ``n_rows`` rows."""
    session, level = job.validation_session or job.session, job.loss.leaf_quantile
    n_held_out = n_rows * job.config.validation_fraction
    if job.validation_session is not None:
        n_held_out = session.aggregator.n_rows
    if level is None or level == 0.5 or not n_held_out:
        return model
    [chain] = model.chains
    session.config = replace(job.config, chain=chain, category_dropout=())
    session.trees, spreads = (), np.ravel(chain.scaling.spread)
    histograms = [ResidualHistogram(edges=RESIDUAL_EDGES * spread) for spread in spreads]
    requests = [
        RowStatisticRequest.from_statistic(histogram, target=index)
        for index, histogram in enumerate(histograms)
    ]
    totals = session.run_round(requests, stage="calibration")
    shifts = [_estimate_shift(total.astype(float), level, n_held_out) for total in totals]
    return apply_raw_map(model, 1, spreads * shifts)
