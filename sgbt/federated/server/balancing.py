"""Balance a federated model under a log link, from one more exchange."""

import math
from dataclasses import replace

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.boosting.balancing import apply_balance
from sgbt.federated.fixed_point import FIXED_POINT_SCALE
from sgbt.federated.messages import PredictionTotalsRequest
from sgbt.federated.server.session import ServerSession
from sgbt.model.ensemble import Model, select_stages

# The fraction of a private fit's budget that the totals consume.
BALANCING_BUDGET_FRACTION = 0.08
# Under privacy, a prediction counts as at most this many times the target's mean.
_MAX_PREDICTION_RATIO = 20.0


def _sum_predictions(
    session: ServerSession, model: Model, request: PredictionTotalsRequest
) -> Array:
    """Return the totals of the targets and then of each stage, shape (1 + n_stages, n_targets)."""
    assert session.config is not None
    session.config = replace(session.config, chain=model.chains[0], category_dropout=())
    session.trees = ()
    [totals] = session.run_round([request], stage="balance", clipping_bound=request.clipping_bound)
    units = np.array([request.target_units] + [request.prediction_units] * request.n_stages)
    return totals.reshape(units.shape) / FIXED_POINT_SCALE * units


def balance_exactly(session: ServerSession, model: Model) -> Model:
    """Return ``model`` with predictions that have the total of the clients' targets."""
    means, n_stages = (
        np.ravel(model.chains[0].scaling.spread),
        len(select_stages(model.n_iterations)),
    )
    request = PredictionTotalsRequest(n_stages=n_stages, target_units=means, prediction_units=means)
    totals = _sum_predictions(session, model, request)
    return apply_balance(model, totals[0], totals[-1], totals[1:])


def _bound_predictions(model: Model, max_targets: Array) -> Array:
    """Return the values at which to clip predictions. A tighter bound needs less noise."""
    [chain] = model.chains
    bounds = np.minimum(max_targets, _MAX_PREDICTION_RATIO * np.ravel(chain.scaling.spread))
    if model.offset.terms:
        return bounds
    trees = model.iterate_scaled_trees(chain)
    max_raw = model.compute_intercept() + sum(tree.values.max(axis=0) for tree in trees)
    return np.minimum(bounds, model.loss.predict(max_raw[:, None]).ravel())


def balance_privately(session: ServerSession, model: Model, max_unit_weight: float) -> Model:
    """Return ``model`` balanced by noisy totals, to which one unit adds ``max_unit_weight``."""
    assert session.config is not None
    assert session.accountant is not None
    max_targets = np.array(session.config.target_ranges)[:, 1]
    bound = math.sqrt(2 * len(max_targets)) * max_unit_weight
    noise = session.accountant.compute_noise_stddev(bound, BALANCING_BUDGET_FRACTION)
    request = PredictionTotalsRequest(
        n_stages=1,
        target_units=max_targets,
        prediction_units=_bound_predictions(model, max_targets),
        clipping_bound=bound,
        noise_stddev=noise,
    )
    target_totals, prediction_totals = _sum_predictions(session, model, request)
    # James-Stein shrinkage ignores a difference that the noise explains.
    variance = noise**2 * (request.target_units**2 + request.prediction_units**2)
    difference = target_totals - prediction_totals
    difference *= 1 - variance / np.maximum(difference**2, variance)
    prediction_totals = np.maximum(prediction_totals, noise * request.prediction_units)
    return apply_balance(model, prediction_totals + difference, prediction_totals, None)
