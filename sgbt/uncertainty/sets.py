"""A classifier's prediction sets."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtr, ndtri

from sgbt._utils.arrays import Array, weighted_quantile
from sgbt.data.table import Table
from sgbt.uncertainty.conformal import ConformalModel, SlotTables
from sgbt.uncertainty.quantiles import LEVEL_TOLERANCE
from sgbt.uncertainty.shift import Shift

# Keeps the normal score of a p-value finite.
_MIN_P_VALUE = 1e-30
# Sampling error rarely exceeds this, so a larger difference is a fault of the probabilities.
_MAX_STANDARD_ERRORS = 2.0
# A threshold can be a stored probability, which rows with the same leaves must reach in spite of
# rounding. These bound the error of a logit, and the relative error of a softmax.
_LOGIT_TOLERANCE, _SOFTMAX_TOLERANCE = 1e-10, 1e-15


def stabilize_class_tables(tables: SlotTables, probabilities: Array, weight: Array) -> SlotTables:
    """Reduce the sampling error of each class's quantiles, which is large for a rare class.

    Every row belongs to a class with its calibrated probability, which gives a second, less noisy
    estimate of the quantiles. It is clipped to the first's sampling error, and averaged with it.
    """
    stabilized = list(tables)
    for index, table in enumerate(tables[1:]):
        if table is not None:
            levels, scores = table.levels, probabilities[:, index]
            expected = weighted_quantile(scores, weight * scores, levels)
            error = _MAX_STANDARD_ERRORS * np.sqrt(
                levels * (1 - levels) / table.effective_sample_size
            )
            limits = (table.interpolate_values(levels + side * error) for side in (-1, 1))
            values = (table.values + expected.clip(*limits)) / 2
            stabilized[1 + index] = replace(table, values=np.maximum.accumulate(values))
    return tuple(stabilized)


def _collect_tables(
    conformal: ConformalModel, shifts: Sequence[Shift], table: Table
) -> list[tuple[Array, SlotTables]]:
    """Return row masks with their tables. A row that is in several takes the widest set."""
    subgroups = conformal.find_subgroups(table)
    tables = [(subgroups == index, conformal.tables[index]) for index in np.unique(subgroups)]
    shifted = [shift for shift in shifts if shift.class_tables]
    return tables + [(shift.compute_horizons(table) > 0, shift.class_tables) for shift in shifted]


def compute_thresholds(
    tables: SlotTables,
    conformal: ConformalModel,
    confidence_level: float,
    class_conditional: bool,
    is_exact: bool,
) -> Array:
    """Return the probability that puts each class in a set, or one value for all classes.

    With ``is_exact``, a threshold is one of the stored scores, and is not interpolated.
    """
    n_slots = len(conformal.tables[0])
    levels = np.full(n_slots, 1 - confidence_level)
    for slot, tracker in enumerate(conformal.trackers):
        levels[slot] = ndtr(tracker.adjust_scores(ndtri(levels[slot : slot + 1])))[0]

    def find_threshold(slot: int) -> float:
        scores = tables[slot]
        if scores is None or 1 - confidence_level < scores.levels[0] - LEVEL_TOLERANCE:
            return 0.0
        level = scores.round_levels_down(levels[slot]) if is_exact else levels[slot]
        return float(np.interp(level, np.append(0, scores.levels), np.append(0, scores.values)))

    values = np.array(list(map(find_threshold, range(1, n_slots) if class_conditional else [0])))
    return values * (1 - _LOGIT_TOLERANCE * (1 - values) - _SOFTMAX_TOLERANCE)


def add_most_probable(sets: Array, probabilities: Array, class_conditional: bool) -> Array:
    """Add the most probable class to each empty set or, unless ``class_conditional``, to all."""
    is_most_probable = probabilities == probabilities.max(axis=1, keepdims=True)
    if class_conditional:
        # Adding it to every set would cover a frequent class far more often than stated.
        is_most_probable &= ~sets.any(axis=1, keepdims=True)
    return sets | is_most_probable


def has_class_tables(conformal: ConformalModel) -> bool:
    """Return False for a model of format version 1, which has no tables for classes."""
    return len(conformal.tables[0]) > 1


def compute_prediction_sets(
    probabilities: Array,
    conformal: ConformalModel,
    shifts: Sequence[Shift],
    table: Table,
    confidence_level: float,
    class_conditional: bool,
    is_exact: bool,
) -> Array:
    """Return a mask of the classes whose probability reaches their conformal threshold."""
    class_conditional = class_conditional and has_class_tables(conformal)
    sets = np.zeros(probabilities.shape, dtype=bool)
    for mask, tables in _collect_tables(conformal, shifts, table):
        sets[mask] |= probabilities[mask] >= compute_thresholds(
            tables, conformal, confidence_level, class_conditional, is_exact
        )
    return add_most_probable(sets, probabilities, class_conditional)


def observe_classes(
    probabilities: Array, y: Array, conformal: ConformalModel, shifts: Sequence[Shift], table: Table
) -> ConformalModel:
    """Return ``conformal`` after the true classes ``y``, tracked by their conformal p-values."""
    true_probabilities, n_slots = probabilities[np.arange(len(y)), y], len(conformal.tables[0])
    p_values = np.full((2, len(y)), _MIN_P_VALUE)
    for mask, tables in _collect_tables(conformal, shifts, table):
        for slot, scores in enumerate(tables):
            rows, kind = mask & (y == slot - 1) if slot else mask, min(slot, 1)
            if scores is not None:
                knots = np.append(0, scores.values), np.append(0, scores.levels)
                levels = np.interp(true_probabilities[rows], *knots)
                p_values[kind, rows] = np.maximum(p_values[kind, rows], levels)
    overall, by_class = ndtri(p_values)
    return conformal.observe_scores(overall, [by_class[y == index] for index in range(n_slots - 1)])
