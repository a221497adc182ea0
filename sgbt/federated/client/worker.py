"""Respond to queries. A single client and a batch of simulated clients run the same code.

Initialization requests read a `ClientDataset`. Requests that depend on the model read a
`ClientState`, and their ``cohort`` selects the rows that respond.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array, find_run_starts, split_into_chunks
from sgbt.boosting.balancing import predict_stages
from sgbt.data.dataset import Dataset
from sgbt.data.table import Rows
from sgbt.federated import fixed_point, messages, sketches
from sgbt.federated.client.clipping import clip_rows
from sgbt.federated.client.dataset import ClientDataset
from sgbt.federated.client.row_statistics import compute_row_statistic
from sgbt.federated.client.state import ClientState, clip_to_finite
from sgbt.federated.client.support import compute_split_excess, compute_support, find_large_groups
from sgbt.federated.fixed_point import (
    FIXED_POINT_SCALE,
    convert_to_fixed_point,
    convert_to_floats,
    sum_by_group,
)
from sgbt.federated.messages import ColumnStatisticsRequest, HistogramRequest, TrainingConfig
from sgbt.losses.multi_target import get_target_loss
from sgbt.preprocessing.binning import count_edges_below
from sgbt.preprocessing.screening import ScreeningTerms
from sgbt.tree.histogram import BlockedHistogramBuilder, find_rows_in_nodes

# This limits the size of a temporary mask.
_COMPARISONS_PER_BATCH = 2**20


def summarize_schema(dataset: ClientDataset, request: messages.SchemaRequest) -> Array:
    """Return a string table of (field, index, value) triples in JSON."""
    schema = dataset.schema
    counts: dict[tuple[object, ...], int] = {}
    counts["width", 0, len(schema.columns)] = dataset.n_clients
    counts |= {("name", *item): dataset.n_clients for item in enumerate(schema.names)}
    # Numbers are the default, which keeps the table small for a wide matrix.
    for index, column in enumerate(() if request.names_only else schema.columns):
        if column.kind != "number":
            counts["kind", index, column.kind] = dataset.n_clients
    # The shape of y, like the columns' names, does not depend on its values.
    counts["targets", 0, schema.n_targets] = dataset.n_clients
    if schema.classes and not request.names_only:
        class_counts = np.bincount(dataset.data.y, minlength=len(schema.classes))
        for label, count in zip(schema.classes, class_counts, strict=True):
            counts["class", 0, label] = int(count)
    strings = [json.dumps(triple).encode() for triple in counts]
    return request.table.encode_strings(strings, np.array(list(counts.values())))


def sketch_categories(
    dataset: ClientDataset, request: messages.CategoryRequest, tag_key: bytes
) -> Array:
    """Return the count-min sketch or the string table that ``request`` specifies."""
    data, levels = dataset.data, dataset.schema.columns[request.column].levels
    is_counted = dataset.get_counted_rows(request.rule)
    codes = np.nan_to_num(data.table.get_column(request.column, data.rows)).astype(np.intp)
    clients = dataset.client_indices[is_counted]
    support = compute_support(codes[is_counted], len(levels) + 1, clients, request.rule)[1:]
    names = [levels[index].encode(errors="surrogatepass") for index in np.flatnonzero(support)]
    support, tags = support[support > 0], sketches.compute_tags(names, tag_key)
    if isinstance(request, messages.CategorySketchRequest):
        return sketches.build_count_min_sketch(tags, support, request.n_buckets)
    if isinstance(request, messages.CategoryNamesRequest):
        requested_tags = set(request.tags)
        strings, is_selected = names, np.array([tag.hex() in requested_tags for tag in tags], bool)
    else:
        assert isinstance(request, messages.CategoryTagsRequest)
        strings, is_selected = tags, np.ones(len(tags), dtype=bool)
        if request.buckets is not None:
            buckets = sketches.find_buckets(tags, request.n_buckets)
            is_selected = np.isin(buckets, request.buckets).all(axis=1)
    return request.table.encode_strings(list(compress(strings, is_selected)), support[is_selected])


def _count_prefix_bits(sorted_values: Array, prefix_ranges: Array) -> Array:
    """Return the ``bit_counts`` that `messages.RangeCountRequest` describes."""
    first, n_bits = prefix_ranges
    starts = sorted_values.searchsorted(convert_to_floats(first))
    ends = sorted_values.searchsorted(convert_to_floats(first + ((1 << n_bits) - 1)), "right")
    counts = np.zeros((messages.PREFIX_BITS + 2, len(first)), dtype=np.int64)
    prefixes = np.arange(2**messages.PREFIX_BITS)
    prefix_bits = prefixes >> np.arange(messages.PREFIX_BITS)[::-1, None] & 1
    for index in np.flatnonzero(ends > starts):
        keys = fixed_point.convert_to_keys(sorted_values[starts[index] : ends[index]])
        offsets = (keys - first[index]) << messages.PREFIX_BITS
        set_counts = prefix_bits @ np.bincount(offsets >> n_bits[index], minlength=len(prefixes))
        remainder_count = np.count_nonzero(offsets & ((1 << n_bits[index]) - 1))
        counts[:, index] = len(offsets), *set_counts, remainder_count
    return counts


def _summarize_target(data: Dataset, config: TrainingConfig | None, index: int) -> Array:
    if config is None or config.loss.is_classification:
        return data.y
    offset = config.offset.compute_values(data.table, data.rows)
    y = config.clip_targets(data.y)
    y = y[:, index] if config.loss.n_targets > 1 else y
    with np.errstate(all="ignore"):
        return np.nan_to_num(get_target_loss(config.loss).summarize_target(y, offset)[0])


def count_ranges(
    dataset: ClientDataset,
    request: messages.RangeCountRequest,
    config: TrainingConfig | None = None,
) -> Array:
    """Return the parts of `messages.RangeTotals` as one vector."""
    data, n_ranges = dataset.data, len(request.lower)
    if request.column is None:
        values = _summarize_target(data, config, request.target)
    else:
        values = data.table.get_column(request.column, data.rows)
    rule, is_counted = request.rule, dataset.get_counted_rows(request.rule)
    needs_order = data.weight is not None or rule.max_per_client is not None or not is_counted.all()
    order = np.argsort(values) if needs_order else slice(None)
    values = (values[order] if needs_order else np.sort(values)).astype(float, copy=False)
    # NaN sorts last, so the missing values are one more range.
    starts = values.searchsorted(np.append(request.lower, np.nan))
    ends = values.searchsorted(np.append(request.upper, np.nan), "right")
    row_counts = support = sizes = ends - starts
    mass = sizes * fixed_point.WEIGHT_SCALE
    if data.weight is not None:
        cumulative_mass = np.append(0, fixed_point.convert_weights(data.weight)[order].cumsum())
        mass = cumulative_mass[ends] - cumulative_mass[starts]
    if needs_order:
        range_indices = np.arange(n_ranges + 1).repeat(sizes)
        positions = np.arange(sizes.sum()) + (ends - sizes.cumsum())[range_indices]
        rows = np.arange(len(values))[order][positions]
        range_indices, rows = range_indices[is_counted[rows]], rows[is_counted[rows]]
        row_counts = np.bincount(range_indices, minlength=n_ranges + 1)
        support = compute_support(range_indices, n_ranges + 1, dataset.client_indices[rows], rule)
    bit_counts = _count_prefix_bits(values, request.prefix_ranges)
    return np.concatenate([mass[:-1], row_counts[:-1], support, bit_counts.ravel()])


def compute_target_statistics(
    state: ClientState, request: messages.TargetStatisticsRequest, cohort: Rows
) -> Array:
    data = state.data
    weight = convert_to_fixed_point(np.ones((1, len(data.y))), data.weight, request.scale)
    if request.n_classes:
        return sum_by_group(data.y.astype(np.intp), weight, request.n_classes)
    values = _summarize_target(data, state.config, request.target).clip(*request.target_range)
    scaled = (values - request.center) / request.width
    moments = convert_to_fixed_point(np.stack([scaled, scaled**2]), data.weight, request.scale)
    return np.concatenate([weight, moments]).sum(axis=1)


def compute_category_statistics(
    state: ClientState, request: messages.CategoryStatisticsRequest, cohort: Rows
) -> Array:
    data, gradient = state.data, state.compute_derivatives(slice(None))[0][: request.n_outputs]
    entries = np.zeros(len(state.config.schema.columns[request.column].levels) + 1, dtype=np.intp)
    entries[request.codes] = np.arange(1, len(request.codes) + 1)
    codes = np.nan_to_num(data.table.get_column(request.column, data.rows)).astype(np.intp)
    squares = np.square(gradient, dtype=float).sum(axis=0).clip(max=state.config.max_row_value)
    values = np.vstack([np.ones(len(codes)), gradient, squares])
    values = convert_to_fixed_point(values, state.training_weight)
    return sum_by_group(entries[codes], values, len(request.codes) + 1)


def count_nonzeros(dataset: ClientDataset, rule: messages.SupportRule) -> Array:
    table, rows = dataset.data.table, dataset.data.rows
    is_counted, totals = dataset.get_counted_rows(rule), np.zeros((2, table.shape[1]), np.int64)

    def count_entries(columns: Array, row_indices: Array, column_indices: Array) -> None:
        totals[0, columns] = np.bincount(column_indices, minlength=len(columns))
        counted = is_counted[row_indices]
        clients = dataset.client_indices[row_indices[counted]]
        totals[1, columns] = compute_support(column_indices[counted], len(columns), clients, rule)

    if len(sparse := table.sparse_columns):
        count_entries(sparse, *table.get_sparse_block(sparse, rows).tocoo().coords)
    for index in table.get_dense_columns():
        nonzero_rows = np.flatnonzero(table.get_column(index, rows))
        count_entries(np.array([index]), nonzero_rows, 0 * nonzero_rows)
    return np.append(totals, len(rows))


def screen_columns(state: ClientState, request: messages.ScreeningRequest, cohort: Rows) -> Array:
    terms = ScreeningTerms(state.data.table.get_sparse_block(request.columns, state.data.rows))
    gradient, hessian = np.split(state.compute_fixed_derivatives(slice(None)), 2)
    return terms.compute_sums(gradient[request.outputs], hessian[request.outputs])


def _clip_values(
    state: ClientState,
    request: messages.ClippedRequest,
    values: Array,
    rows: Rows,
    slots: Array,
    binned: Array | None = None,
) -> Array:
    """Return the ``values`` of ``rows``, clipped by `clip_rows` if ``request`` has a bound."""
    if request.clipping_bound is None:
        return values
    bound = request.clipping_bound * FIXED_POINT_SCALE
    return clip_rows(values, state.get_unit_indices(rows), slots, bound, state.config, binned)


def _find_node_rows(
    state: ClientState, request: HistogramRequest, nodes: Array, cohort: Rows
) -> tuple[Array, Array, Array]:
    """Return the sampled rows in ``nodes``: their indices in the cohort and in all, and slots."""
    paths = state.find_paths(request, cohort)
    indices, slots = find_rows_in_nodes(paths, nodes, 2**request.structure.depth)
    rows = indices if isinstance(cohort, slice) else cohort[indices]
    if request.row_fraction == 1:
        return indices, rows, slots
    is_sampled = state.sample_rows(request.row_fraction, request.iteration)[rows]
    return indices[is_sampled], rows[is_sampled], slots[is_sampled]


def _bin_rows(state: ClientState, request: HistogramRequest, rows: Array, slots: Array) -> Array:
    """Return bin indices (n_features, n_rows), by each slot's thresholds if the request has any."""
    if request.thresholds is None:
        return state.rows.binned.take(rows, axis=1)
    config = state.config
    values = state.compute_feature_values(np.array(config.features), rows)
    n_edges = np.array([len(bins.edges) for bins in config.bins])
    ranks = np.arange(n_edges.max())[:, None]
    edges = request.thresholds.take(config.layout.starts + ranks, axis=1, mode="clip")
    binned = np.zeros(values.shape, dtype=np.uint8)
    for slot, slot_edges in enumerate(np.where(ranks < n_edges, edges, np.inf)[..., None]):
        indices = np.flatnonzero(slots == slot)
        batch_size = _COMPARISONS_PER_BATCH // max(1, slot_edges.size)
        for batch in split_into_chunks(len(indices), batch_size):
            is_above = values.take(indices[batch], axis=1) > slot_edges
            binned[:, indices[batch]] = is_above.view(np.uint8).sum(axis=0, dtype=np.uint8)
    missing_bins = np.array([[bins.missing_bin] for bins in config.bins], dtype=np.uint8)
    return np.where(np.isnan(values), missing_bins, binned)


def _build_histograms(state: ClientState, request: HistogramRequest, cohort: Rows) -> Array:
    """Return histograms (n_channels, n_nodes, n_total_bins), and last any row counts."""
    values = state.compute_fixed_derivatives(cohort)
    channels = np.append(request.outputs, request.outputs + state.config.loss.n_outputs)
    if request.shape[0] != len(values):
        values = values[channels[: request.shape[0]]]
    needs_binning = request.thresholds is not None or request.clipping_bound is not None
    is_full_root = isinstance(cohort, slice) and not request.structure.depth
    rows = slots = None
    if needs_binning or not is_full_root or request.row_fraction != 1:
        indices, rows, slots = _find_node_rows(state, request, request.nodes, cohort)
        values = values.take(indices, axis=1, mode="clip")
        if needs_binning:
            binned = _bin_rows(state, request, rows, slots)
            values = _clip_values(state, request, values, rows, slots, binned)
    if request.n_count_bins:
        values = np.vstack([values, state.adds_support[cohort if rows is None else rows]])
    if request.thresholds is None:
        return state.histogram_builder.build_histograms(values, rows, slots, len(request.nodes))
    builder = BlockedHistogramBuilder.from_binned(binned, state.config.layout)
    return builder.build_histograms(values, None, slots, len(request.nodes))


def _count_excess(state: ClientState, request: HistogramRequest, cohort: Rows) -> Array:
    limit, n_slots = state.config.support_rule.max_per_client, len(request.open_nodes)
    if limit is not None:
        _, rows, slots = _find_node_rows(state, request, request.open_nodes, cohort)
        is_counted = state.adds_support[rows]
        rows, slots = rows[is_counted], slots[is_counted]
        indices, groups = find_large_groups(state.client_indices[rows], slots, n_slots, limit)
        if len(indices):
            rows, slots = rows[indices], slots[indices]
            binned = _bin_rows(state, request, rows, slots)
            return compute_split_excess(binned, groups, slots, n_slots, state.config.layout, limit)
    return np.zeros(request.excess_shape, dtype=np.int64)


def compute_histograms(state: ClientState, request: HistogramRequest, cohort: Rows) -> Array:
    sums = _build_histograms(state, request, cohort)
    reports = state.config.report_layout.encode_histograms(sums[: request.shape[0]])
    if not request.n_count_bins:
        return reports
    return np.concatenate([reports, sums[-1], _count_excess(state, request, cohort)], axis=None)


def compute_leaf_statistics(
    state: ClientState, request: messages.LeafStatisticsRequest, cohort: Rows
) -> Array:
    paths, n_paths = state.find_paths(request, cohort).astype(np.intp), 2**request.structure.depth
    values = _clip_values(state, request, state.compute_fixed_derivatives(cohort), cohort, paths)
    sums = [sum_by_group(paths, values, n_paths)]
    if request.clipping_bound is None:
        weights = convert_to_fixed_point(
            np.ones((1, len(paths))), state.get_training_weights(cohort)
        )
        if (edges := request.residual_edges) is not None:
            for residuals in state.compute_residuals(request.n_outputs)[:, cohort]:
                cells = count_edges_below(edges, residuals).astype(np.intp) * n_paths + paths
                n_cells = (len(edges) + 1) * n_paths
                sums.append(sum_by_group(cells, weights, n_cells).reshape(-1, n_paths))
        sums.append(sum_by_group(paths, weights, n_paths))
    if request.has_support:
        is_counted = state.adds_support[cohort]
        clients = state.client_indices[cohort][is_counted]
        sums.append(compute_support(paths[is_counted], n_paths, clients, state.config.support_rule))
    return np.vstack(sums)[:, request.nodes]


def compute_metrics(state: ClientState, request: messages.MetricsRequest, cohort: Rows) -> Array:
    config, data = state.config, state.data
    rows = state.select_held_out(cohort)
    if not len(rows):
        return np.zeros(request.size, dtype=np.int64)
    y, margin = data.y[rows], state.rows.margin[:, rows]
    loss, scaling, limit = config.loss, config.chain.scaling, config.max_row_value
    initial = np.zeros(margin.shape) if state.rows.offset is None else state.rows.offset[:, rows]
    losses = loss.compute_validation_losses(loss.standardize_target(y, scaling), margin, initial)
    metrics = loss.compute_metrics(y, scaling.to_raw(margin), loss.get_metric_unit(scaling))
    values = clip_to_finite(np.stack([np.ones(len(y)), losses, *metrics]), -limit, limit)
    values = convert_to_fixed_point(values, None if data.weight is None else data.weight[rows])
    client_sums = np.add.reduceat(values, find_run_starts(state.client_indices[rows]), axis=1)
    client_means = convert_to_fixed_point(client_sums / np.maximum(client_sums[0], 1))
    return np.append(client_sums.sum(axis=1), client_means.sum(axis=1))


def sum_predictions(
    state: ClientState, request: messages.PredictionTotalsRequest, cohort: Rows
) -> Array:
    config, data = state.config, state.data
    predictions = predict_stages(config.create_model(), data)[-request.n_stages :]
    targets = np.atleast_2d(config.clip_targets(data.y).T) / request.target_units[:, None]
    values = np.vstack([targets, *(predictions / request.prediction_units[:, None])])
    max_value = config.max_row_value if request.clipping_bound is None else 1
    values = convert_to_fixed_point(clip_to_finite(values, 0, max_value), data.weight)
    slots = np.zeros(len(data.y), dtype=np.intp)
    return _clip_values(state, request, values, slice(None), slots).sum(axis=1)


def _compute_row_values(state: ClientState, request: ColumnStatisticsRequest) -> Array:
    """Return the statistic (n_outputs, n_rows), with derivatives clipped to ``row_bound``."""
    if request.statistic == "count":
        return np.ones((1, len(state.data.y)))
    gradient, hessian = state.compute_derivatives(slice(None))
    values = (hessian if request.statistic == "hessian" else gradient).astype(float)
    if request.scales_rows:
        values /= 0.5 + np.abs(np.abs(gradient) - 0.5)
    norms = np.abs(values[0]) if len(values) == 1 else np.linalg.norm(values, axis=0)
    return values * (request.row_bound / np.maximum(norms, request.row_bound))


def compute_column_statistics(
    state: ClientState, request: ColumnStatisticsRequest, cohort: Rows
) -> Array:
    assert isinstance(cohort, slice), "The budget of these releases assumes all clients."
    units, n_bins = state.get_unit_indices(cohort), len(request.edges) + 2
    sizes = magnitudes = np.bincount(units)
    # A large unit counts as one of max_rows_per_unit rows, in all statistics alike.
    unit_weights = np.minimum(request.max_rows_per_unit / sizes.clip(1), 1)
    if request.statistic == "gradient_norms":
        gradients = convert_to_fixed_point(_compute_row_values(state, request))
        unit_gradients = sum_by_group(units, gradients, len(sizes)) / FIXED_POINT_SCALE
        magnitudes = np.linalg.norm(unit_gradients, axis=0) * unit_weights
    if request.statistic in ("client_sizes", "gradient_norms"):
        has_rows = np.bincount(units, state.data.weight) > 0
        counts = np.bincount(request.edges.searchsorted(magnitudes[has_rows]), minlength=n_bins)
        return counts * int(min(request.clipping_bound or 1, 1) * FIXED_POINT_SCALE)

    if request.feature is None:
        column = _summarize_target(state.data, state.config, request.target)
    else:
        [column] = state.compute_feature_values(np.array([request.feature]), cohort)
    bins = count_edges_below(request.edges, column).astype(np.intp)
    bins[np.isnan(column)] = n_bins - 1
    weights = state.training_weight
    if sizes.max() > request.max_rows_per_unit:
        weights = unit_weights[units] * (1 if weights is None else weights)
    values = convert_to_fixed_point(_compute_row_values(state, request), weights)
    return sum_by_group(bins, _clip_values(state, request, values, cohort, bins), n_bins)


_TRAINING_HANDLERS: dict[type, Callable[[ClientState, Any, Rows], Array]] = {
    messages.CategoryStatisticsRequest: compute_category_statistics,
    messages.ScreeningRequest: screen_columns,
    messages.RowStatisticRequest: compute_row_statistic,
    messages.TargetStatisticsRequest: compute_target_statistics,
    messages.ColumnStatisticsRequest: compute_column_statistics,
    messages.HistogramRequest: compute_histograms,
    messages.LeafStatisticsRequest: compute_leaf_statistics,
    messages.MetricsRequest: compute_metrics,
    messages.PredictionTotalsRequest: sum_predictions,
}


def _reads_held_out_rows(request: messages.Request, query: messages.Query) -> bool:
    # Under privacy, the noise is sized for the rows whose number the server knows.
    if isinstance(request, messages.RowStatisticRequest):
        is_calibration = not (request.uses_all_rows or query.loading_config.is_private)
        return is_calibration or request.evaluation is not None
    return isinstance(request, messages.MetricsRequest)


class ClientWorker:
    """``tag_key`` keys the tags of categories, and must be the same for all clients."""

    def __init__(self, dataset: ClientDataset, tag_key: bytes = b"") -> None:
        self._dataset, self._tag_key = dataset, tag_key
        self._state: ClientState | None = None
        self._validation = ClientWorker(dataset.validation) if dataset.validation else None

    def handle_query(self, query: messages.Query, in_cohort: Array | None = None) -> Array:
        """Return the total response. The mask ``in_cohort`` selects the clients that train."""
        clients = self._dataset.client_indices
        cohort = slice(None) if in_cohort is None else np.flatnonzero(in_cohort[clients])
        responses = [self._handle_request(request, query, cohort) for request in query.requests]
        return np.concatenate(responses, axis=None)

    def _handle_request(
        self, request: messages.Request, query: messages.Query, cohort: Rows
    ) -> Array:
        match request:
            case messages.SchemaRequest():
                return summarize_schema(self._dataset, request)
            case messages.RangeCountRequest():
                return count_ranges(self._dataset, request, query.config)
            case messages.NonzeroCountRequest():
                return count_nonzeros(self._dataset, request.rule)
            case messages.CategoryRequest():
                return sketch_categories(self._dataset, request, self._tag_key)
        if self._validation is not None and query.config and _reads_held_out_rows(request, query):
            return self._validation._handle_validation_request(request, query, query.config)
        if not len(self._dataset.client_indices[cohort]):
            return np.zeros(request.size, dtype=np.int64)
        if query.config is None:
            raise ValueError(f"A query with a {type(request).__name__} needs a config, got None.")
        if self._state is None or self._state.config is not query.config:
            self._state = ClientState(self._dataset, query.config)
        self._state.add_new_trees(query.trees)
        return _TRAINING_HANDLERS[type(request)](self._state, request, cohort)

    def _handle_validation_request(
        self, request: messages.Request, query: messages.Query, config: TrainingConfig
    ) -> Array:
        """Respond for rows that are all held out."""
        if self._state is None or self._training_config is not config:
            self._training_config: TrainingConfig = config
            own_config = replace(config, validation_fraction=0.0, category_dropout=())
            self._state = ClientState(self._dataset, own_config)
        return self._handle_request(request, replace(query, config=self._state.config), slice(None))
