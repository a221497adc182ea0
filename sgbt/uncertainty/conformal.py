"""Conformal calibration by subgroup and class, and its adaptation to drift.

A row's *score* is the normal score of its target for a regressor, and the probability of its true
class for a classifier. A *slot* is 0 for all rows, and 1 + k for the rows of class k.
"""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import ndtr, ndtri

from sgbt._utils.arrays import Array
from sgbt.data.dataset import Dataset
from sgbt.data.table import Table
from sgbt.uncertainty.distribution import draw_scores_between
from sgbt.uncertainty.quantiles import QuantileTable, interpolate_with_unit_slope

# One for each slot. None means that no row was observed.
type SlotTables = tuple[QuantileTable | None, ...]

# A 90% interval needs 19 scores. Smaller subgroups are pooled.
_MIN_SUBGROUP_ROWS = 19
# The recent scores estimate a 5% tail to about 1%, and a shift reaches that tail after 15 rows.
_WINDOW_SIZE = 300
# The step of adaptive conformal inference (Gibbs and Candes, 2021), and the scores that it tracks.
_STEP_SIZE = 0.005
TRACKED_SCORES = np.linspace(-3, 3, 25)
# A tail probability stays within this factor of the nominal one, so intervals stay finite.
_MAX_LEVEL_FACTOR = 5.0
# Earlier rows of one update no longer affect its result noticeably.
_MAX_UPDATE_ROWS = 5000


@dataclass(frozen=True, slots=True)
class DriftTracker:
    """The latest normal scores, oldest first, and the level to use for each of `TRACKED_SCORES`."""

    recent_scores: Array
    levels: Array

    @classmethod
    def create_neutral(cls) -> DriftTracker:
        # Multiples of the golden ratio put the quantiles in an order in which every part is even.
        ranks = np.argsort(np.argsort(np.arange(_WINDOW_SIZE) * (np.sqrt(5) - 1) / 2 % 1))
        return cls(ndtri((ranks + 1) / (_WINDOW_SIZE + 1)), ndtr(TRACKED_SCORES))

    def observe_scores(self, scores: Array) -> DriftTracker:
        """Return the tracker after ``scores``, taken one at a time, so batching has no effect."""
        size, levels, nominal = len(self.recent_scores), self.levels, ndtr(TRACKED_SCORES)
        history = np.append(self.recent_scores, scores[-_MAX_UPDATE_ROWS:])
        tail, is_lower = np.minimum(nominal, 1 - nominal), nominal < 0.5
        limits = [tail / _MAX_LEVEL_FACTOR, np.minimum(tail * _MAX_LEVEL_FACTOR, 0.5)]
        minimum, maximum = np.where(is_lower, limits, 1 - np.array(limits[::-1]))
        for index in range(size, len(history)):
            rank = (np.count_nonzero(history[index - size : index] < history[index]) + 0.5) / (
                size + 1
            )
            levels = (levels + _STEP_SIZE * (nominal - (rank < levels))).clip(minimum, maximum)
        return DriftTracker(history[-size:], levels)

    def adjust_scores(self, scores: Array) -> Array:
        size = len(self.recent_scores)
        ranks = ndtri(np.arange(1, size + 1) / (size + 1))
        adjusted = interpolate_with_unit_slope(scores, TRACKED_SCORES, ndtri(np.sort(self.levels)))
        return interpolate_with_unit_slope(adjusted, ranks, np.sort(self.recent_scores))


def tabulate_scores(
    data: Dataset, scores: Array, n_classes: int, n_groups: int | None
) -> SlotTables:
    """Return a table of the ``scores`` of ``data`` for each slot. A regressor has 0 classes."""
    masks = [np.ones(len(scores), dtype=bool), *(data.y == index for index in range(n_classes))]
    weight = data.get_weights()
    return tuple(
        QuantileTable.from_scores(scores[mask], weight[mask], n_groups) if mask.any() else None
        for mask in masks
    )


def _read_keys(table: Table, columns: tuple[int, ...], rows: Array | slice) -> Array:
    """Return the values of ``columns``, shape (n_rows, n_columns), finite even where missing."""
    values = table.get_block(np.array(columns, dtype=np.intp), rows).T
    return np.nan_to_num(values, nan=np.finfo(float).min) + 0.0


@dataclass(frozen=True, kw_only=True, slots=True)
class ConformalModel:
    """``tables[0]`` is for all rows, and ``tables[1 + i]`` for the subgroup with ``keys[i]``.

    Any table after those is for the pooled small subgroups.
    """

    tables: tuple[SlotTables, ...] = ((None,),)
    columns: tuple[int, ...] = ()
    keys: Array = field(default_factory=lambda: np.empty((0, 0)))
    trackers: tuple[DriftTracker, ...] = ()  # One for each slot, after any update.

    def refit_tables(
        self, data: Dataset, scores: Array, n_classes: int, n_groups: int | None
    ) -> ConformalModel:
        """Return a model of the ``scores`` of ``data`` alone, with the same ``columns``."""
        columns = self.columns
        subsets, keys = [np.arange(len(scores))], np.empty((0, len(columns)))
        if columns:
            keys, indices, counts = np.unique(
                _read_keys(data.table, columns, data.rows),
                axis=0,
                return_inverse=True,
                return_counts=True,
            )
            is_large = counts >= _MIN_SUBGROUP_ROWS
            members = np.split(np.argsort(indices, kind="stable"), counts.cumsum()[:-1])
            subsets += [members[index] for index in np.flatnonzero(is_large)]
            if len(pooled := np.flatnonzero(~is_large[indices])) >= _MIN_SUBGROUP_ROWS:
                subsets.append(pooled)
            keys = keys[is_large]
        tables = (
            tabulate_scores(data.take_rows(rows), scores[rows], n_classes, n_groups)
            for rows in subsets
        )
        return ConformalModel(tables=tuple(tables), columns=columns, keys=keys)

    @property
    def pooled_index(self) -> int:
        """The index into ``tables`` of the rows that have none of the ``keys``."""
        return len(self.tables) - 1 if len(self.tables) > len(self.keys) + 1 else 0

    def read_keys(self, table: Table) -> Array:
        """Return each row's values to compare with ``keys``, shape (n_rows, n_columns)."""
        return _read_keys(table, self.columns, slice(None))

    def find_subgroups(self, table: Table) -> Array:
        """Return the index into ``tables`` of each row."""
        pooled_index = self.pooled_index
        if not len(self.keys):
            return np.full(len(table), pooled_index)
        all_keys = np.vstack([self.keys, self.read_keys(table)])
        distinct, indices = np.unique(all_keys, axis=0, return_inverse=True)
        subgroups = np.full(len(distinct), pooled_index)
        subgroups[indices[: len(self.keys)]] = 1 + np.arange(len(self.keys))
        return subgroups[indices[len(self.keys) :]]

    def adjust_scores(
        self, subgroups: Array, scores: Array, rows: Array, rounds_outward: bool
    ) -> Array:
        """Return the uncalibrated normal scores that have the calibrated ``scores`` in ``rows``."""
        scores = self.trackers[0].adjust_scores(scores) if self.trackers else scores.copy()
        subgroups = subgroups[rows]
        for index in np.flatnonzero(np.bincount(subgroups)):
            if (table := self.tables[index][0]) is not None:
                is_member = subgroups == index
                knots, values = ndtri(table.levels), scores[is_member]
                if rounds_outward and not self.trackers:
                    values = ndtri(table.round_levels_outward(ndtr(values)))
                    values = np.where(np.isfinite(values), values, scores[is_member])
                scores[is_member] = interpolate_with_unit_slope(values, knots, table.values)
        return scores

    def draw_scores(self, table: Table, bounds: Array, rng: np.random.Generator) -> Array:
        """Draw each row's score within ``bounds`` (2, n_rows), from its subgroup's distribution."""
        subgroups, calibrated = self.find_subgroups(table), bounds.copy()
        for index, (scores, *_) in enumerate(self.tables):
            if scores is not None:
                rows, knots = subgroups == index, ndtri(scores.levels)
                calibrated[:, rows] = interpolate_with_unit_slope(
                    bounds[:, rows], scores.values, knots
                )
        draws = draw_scores_between(calibrated[0], calibrated[1], rng.random(len(table)))
        return self.adjust_scores(subgroups, draws, np.arange(len(table)), False).clip(*bounds)

    def observe_scores(self, scores: Array, class_scores: list[Array]) -> ConformalModel:
        """Return the model after the normal scores of new rows, overall and for each class."""
        slots = [scores, *class_scores]
        trackers = self.trackers or (DriftTracker.create_neutral(),) * len(slots)
        return replace(
            self, trackers=tuple(map(DriftTracker.observe_scores, trackers, slots, strict=True))
        )
