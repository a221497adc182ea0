"""Measure the errors on rows that no held-out row resembles.

Auxiliary chains repeat the situation within the training rows: they predict past a cutoff in time,
or for categories that they did not train on.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array
from sgbt._utils.random import RandomStreams, StreamId
from sgbt.boosting.chain import fit_chains, split_into_batches
from sgbt.boosting.jobs import ChainJob
from sgbt.boosting.settings import ChainSettings
from sgbt.data.dataset import Dataset
from sgbt.data.input_data import get_column_index
from sgbt.data.table import Column, RowSubset
from sgbt.model.ensemble import Model
from sgbt.tree.grower import TreeParams
from sgbt.tree.leaf_values import Regularization
from sgbt.uncertainty.cross_validation import Split, assign_stratified_folds
from sgbt.uncertainty.shift import Experiment, Shift

# A numeric column with fewer distinct values is more likely a sorted label than a time.
_MIN_DISTINCT_TIMES = 6
# Up to this fraction of the rows is ignored, if it follows a gap this many times any earlier one.
_MAX_ISOLATED_FRACTION, _ISOLATING_GAP_RATIO = 0.01, 5
# Fewer rows give cutoffs too few rows to train and to test on.
_MIN_ROWS = 60
# The cutoffs, and the period after each that is predicted, as fractions of the distinct times.
_CUTOFFS, _TEST_PERIOD = (0.5, 0.6, 0.7, 0.8, 0.9), 0.25
# Of forward splits' rows, this fraction calibrates the start of a forecast, if they are enough.
_SHORT_HORIZON_FRACTION, _MIN_SHORT_HORIZON_ROWS = 0.25, 200
# A column with fewer categories is usually a fixed list, and its few effects estimate no variance.
_MIN_CATEGORIES = 9
# An identifier is sought among this many columns, if they have this importance.
_MAX_CANDIDATES, _MIN_IMPORTANCE, _N_CATEGORY_FOLDS = 12, 0.01, 3
# A numeric identifier repeats, has few enough values to store, and explains this much variance.
_MIN_ROWS_PER_IDENTIFIER, _MAX_IDENTIFIERS, _MIN_IDENTIFIER_VARIANCE = 3, 100_000, 0.1
_CHI_SQUARED_MEDIAN = 0.455
# The auxiliary chains take large steps, on a limited number of rows.
_LEARNING_RATE, _MAX_FORECAST_ROWS, _MAX_CATEGORY_ROWS = 0.35, 12_000, 5_000
_ITERATION_FRACTION, _ITERATION_RANGE = 1 / 3, (10, 80)
_TREE_PARAMS = TreeParams(max_depth=6, symmetric=True, regularization=Regularization(l2=3.0))
_MICROSECONDS_PER_WEEK = 7 * 86_400e6


def find_time_column(
    time_feature: Any, data: Dataset, names: Sequence[str], columns: Sequence[Column]
) -> int | None:
    """Resolve ``time_feature``. "auto" prefers a date by which the rows are sorted."""
    if time_feature is None:
        return None
    if time_feature != "auto":
        index = get_column_index(time_feature, names, len(columns), "time_feature")
        if columns[index].kind in ("category", "empty"):
            raise ValueError(
                f"time_feature={time_feature!r} must be a column of dates or numbers, but it is "
                f"of the kind {columns[index].kind!r}. Convert it, or set time_feature=None."
            )
        return index
    # A few rows rule out almost every unsorted column, without reading all of it.
    first_rows = data.rows[:: 1 + len(data.rows) // 64]
    steps = np.diff(np.nan_to_num(data.table.get_block(np.arange(len(columns)), first_rows)))
    is_date = np.array([column.kind == "instant" for column in columns])
    is_number = np.array([column.kind in ("number", "duration") for column in columns])
    candidates = []
    for index in np.flatnonzero(
        is_date | (is_number & (steps >= 0).all(1) & steps.any(1))
    ).tolist():
        values = data.table.get_column(index, data.rows)
        values = values[np.isfinite(values)]
        is_sorted, n_distinct = bool((values[1:] >= values[:-1]).all()), len(np.unique(values))
        if (is_sorted or is_date[index]) and n_distinct >= _MIN_DISTINCT_TIMES:
            candidates.append((bool(is_date[index]), is_sorted, values.max(), -index))
    return -max(candidates)[-1] if candidates else None


def select_short_horizons(
    times: Array, held_out_indices: list[Array], raws: list[Array]
) -> tuple[list[Array], list[Array]]:
    """Keep each forward split's earliest rows. The error at longer horizons is added separately."""
    fraction = max(
        _SHORT_HORIZON_FRACTION, _MIN_SHORT_HORIZON_ROWS / sum(map(len, held_out_indices))
    )
    kept = [
        np.sort(np.argsort(times[indices], kind="stable")[: math.ceil(fraction * len(indices))])
        for indices in held_out_indices
    ]
    return (
        [indices[rows] for indices, rows in zip(held_out_indices, kept, strict=True)],
        [raw[:, rows] for raw, rows in zip(raws, kept, strict=True)],
    )


def _plan_forward_splits(times: Array) -> Iterator[Split]:
    distinct = np.unique(times[np.isfinite(times)])
    if len(distinct) < 2:
        return
    n_tested = max(1, round(_TEST_PERIOD * len(distinct)))
    for count in np.unique((np.array(_CUTOFFS) * len(distinct)).astype(int).clip(1)):
        is_past, end = times <= distinct[count - 1], distinct[: count + n_tested][-1]
        yield np.flatnonzero(is_past), np.flatnonzero(~is_past & (times <= end))


def _is_numeric_identifier(values: Array, target: Array) -> bool:
    """Return whether repeated whole numbers have effects that their neighbours do not predict."""
    is_finite = np.isfinite(values)
    distinct, indices, counts = np.unique(
        values[is_finite], return_inverse=True, return_counts=True
    )
    max_count = min(len(indices) / _MIN_ROWS_PER_IDENTIFIER, _MAX_IDENTIFIERS)
    if not _MIN_CATEGORIES <= len(distinct) <= max_count or (distinct % 1).any():
        return False
    target = target[is_finite]
    means = np.bincount(indices, target) / counts
    noise = np.sum((target - means[indices]) ** 2) / (len(indices) - len(distinct)) / counts
    # Second differences remove a trend. Medians ignore a few jumps, and a few rare values.
    variances = (noise[2:] + 4 * noise[1:-1] + noise[:-2]) / 6
    roughness = np.median(np.diff(means, 2) ** 2 / 6 / _CHI_SQUARED_MEDIAN - variances)
    return bool(roughness > max(_MIN_IDENTIFIER_VARIANCE * target.var(), np.median(variances)))


def _plan_category_shifts(
    model: Model, data: Dataset, split: tuple[Dataset, Dataset]
) -> list[Shift]:
    """Return shifts for important identifiers, unless the held-out rows were new in them."""
    importances = model.compute_feature_importances()
    candidates: list[tuple[int, int, Shift]] = []
    # Ranks keep a heavy tail from hiding the effects.
    target = np.sort(key := data.compute_target_key()).searchsorted(key).astype(float)
    for index in np.argsort(-importances, kind="stable")[:_MAX_CANDIDATES].tolist():
        column, values = model.columns[index], data.table.get_column(index, data.rows).astype(float)
        is_numeric = column.kind == "number"
        if importances[index] < _MIN_IMPORTANCE or not (
            _is_numeric_identifier(values, target)
            if is_numeric
            else len(column.levels) >= _MIN_CATEGORIES
        ):
            continue
        trained, held_out = (part.table.get_column(index, part.rows) for part in split)
        if np.isin(held_out, trained).mean() > 0.5:
            distinct = np.unique(values[np.isfinite(values)])
            shift = Shift(column=index, known_values=distinct if is_numeric else None)
            candidates.append((len(distinct), -len(candidates), shift))
    # The most important one, and the one with the most values, which is the likeliest to be new.
    selected = [candidates[0], max(candidates)] if candidates else []
    return list({shift.column: shift for *_, shift in selected}.values())


def _find_last_time(times: Array) -> float:
    """Return the last of ``times``, without a few after a long gap, such as mistyped dates."""
    times = np.sort(times)
    n_regular = len(times) - max(1, int(_MAX_ISOLATED_FRACTION * len(times)))
    max_gap = _ISOLATING_GAP_RATIO * np.diff(times[:n_regular]).max(initial=0) or np.inf
    is_gap = np.diff(times[max(n_regular - 1, 0) :], append=np.inf) >= max_gap
    return float(times[max(n_regular - 1, 0) + is_gap.argmax()])


def run_experiments(
    model: Model,
    data: Dataset,
    time_column: int | None,
    split: tuple[Dataset, Dataset],
    n_jobs: int | None,
) -> list[Experiment]:
    """Predict shifted rows of ``data``. ``split`` has a chain's training and held-out rows."""
    if len(data.y) < _MIN_ROWS:
        return []
    shifts = _plan_category_shifts(model, data, split)
    if time_column is not None:
        times = data.table.get_column(time_column, data.rows).astype(float)
        if len(times := times[np.isfinite(times)]):
            shifts.append(Shift(column=time_column, last_time=_find_last_time(times)))
    experiments = (_run_experiment(model, data, shift, n_jobs) for shift in shifts)
    return [experiment for experiment in experiments if experiment is not None]


def _run_experiment(
    model: Model, data: Dataset, shift: Shift, n_jobs: int | None
) -> Experiment | None:
    streams = RandomStreams(model.seed).spawn_streams(StreamId.SHIFT, 0)
    rng = streams.create_generator(StreamId.SHIFT)
    max_rows = _MAX_CATEGORY_ROWS if shift.last_time is None else _MAX_FORECAST_ROWS
    data = data.take_rows(np.sort(rng.permutation(len(data.y))[:max_rows]))
    values = data.table.get_column(shift.column, data.rows).astype(float)
    if shift.last_time is None:
        folds = assign_stratified_folds(data.y, values, _N_CATEGORY_FOLDS, rng)
        splits = [
            (np.flatnonzero(folds != fold), np.flatnonzero((folds == fold) & ~np.isnan(values)))
            for fold in range(_N_CATEGORY_FOLDS)
        ]
    else:
        splits = list(_plan_forward_splits(np.where(values > shift.last_time, np.nan, values)))
    if not (splits := [(train, test) for train, test in splits if len(train) and len(test)]):
        return None
    n_trees = np.mean([len(chain.trees) for chain in model.chains])
    n_iterations = int(np.clip(n_trees * _ITERATION_FRACTION, *_ITERATION_RANGE))
    settings = ChainSettings(
        n_iterations=n_iterations,
        tree_params=_TREE_PARAMS,
        streams=streams,
        learning_rate=_LEARNING_RATE,
    )
    jobs = [
        ChainJob(
            columns=model.offset.hide_columns(model.columns),
            loss=model.loss,
            settings=settings,
            training=data.take_rows(train),
        )
        for train, _ in splits
    ]
    raws = [
        replace(model, chains=(result.chain,)).predict_raw_rows(data.table, data.rows[test])
        for result, (_, test) in zip(
            fit_chains(split_into_batches(jobs), n_jobs), splits, strict=True
        )
    ]
    rows = np.concatenate([test for _, test in splits])
    # An unseen category has the code 0, and trees see a future time as the last known one.
    seen_values, horizons = values[rows] * (shift.known_values is not None), np.ones(len(rows))
    if shift.last_time is not None:
        seen_values = np.concatenate(
            [np.full(len(test), values[train].max()) for train, test in splits]
        )
        horizons = values[rows] - seen_values
        if model.columns[shift.column].kind == "instant":
            # Whole weeks keep the hour and the day of the week, on which the scale may depend.
            seen_values -= -horizons % _MICROSECONDS_PER_WEEK
    tested = data.take_rows(rows)
    table = RowSubset(tested.table, tested.rows, {shift.column: seen_values})
    return Experiment(
        shift=shift,
        data=Dataset.from_table(table, tested.y, tested.weight),
        raw=np.concatenate(raws, axis=1),
        horizons=horizons,
        n_groups=len(np.unique(values)) if shift.last_time is None else None,
    )
