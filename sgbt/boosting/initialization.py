"""Create a chain's baseline, and convert rows to bins, standardised targets and margins."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sgbt._utils.arrays import Array, weighted_quantile
from sgbt._utils.parallel import ThreadPool
from sgbt._utils.random import RandomStreams, StreamId
from sgbt.backends.worker import BinnedDataset
from sgbt.boosting.derived_features import DerivedFeatures
from sgbt.data.dataset import Dataset
from sgbt.data.hashing import hash_sparse_columns
from sgbt.data.table import Column
from sgbt.losses import Loss, Scaling
from sgbt.losses.multi_target import get_target_loss, stack_scalings
from sgbt.model.ensemble import Chain, add_offset, map_row_blocks
from sgbt.preprocessing.binning import FeatureBins, find_bins
from sgbt.preprocessing.calendar_encoding import select_calendar_encodings
from sgbt.preprocessing.categorical_encoding import (
    N_CATEGORY_FOLDS,
    Encoding,
    compute_dropout_fraction,
    fit_category_features,
    has_many_categories,
    needs_dropout,
    register_encoding,
    sum_by_category,
)
from sgbt.preprocessing.deduplication import (
    DeduplicatedDataset,
    compute_dense_ranks,
    deduplicate_rows,
)
from sgbt.preprocessing.joint_encoding import PairEncoding, compute_pair_keys
from sgbt.tree.layout import HistogramLayout

# Threads do not speed up the binning of shorter columns.
_MIN_THREADED_ROWS = 20_000
# In standardised units. It keeps the first gradients within the range of fixed-point sums.
_MAX_INITIAL_RESIDUAL = 256


def _fit_baseline(
    loss: Loss, values: Array, weights: Array, base_prediction: Array | None
) -> tuple[Scaling, Array]:
    if base_prediction is None:
        return loss.fit_baseline(values, weights)
    raw, min_spread = base_prediction, 0.0
    if loss.get_link().name == "identity":
        min_spread = abs(weighted_quantile(values, weights, 0.5) - raw[0]) / _MAX_INITIAL_RESIDUAL
    scaling = loss.fit_baseline(values, weights, min_spread)[0]
    # One value applies to every class, but only to a regressor's first output.
    outputs = slice(None if loss.is_classification else len(raw))
    baseline = np.zeros(loss.n_outputs)
    baseline[outputs] = (raw - scaling.offset[outputs]) / scaling.factor[outputs]
    return scaling, baseline


def initialize_chain(
    loss: Loss,
    n_columns: int,
    summaries: Sequence[tuple[Array, Array]],
    base_prediction: Any = "auto",
    offset_center: float = 0.0,
) -> Chain:
    """Return a chain without trees, given values and weights for each target.

    They are those of `Loss.summarize_target`, or any weighted summary of their distribution.
    """
    raws: list[Any] = [None] * loss.n_targets
    if not isinstance(base_prediction, str):
        raw = np.ravel(base_prediction).astype(float)
        if len(raw) not in (1, loss.n_outputs):
            raise ValueError(
                f"base_prediction has {len(raw)} values, but the loss has {loss.n_outputs} outputs."
            )
        raw = raw.repeat(loss.n_targets) if len(raw) == 1 else raw
        raw[: loss.n_targets] += offset_center
        raws = list(raw.reshape(-1, loss.n_targets).T)
    scalings, baselines = zip(
        *(
            _fit_baseline(get_target_loss(loss), *summary, raw)
            for summary, raw in zip(summaries, raws, strict=True)
        ),
        strict=True,
    )
    baseline = np.ravel(baselines, order="F")
    return Chain(
        n_columns=n_columns, scaling=stack_scalings(scalings), baseline_prediction=baseline
    )


def standardize_offset(chain: Chain, data: Dataset, loss: Loss) -> Array | None:
    """Return the offset of ``data`` in the shape and the units of the chain's margins."""
    if data.offset is None:
        return None
    offset = add_offset(np.zeros((loss.n_outputs, 1)), data.offset, loss)
    return offset / np.array(chain.scaling.factor)[:, None]


def _create_binned_dataset(
    binned: Array, data: Dataset, chain: Chain, loss: Loss, derived: dict[int, Array]
) -> BinnedDataset:
    margin, offset = _compute_margins(chain, data, derived), standardize_offset(chain, data, loss)
    return BinnedDataset(
        binned=binned,
        y=loss.standardize_target(data.y, chain.scaling),
        weight=data.weight,
        margin=margin if offset is None else margin + offset,
        offset=offset,
    )


def _compute_margins(chain: Chain, data: Dataset, derived: dict[int, Array]) -> Array:
    """Return the chain's last state, shape (n_outputs, n_rows), which may be read-only.

    ``derived`` overrides the values of derived features.
    """
    if not chain.trees:
        baseline = chain.baseline_prediction
        return np.broadcast_to(baseline[:, None], (len(baseline), len(data.rows)))

    def compute_block(block: slice) -> Array:
        features = chain.compute_used_features(data.table, data.rows[block])
        for row, feature in enumerate(chain.forest.used_features):
            if feature in derived:
                features[row] = derived[feature][block]
        return chain.compute_last_state(features)

    return map_row_blocks(compute_block, (len(data.rows), data.table.shape[1]))


def compute_category_channels(data: Dataset, chain: Chain, loss: Loss) -> list[Array]:
    """Return the weight, and each output's weighted residual at the chain's baseline."""
    rows = _create_binned_dataset(np.empty(0), data, replace(chain, trees=()), loss, {})
    gradient, weight = loss.derivatives(rows.y, rows.margin)[0], data.get_weights()
    return [weight, *(-weight * gradient[: loss.n_outputs - loss.n_constant_outputs])]


def _encode_categories(
    merged: DeduplicatedDataset,
    columns: dict[int, Column],
    chain: Chain,
    loss: Loss,
    is_hidden: dict[int, Array],
    pairs: Sequence[tuple[int, ...]],
) -> tuple[Chain, dict[int, Array]]:
    """Return the chain with encodings of ``columns``, and the rows' values by feature index."""
    if not columns:
        return chain, {}
    data, fold = merged.data, 0 if merged.fold is None else merged.fold
    channels = [merged.duplicate_counts, *compute_category_channels(data, chain, loss)]
    encodings, derived, is_grouped = list(chain.encodings), {}, data.groups is not None
    for index, column in columns.items():
        codes = data.table.get_column(index, data.rows)
        totals = sum_by_category(codes, len(column.levels) + 1, merged.fold, channels)
        for feature in fit_category_features(index, totals, is_grouped, index in is_hidden):
            values = feature.encode_training_rows(codes, fold, is_hidden.get(index))
            derived[chain.n_columns + register_encoding(encodings, feature.encoding)] = values
    for pair in pairs:
        keys, codes = np.unique(compute_pair_keys(data.table, pair, data.rows), return_inverse=True)
        masks = [is_hidden[index] for index in pair if index in is_hidden]
        totals = sum_by_category(codes + 1, len(keys) + 1, merged.fold, channels)
        for feature in fit_category_features(0, totals, is_grouped, has_dropout=False):
            derived[chain.n_columns + len(encodings)] = feature.encode_training_rows(
                codes + 1, fold, np.any(masks, axis=0) if masks else None
            )
            encodings.append(PairEncoding(pair, keys, feature.encoding.lookup_table))
    return replace(chain, encodings=tuple(encodings)), derived


def _encode_dates(
    data: Dataset,
    columns: tuple[Column, ...],
    monotonic_cst: Array | None,
    encodings: list[Encoding],
) -> Iterator[tuple[int, Array]]:
    """Yield each calendar part's feature index and values, and register it in ``encodings``."""
    for index, column in enumerate(columns):
        # A split on a calendar part is not monotone in the date.
        if column.kind == "instant" and (monotonic_cst is None or not monotonic_cst[index]):
            instants, time_zone = data.table.get_column(index, data.rows), column.time_zone or "UTC"
            for encoding in select_calendar_encodings(
                index, instants, data.compute_target_key(), time_zone, encodings
            ):
                feature = len(columns) + register_encoding(encodings, encoding)
                yield feature, encoding.encode_values(instants)


class TrainingRows(NamedTuple):
    """The chain to add trees to, its bins, and its rows without duplicates, also before binning."""

    chain: Chain
    layout: HistogramLayout
    rows: BinnedDataset
    data: Dataset


def find_sparse_columns(data: Dataset, columns: Sequence[Column]) -> Array:
    """Return the indices of the columns that are binned only while they are selected."""
    indices = data.table.sparse_columns
    return indices[np.array([columns[index].kind == "number" for index in indices], dtype=bool)]


def bin_training_rows(
    data: Dataset,
    columns: tuple[Column, ...],
    loss: Loss,
    *,
    max_bins: int,
    keep_discrete: bool,
    monotonic_cst: Array | None,
    streams: RandomStreams,
    initial_chain: Chain | None,
    derived_features: DerivedFeatures,
    thread_pool: ThreadPool,
    sparse_columns: Array,
) -> TrainingRows:
    """Bin all features but the ``sparse_columns``."""
    if data.groups is not None and len(np.unique(data.groups)) < N_CATEGORY_FOLDS:
        # So few groups cannot show which categories recur.
        data = replace(data, groups=None)
    selection = data.get_row_selection()
    categorical = {index: item for index, item in enumerate(columns) if item.kind == "category"}
    dense = np.delete(np.arange(len(columns)), sparse_columns).tolist()
    numeric = [index for index in dense if index not in categorical]

    def bin_values(values: Array, keep_discrete: bool) -> tuple[FeatureBins, Array]:
        values = np.ascontiguousarray(values)
        bins = find_bins(values, data.weight, max_bins, keep_discrete)
        return bins, bins.assign_bins(values)

    def bin_column(index: int) -> tuple[FeatureBins, Array]:
        if columns[index].kind == "empty":
            return FeatureBins(np.empty(0), 0), np.zeros(len(data.y), dtype=np.uint8)
        return bin_values(data.table.get_column(index, selection), keep_discrete)

    map_columns = thread_pool.map if len(data.y) > _MIN_THREADED_ROWS else map
    features = dict(zip(numeric, map_columns(bin_column, numeric), strict=True))
    keys_by_column = {
        index: compute_dense_ranks(data.table.get_column(index, selection))
        if index in categorical
        else features[index][1]
        for index in dense
    }
    # With groups, the category folds already show the trees what a new group looks like.
    dropout_fractions = {
        index: compute_dropout_fraction(int(keys_by_column[index].max()), len(data.y))
        for index in categorical
        if data.groups is None and needs_dropout(index, keys_by_column)
    }
    keys = list(keys_by_column.values())
    if len(sparse_columns):
        keys.append(hash_sparse_columns(data.table, selection))
    needs_folds = bool(derived_features.pairs) or any(
        data.groups is not None
        or index in dropout_fractions
        or has_many_categories(data.table.get_column(index, selection), data.get_weights())
        for index in categorical
    )
    encodings = list(initial_chain.encodings if initial_chain else ())
    for feature, values in _encode_dates(data, columns, monotonic_cst, encodings):
        features[feature] = bin_values(values, keep_discrete)
        keys.append(features[feature][1])
    for projection in derived_features.projections:
        feature = len(columns) + register_encoding(encodings, projection)
        features[feature] = bin_values(projection.compute_values(data.table, data.rows), False)
        keys.append(features[feature][1])
    # The initial trees may distinguish rows that the new bins do not.
    ties = [] if initial_chain is None else [_compute_margins(initial_chain, data, {})[0]]
    fold_streams = streams if needs_folds else None
    ties += [] if data.offset is None else [data.offset]
    merged = deduplicate_rows(data, keys, [*ties, *data.target_columns], fold_streams, thread_pool)
    data = merged.data
    del keys, keys_by_column

    def reorder_column(index: int) -> None:
        bins, binned = features[index]
        features[index] = bins, binned.take(merged.source_indices, mode="clip")

    list(map_columns(reorder_column, list(features)))
    summaries = [(item, data.get_weights()) for item in loss.summarize_target(data.y, data.offset)]
    chain = initial_chain or initialize_chain(loss, len(columns), summaries)
    chain = replace(
        chain, encodings=tuple(encodings), scaling=loss.remove_calibration(chain.scaling)
    )
    is_hidden = {}
    for index, fraction in dropout_fractions.items():
        rng = streams.create_generator(StreamId.CATEGORY_DROPOUT, position=index)
        is_hidden[index] = rng.random(len(data.y)) < fraction
    chain, derived = _encode_categories(
        merged, categorical, chain, loss, is_hidden, derived_features.pairs
    )
    features |= {feature: bin_values(values, False) for feature, values in derived.items()}

    # A layout needs one feature, even if it is constant.
    features = {index: item for index, item in features.items() if item[0].n_bins > 1}
    features = features or {0: (FeatureBins(np.empty(0), 0), np.zeros(len(data.y), np.uint8))}
    layout = HistogramLayout({index: bins for index, (bins, _) in features.items()})
    binned = np.array([features.pop(index)[1] for index in layout.bins])
    rows = replace(
        _create_binned_dataset(binned, data, chain, loss, derived),
        weight=None if (data.get_weights() == 1).all() else data.weight,
        duplicate_counts=merged.duplicate_counts,
    )
    return TrainingRows(chain, layout, rows, data)


def bin_rows(
    data: Dataset,
    chain: Chain,
    layout: HistogramLayout,
    loss: Loss,
    derived: dict[int, Array] | None = None,
) -> BinnedDataset:
    """Return ``data`` in the given bins, with the values of prediction, or those of ``derived``."""
    derived, selection = derived or {}, data.get_row_selection()
    binned = np.empty((len(layout.bins), len(data.y)), dtype=np.uint8)
    for row, (feature, bins) in zip(binned, layout.bins.items(), strict=True):
        if feature < chain.n_columns:
            values = data.table.get_column(feature, selection)
        elif feature in derived:
            values = derived[feature]
        else:
            [values] = chain.compute_feature_values(np.array([feature]), data.table, selection)
        row[:] = bins.assign_bins(values)
    rows = _create_binned_dataset(binned, data, chain, loss, derived)
    return replace(rows, margin=rows.margin.copy())
