"""Respond to a `RowStatisticRequest`, whose statistic knows nothing of clients or of clipping."""

import logging
from itertools import pairwise, starmap

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.data.table import Rows
from sgbt.federated.client.clipping import clip_rows
from sgbt.federated.client.state import STATISTIC_KEY, ClientState, clip_to_finite
from sgbt.federated.fixed_point import FIXED_POINT_SCALE, convert_to_fixed_point, sum_by_group
from sgbt.federated.messages import RowStatisticRequest
from sgbt.uncertainty.statistics import ROWS_PER_BLOCK, HeldOutRows, RowSource, Statistic

_logger = logging.getLogger(__name__)


def _compute_entries(statistic: Statistic, rows: HeldOutRows, indices: Array) -> list[Array]:
    """Return the row index, the cell and the value of each entry, ordered by row."""
    with np.errstate(all="ignore"):
        entries = statistic.compute_entries(rows.take_rows(indices))
    indices, cells, values = (item.T.ravel() for item in np.broadcast_arrays(indices, *entries))
    if not ((cells >= 0) & (cells < statistic.size)).all():
        raise ValueError(f"A {type(statistic).__name__} has a cell outside its size.")
    return [indices, cells, values.astype(float)]


def _compute_entries_or_skip(
    statistic: Statistic, rows: HeldOutRows, indices: Array
) -> list[Array]:
    """Leave out the rows that raise an error. Under privacy, it would reveal that they exist."""
    try:
        return _compute_entries(statistic, rows, indices)
    except Exception as error:
        if len(indices) == 1:
            _logger.warning("A row was left out of a %s: %s", type(statistic).__name__, error)
            return [indices[:0], indices[:0], np.empty(0)]
    parts = (_compute_entries_or_skip(statistic, rows, half) for half in np.array_split(indices, 2))
    return list(map(np.concatenate, zip(*parts, strict=True)))


def _select_target(state: ClientState, target: int) -> HeldOutRows:
    config, data = state.config, state.data
    model, y = config.create_model(), data.y
    if config.loss.n_targets > 1:
        model, y = model.target_models[target], y[:, target]
    raw = config.chain.scaling.to_raw(state.rows.margin)[target :: config.loss.n_targets]
    source = RowSource(model, data.table, data.rows)
    return HeldOutRows(model.loss, y, raw, data.offset, state.draw_uniforms(), source)


def compute_row_statistic(state: ClientState, request: RowStatisticRequest, cohort: Rows) -> Array:
    config, statistic, bound = state.config, request.statistic, request.clipping_bound
    rows, units = _select_target(state, request.target), state.get_unit_indices(slice(None))
    indices = np.arange(len(units)) if request.uses_all_rows else state.select_held_out(cohort)
    if request.row_fraction < 1:
        indices = indices[state.sample_rows(request.row_fraction, STATISTIC_KEY)[indices]]
    weights = state.data.get_weights()
    if statistic.uses_class_weights and config.class_weights is not None:
        weights = weights * config.class_weights[rows.y]
    if request.max_rows_per_unit is not None:
        sizes = np.bincount(units[indices], minlength=units[-1] + 1).clip(1)
        weights = weights * np.minimum(request.max_rows_per_unit / sizes, 1)[units]

    total = np.zeros(request.size, dtype=np.int64)
    compute_entries = _compute_entries if bound is None else _compute_entries_or_skip
    # A block holds whole units, so that each is clipped once.
    starts = np.unique(units[indices].searchsorted(units[indices[::ROWS_PER_BLOCK]]))
    for block in starmap(slice, pairwise([*starts, len(indices)])):
        entry_rows, cells, values = compute_entries(statistic, rows, indices[block])
        values = clip_to_finite(values, -config.max_row_value, config.max_row_value)
        values = convert_to_fixed_point(values, weights[entry_rows])[None]
        if bound is not None:
            limit = bound * FIXED_POINT_SCALE
            values = clip_rows(values, units[entry_rows], cells, limit, config, None)
        total += sum_by_group(cells, values, request.size)[0]
    return total
