"""Choose the rows that each chain holds out, and collect the out-of-fold predictions."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sgbt._utils.arrays import Array
from sgbt._utils.random import RandomStreams, StreamId
from sgbt.data.dataset import Dataset
from sgbt.data.table import Column

# The training indices and the held-out indices, among the rows of positive weight.
Split = tuple[Array, Array]

# A chain trains on at least 80% of the rows.
_MIN_FOLDS = 5
# More folds leave more rows to train on. Each limit applies if enough rows are held out in total.
_MAX_FOLDS_SMALL, _MIN_HELD_OUT_SMALL = 10, 400
_MAX_FOLDS_LARGE, _MIN_HELD_OUT_LARGE = 20, 3_500
# Rows held out by two chains cost training data, so their fraction and their number are limited.
_MAX_OVERLAP_FRACTION = 0.2
_MAX_OVERLAP_ROWS = 500
# Fewer rows or groups give too few pairs to compare chains.
_MIN_OVERLAP_UNITS = 50

# Fewer copies make the held-out loss only slightly optimistic.
_MIN_COPY_FRACTION = 0.25
# Resampling draws about as many rows as it has. When the typical row has this many copies, the next
# row is most likely one more (Good-Turing).
_MIN_TRUE_REPEAT_COUNT = 8
# A column is continuous if it has this many distinct values, and nearly one for each distinct row.
_MIN_CONTINUOUS_VALUES = 20
_MIN_CONTINUOUS_FRACTION = 0.7
# Data is often doubled or tripled by concatenation, so only more periods suggest a schedule.
MIN_SCHEDULE_PERIODS = 4
# A schedule may have exceptions, such as weekends or missing rows.
_MIN_REGULAR_FRACTION = 0.8
# Steps that differ by less than this fraction are equal but for rounding.
_STEP_TOLERANCE = 1e-2
# The mean squared step over the variance (von Neumann ratio) is 2 for independent values.
_MAX_SMOOTH_STEP_RATIO = 0.5


def assign_stratified_folds(
    y: Array, group: Array | None, n_folds: int, generator: np.random.Generator
) -> Array:
    """Return a fold index in ``[0, n_folds)`` for each row, stratified by ``y``.

    If ``group`` is not None, the rows of a group get one fold, and groups are stratified by size.
    """
    if group is not None:
        _, group, sizes = np.unique(group, return_inverse=True, return_counts=True)
        return assign_stratified_folds(-sizes, None, n_folds, generator)[group]
    shuffled = generator.permutation(len(y))
    order = shuffled[np.argsort(y[shuffled], kind="stable")]
    fold_permutations = np.tile(np.arange(n_folds, dtype=np.int16), (-(-len(y) // n_folds), 1))
    fold_indices = np.empty(len(y), dtype=np.int16)
    fold_indices[order] = generator.permuted(fold_permutations, axis=1).ravel()[: len(y)]
    return fold_indices


def count_folds(n_units: int, n_chains: int) -> int:
    """Return into how many folds to divide ``n_units`` rows or groups. A chain holds out one."""
    n_held_out = n_units * n_chains
    n_folds = max(
        min(_MAX_FOLDS_SMALL, n_held_out // _MIN_HELD_OUT_SMALL),
        min(_MAX_FOLDS_LARGE, n_held_out // _MIN_HELD_OUT_LARGE),
    )
    return min(max(n_folds, n_chains, _MIN_FOLDS), n_units)


def make_random_splits(
    y: Array, group: Array | None, n_chains: int, streams: RandomStreams, overlap: bool
) -> list[Split]:
    """Return ``n_chains`` splits that hold out different folds, or none for a single row or group.

    With ``overlap``, some rows are held out by two chains, to estimate the variance between chains.
    """
    n_units = len(y) if group is None else int(group.max()) + 1
    if n_units < 2:
        return []
    n_folds = count_folds(n_units, n_chains)
    generator = streams.create_generator(StreamId.FOLDS)
    fold_indices = assign_stratified_folds(y, group, n_folds, generator)
    n_used_folds = min(n_chains, n_folds)
    is_overlap = np.zeros(len(y), dtype=bool)
    if overlap and n_used_folds > 1 and n_units >= _MIN_OVERLAP_UNITS:
        overlap_fraction = min(
            _MAX_OVERLAP_FRACTION, _MAX_OVERLAP_ROWS * n_folds / (n_units * n_used_folds)
        )
        is_overlap = (generator.random(n_units) < overlap_fraction)[
            slice(None) if group is None else group
        ]
    held_out_masks = [
        (fold_indices == chain % n_used_folds)
        | (is_overlap & (fold_indices == (chain + 1) % n_used_folds))
        for chain in range(n_chains)
    ]
    return [
        (np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out))
        for is_held_out in held_out_masks
    ]


def check_cv_splits(
    cv: Any, data: Dataset, y: Any, groups: Array | None, is_classifier: bool
) -> list[Split]:
    """Validate the splits of ``cv``, and convert their rows of X to indices into ``data``."""
    n_rows = len(data.table)
    row_to_index = np.full(n_rows, -1)
    row_to_index[data.rows] = np.arange(len(data.rows))

    def convert_to_indices(rows: Any) -> Array:
        rows = np.asarray(rows)
        rows = np.flatnonzero(rows) if rows.dtype == bool and len(rows) == n_rows else rows
        if rows.size and (rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= n_rows):
            raise ValueError(
                f"cv must yield integer row indices from 0 to {n_rows - 1}, got {rows!r}."
            )
        indices: Array = row_to_index[rows.astype(np.intp)]
        if not (indices >= 0).any():
            raise ValueError(
                "A split of cv has no training row or no held-out row of positive weight. "
                "Change cv or sample_weight."
            )
        return np.unique(indices[indices >= 0])

    # Imported late, so that reading a model or a message does not load scikit-learn.
    from sklearn.model_selection import check_cv

    splitter = check_cv(cv, y, classifier=is_classifier)
    splits = [
        (convert_to_indices(training), convert_to_indices(held_out))
        for training, held_out in splitter.split(np.empty((n_rows, 0)), y, groups)
    ]
    if not splits:
        raise ValueError("cv yielded no splits. One fit exhausts a generator, so pass a list.")
    if any(np.isin(held_out, training).any() for training, held_out in splits):
        raise ValueError(
            "A split of cv trains on rows that it also holds out. Make the two sets disjoint."
        )
    return splits


def are_forward_splits(splits: list[Split], data: Dataset, time_column: int | None) -> bool:
    """Return whether each of several splits holds out only later rows, by order or by time.

    A single split is a validation set, which the model must not train on.
    """
    orders = [np.arange(len(data.y))]
    if time_column is not None:
        orders.append(data.table.get_column(time_column, data.rows))
    return len(splits) > 1 and any(
        all(order[train].max() <= order[test].min() for train, test in splits) for order in orders
    )


class Folds(NamedTuple):
    """The split of each chain, and the grouping of rows that the splits respect."""

    splits: list[Split]
    group: Array | None  # Each row's group index. A group is held out together.
    distinct: Dataset  # The rows without artificial copies.
    digest: str  # Hash of each chain's training rows. Empty if nothing is held out.


def plan_folds(
    data: Dataset,
    columns: tuple[Column, ...],
    group: Array | None,
    user_splits: list[Split] | None,
    n_chains: int | None,
    streams: RandomStreams,
) -> Folds:
    """Return a split for each chain, from ``user_splits`` or, if that is None, at random."""
    digests, distinct = data.hash_rows(), data
    if user_splits is not None:
        # In time order the last splits train on the most rows.
        splits = [
            user_splits[index % len(user_splits)]
            for index in range(-(n_chains or len(user_splits)), 0)
        ]
    else:
        if group is None and (group := find_duplicate_groups(data, columns, digests)) is not None:
            distinct = data.take_rows(np.unique(group, return_index=True)[1])
        is_regression = data.y.dtype.kind == "f"
        splits = make_random_splits(
            data.compute_target_key(), group, n_chains or 1, streams, overlap=is_regression
        )
    digest = hash_folds(digests, [training for training, _ in splits]) if splits else ""
    return Folds(splits, group, distinct, digest)


def is_evenly_spaced(values: Array) -> bool:
    """Return whether most gaps between the sorted, distinct ``values`` are equal."""
    gaps = np.diff(values.astype(float))
    is_equal = np.isclose(gaps, np.median(gaps), rtol=_STEP_TOLERANCE, atol=0)
    return bool(is_equal.mean() > _MIN_REGULAR_FRACTION)


def _is_periodic(groups: Array) -> bool:
    """Return whether most rows are followed by the same other row as at their last occurrence."""
    order = np.argsort(groups[:-1], kind="stable")
    current, following = groups[order], groups[order + 1]
    is_regular = (following[1:] == following[:-1]) & (following != current)[1:]
    return bool(is_regular[current[1:] == current[:-1]].mean() > _MIN_REGULAR_FRACTION)


def _is_smooth(values: Array) -> bool:
    """Return whether consecutive ``values`` have similar ranks, as a function of time does."""
    ranks = np.unique(values, return_inverse=True)[1].astype(float)
    return bool(np.mean(np.diff(ranks) ** 2) < _MAX_SMOOTH_STEP_RATIO * ranks.var())


def find_duplicate_groups(
    data: Dataset, columns: tuple[Column, ...], digests: Array
) -> Array | None:
    """Return a group index for each row if many rows are copies that new data would not repeat.

    Resampling makes such copies, and a chain that trains on one has seen the others. Copies are
    true repeats instead, and the result is None, if the typical row has many of them, or if every
    continuous column follows a schedule: its values are evenly spaced, or the rows recur
    periodically and it varies smoothly from row to row.
    """
    sorted_digests = np.sort(digests)
    if np.count_nonzero(sorted_digests[1:] == sorted_digests[:-1]) < _MIN_COPY_FRACTION * len(
        sorted_digests
    ):
        return None
    _, first_indices, groups, counts = np.unique_all(digests)
    median_count = np.median(counts)
    if median_count >= _MIN_TRUE_REPEAT_COUNT:
        return None
    is_periodic = median_count >= MIN_SCHEDULE_PERIODS and _is_periodic(groups)
    min_values = max(_MIN_CONTINUOUS_VALUES, _MIN_CONTINUOUS_FRACTION * len(counts))
    for index in data.table.get_dense_columns():
        values = data.table.get_column(index, data.rows[np.sort(first_indices)])
        values = values[np.isfinite(values)]
        distinct_values = np.unique(values)
        if columns[index].kind == "category" or len(distinct_values) < min_values:
            continue
        is_grid = median_count > 1 and is_evenly_spaced(distinct_values)
        if not (is_grid or (is_periodic and _is_smooth(values))):
            return groups
    # Rows of many sparse columns, such as documents, do not coincide at random.
    is_sparse = len(data.table.sparse_columns) and len(counts) >= _MIN_CONTINUOUS_VALUES
    return groups if is_sparse and median_count > 1 else None


def hash_folds(digests: Array, training_indices: list[Array]) -> str:
    """Return a hash of each chain's set of training rows, given the row hashes ``digests``."""
    sums = np.array([digests[indices].sum() for indices in training_indices], dtype="<u8")
    return hashlib.sha256(sums.tobytes()).hexdigest()


@dataclass(frozen=True, kw_only=True, slots=True)
class OutOfFoldPredictions:
    """Held-out rows, and their mean ``raw`` prediction of shape (n_outputs, n_rows).

    The mean is over the chains that held a row out, whose number is ``n_held_by`` (n_rows,).
    """

    data: Dataset
    raw: Array
    n_held_by: Array
    n_chains: int
    group: Array | None = None
    # For the rows held out twice or more: their indices (n_paired,), and two chains' raw
    # predictions (2, n_outputs, n_paired).
    paired: Array
    pairs: Array

    @property
    def n_groups(self) -> int | None:
        return None if self.group is None else len(np.unique(self.group))

    def select_target(self, index: int) -> OutOfFoldPredictions:
        outputs = slice(index, None, self.data.y.shape[1])
        data = self.data.select_target(index)
        return replace(self, data=data, raw=self.raw[outputs], pairs=self.pairs[:, outputs])


def collect_out_of_fold_predictions(
    data: Dataset,
    held_out_indices: Sequence[Array],
    chain_raws: Sequence[Array],
    group: Array | None = None,
) -> OutOfFoldPredictions:
    """Average the chains' predictions for each held-out row.

    Chain ``c`` predicted ``chain_raws[c]`` for the rows ``held_out_indices[c]`` of ``data``.
    """
    held_indices = np.unique(np.concatenate(held_out_indices))
    counts = np.zeros(len(held_indices), dtype=np.intp)
    total = np.zeros((len(chain_raws[0]), len(held_indices)))
    first_two_raws = np.zeros((2, *total.shape))
    for chain_indices, raw in zip(held_out_indices, chain_raws, strict=True):
        index = np.searchsorted(held_indices, chain_indices)
        is_first_two = counts[index] < 2
        first_two_raws[counts[index][is_first_two], :, index[is_first_two]] = raw.T[is_first_two]
        total[:, index] += raw
        counts[index] += 1
    paired = np.flatnonzero(counts > 1)
    return OutOfFoldPredictions(
        data=data.take_rows(held_indices),
        raw=total / counts,
        n_held_by=counts,
        n_chains=len(chain_raws),
        group=None if group is None else group[held_indices],
        paired=paired,
        pairs=first_two_raws[..., paired],
    )


def wrap_validation_predictions(data: Dataset, raw: Array) -> OutOfFoldPredictions:
    """Return ``raw`` (n_outputs, n_rows) as if one chain had held out all of ``data``."""
    return collect_out_of_fold_predictions(data, [np.arange(len(data.y))], [raw], data.groups)
