"""Statistics of held-out rows that are sums, so that the rows can be anywhere.

A statistic gives each row a few *entries*: a cell of the total, and a value to add to it.
"""

from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sgbt._utils.arrays import Array, split_into_chunks
from sgbt.data.table import Table
from sgbt.losses import Loss
from sgbt.model.ensemble import Model
from sgbt.uncertainty.distribution import draw_scores_between
from sgbt.uncertainty.families import Family

# One outlier must not choose the parameters for all other rows.
_MAX_ROW_LOG_LIKELIHOOD = 200.0
# Bounds the memory of the entries.
ROWS_PER_BLOCK = 2**15
# The kinds of targets that `ResidualSummary` counts.
ZERO, INTEGER, FRACTIONAL, CENSORED = range(4)


class RowSource(NamedTuple):
    """The rows' ``indices`` in their ``table``, and the model that predicted them."""

    model: Model
    table: Table
    indices: Array

    def compute_feature_values(self, features: Array) -> Array:
        return self.model.chains[0].compute_feature_values(features, self.table, self.indices)


class HeldOutRows(NamedTuple):
    """Rows of one target. ``uniforms`` has an independent number in [0, 1) for each."""

    loss: Loss
    y: Array
    raw: Array
    offset: Array | None
    uniforms: Array
    source: RowSource

    def take_rows(self, rows: Array | slice) -> HeldOutRows:
        return self._replace(
            y=self.y[rows],
            raw=self.raw[:, rows],
            offset=None if self.offset is None else self.offset[rows],
            uniforms=self.uniforms[rows],
            source=self.source._replace(indices=self.source.indices[rows]),
        )


class Entries(NamedTuple):
    """Both arrays broadcast to the shape (n_entries, n_rows)."""

    cells: Array
    values: Array = np.ones((1, 1))


class Statistic:
    # Whether the rows count with their class weights, as in training.
    uses_class_weights = False

    @property
    def size(self) -> int:
        raise NotImplementedError

    @property
    def max_row_norm(self) -> float:
        """The largest L2 norm of one row's entries."""
        return 1.0

    def compute_entries(self, rows: HeldOutRows) -> Entries:
        raise NotImplementedError


class Total(NamedTuple):
    """A statistic's weighted sums, scaled to count rows, and the noise on each of them."""

    sums: Array
    noise_stddev: float = 0.0


# Yields statistics, is sent their totals, and returns its result.
type Estimation[Result] = Generator[Statistic, Total, Result]


def find_cells(edges: Array, values: Array) -> Array:
    return edges.searchsorted(np.nan_to_num(values))


@dataclass(frozen=True, kw_only=True, eq=False)
class ResidualSummary(Statistic):
    """Counts of each kind of target, by absolute residual, and by the family's ``center``."""

    family: Family
    magnitude_edges: Array
    center_edges: Array

    @property
    def size(self) -> int:
        return CENSORED + len(self.magnitude_edges) + len(self.center_edges) + 3

    @property
    def max_row_norm(self) -> float:
        return 3**0.5

    def split_total(self, total: Array) -> list[Array]:
        return np.split(total, [CENSORED + 1, CENSORED + len(self.magnitude_edges) + 2])

    def compute_entries(self, rows: HeldOutRows) -> Entries:
        lower, upper = (rows.y, rows.y) if rows.y.ndim == 1 else rows.y.T
        kinds = [lower < upper, lower == 0, lower == np.floor(lower)]
        stddev = self.family.compute_base_stddev(rows.loss, rows.raw, rows.offset)
        with np.errstate(all="ignore"):
            magnitudes = np.abs(lower - rows.loss.predict(rows.raw)) / stddev
        centers = self.family.bind_rows(rows.loss, rows.raw, rows.offset).center
        cells = [
            np.select(kinds, [CENSORED, ZERO, INTEGER], FRACTIONAL),
            CENSORED + 1 + find_cells(self.magnitude_edges, magnitudes),
            self.size - len(self.center_edges) - 1 + find_cells(self.center_edges, centers),
        ]
        return Entries(np.array(cells))


@dataclass(frozen=True, kw_only=True, eq=False)
class ResidualHistogram(Statistic):
    """Counts by the target minus the prediction."""

    edges: Array

    @property
    def size(self) -> int:
        return len(self.edges) + 1

    def compute_entries(self, rows: HeldOutRows) -> Entries:
        return Entries(find_cells(self.edges, rows.y - rows.loss.predict(rows.raw))[None])


@dataclass(frozen=True, kw_only=True, eq=False)
class LogLikelihoods(Statistic):
    """The log likelihood under each row of ``candidates``, minus that under ``family``.

    Only a ``fraction`` of the rows counts, which bounds the time.
    """

    family: Family
    candidates: Array
    fraction: float

    @property
    def size(self) -> int:
        return len(self.candidates)

    @property
    def max_row_norm(self) -> float:
        return _MAX_ROW_LOG_LIKELIHOOD * self.size**0.5

    def compute_entries(self, rows: HeldOutRows) -> Entries:
        sample = rows.take_rows(indices := np.flatnonzero(rows.uniforms < self.fraction))

        def compute_values(family: Family) -> Array:
            bound = family.bind_rows(sample.loss, sample.raw, sample.offset)
            return np.nan_to_num(bound.compute_log_likelihoods(sample.y)).clip(-1e100, 1e100)

        values, reference = np.zeros((self.size, len(rows.y))), compute_values(self.family)
        for output, parameters in zip(values, self.candidates.tolist(), strict=True):
            change = compute_values(replace(self.family, parameters=tuple(parameters))) - reference
            output[indices] = change.clip(-_MAX_ROW_LOG_LIKELIHOOD, _MAX_ROW_LOG_LIKELIHOOD)
        return Entries(np.arange(self.size)[:, None], values)


@dataclass(frozen=True, kw_only=True, eq=False)
class ScoreHistogram(Statistic):
    """Counts by the family's ``center`` and by the normal score of the target.

    A score is drawn within a point mass or between two bounds. With ``separates_censored``, rows
    that have only a lower or only an upper bound are counted at that bound, in two more channels.
    """

    family: Family
    center_edges: Array
    score_edges: Array
    separates_censored: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        n_channels = 1 + 2 * self.separates_censored
        return len(self.center_edges) + 1, n_channels, len(self.score_edges) + 1

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    def compute_entries(self, rows: HeldOutRows) -> Entries:
        bound = self.family.bind_rows(rows.loss, rows.raw, rows.offset)
        lower, upper = bound.compute_scores(rows.y)
        scores = draw_scores_between(lower, upper, rows.uniforms)
        channels = np.zeros(len(scores), dtype=np.intp)
        if self.separates_censored:
            is_open = [upper == np.inf, lower == -np.inf]
            scores, channels = (
                np.select(is_open, [lower, upper], scores),
                np.select(is_open, [1, 2]),
            )
        bins = find_cells(self.center_edges, bound.center), find_cells(self.score_edges, scores)
        return Entries(np.ravel_multi_index((bins[0], channels, bins[1]), self.shape)[None])


def estimate_locally[Result](
    estimation: Estimation[Result], rows: HeldOutRows, weight: Array, n_groups: int | None
) -> Result:
    """Run ``estimation`` on rows in memory. They count as their effective sample size."""
    size = min(weight.sum() ** 2 / (weight**2).sum(), n_groups or np.inf)
    weight, total = weight * (size / weight.sum()), None
    while True:
        try:
            statistic = estimation.send(total)  # type: ignore[arg-type]
        except StopIteration as stop:
            return stop.value
        sums = np.zeros(statistic.size)
        for block in split_into_chunks(len(weight), ROWS_PER_BLOCK):
            cells, values = statistic.compute_entries(rows.take_rows(block))
            cells, values = np.broadcast_arrays(cells, values * weight[block])
            sums += np.bincount(cells.ravel(), values.ravel(), statistic.size)
        total = Total(sums)
