"""Fit one chain on partitions: find its features, bin each partition, and grow the trees."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sgbt._utils.arrays import Array
from sgbt._utils.parallel import ThreadPool
from sgbt.backends.dask import DaskBackend
from sgbt.backends.sharded import N_MONITORED_ROWS
from sgbt.backends.stacking import StackedLayout
from sgbt.backends.worker import BinnedDataset
from sgbt.boosting.initialization import (
    TrainingRows,
    bin_rows,
    compute_category_channels,
    initialize_chain,
)
from sgbt.boosting.jobs import ChainJob, FittedChain
from sgbt.boosting.monitoring import ValidationMonitor, run_jobs
from sgbt.boosting.planning import bin_job, plan_training
from sgbt.boosting.settings import DataSize, choose_max_bins
from sgbt.boosting.trainer import get_remaining_iterations, grow_trees
from sgbt.cluster.partitions import Partition, PartitionedInput
from sgbt.cluster.reading import PartitionReader, PartitionRecord
from sgbt.data.dataset import Dataset
from sgbt.data.raw_columns import RawColumn
from sgbt.data.table import Column
from sgbt.losses import Loss
from sgbt.model.ensemble import Chain
from sgbt.preprocessing import categorical_encoding as categories
from sgbt.preprocessing.binning import FeatureBins, find_bins
from sgbt.preprocessing.deduplication import compute_dense_ranks
from sgbt.tree.layout import HistogramLayout

# Purposes of a partition's random streams. The reader has the lower ones.
_FOLD_PURPOSE, _FIRST_DROPOUT_PURPOSE = 2, 3


class TrainingPartitions(NamedTuple):
    inputs: PartitionedInput
    reader: PartitionReader
    records: dict[int, PartitionRecord]

    def apply_to_rows(
        self, function: Callable[[int, Dataset], Any]
    ) -> Callable[[int, Partition], Any]:
        """Return ``function`` for a partition. One without training rows gives None."""
        return partial(_apply_to_rows, self.reader, self.records, function)


def _apply_to_rows(
    reader: PartitionReader,
    records: dict[int, PartitionRecord],
    function: Callable[[int, Dataset], Any],
    index: int,
    partition: Partition,
) -> Any:
    data = reader.read_training_rows(records, index, partition)
    return data and function(index, data)


def add_results(results: Sequence[Any]) -> Any:
    """Return the sum of lists of arrays, some of which may be None."""
    return [sum(arrays) for arrays in zip(*filter(None, results), strict=True)]


@dataclass(frozen=True, kw_only=True)
class _FeaturePlan:
    """How each partition derives and bins the features of ``chain``."""

    reader: PartitionReader
    loss: Loss
    chain: Chain
    bins: dict[int, FeatureBins]
    category_features: dict[int, categories.CategoryFeature] = field(default_factory=dict)
    dropout_fractions: dict[int, float] = field(default_factory=dict)

    def _assign_folds(self, index: int, data: Dataset) -> Array:
        n_folds = categories.N_CATEGORY_FOLDS
        if data.groups is None:
            return self.reader.create_generator(index, _FOLD_PURPOSE).integers(
                n_folds, size=len(data.y)
            )
        # A key's leading bits chose the held-out groups, and its last bits are independent of them.
        return (data.groups * 2**53).astype(np.int64) % n_folds

    def sum_categories(self, columns: Sequence[int], index: int, data: Dataset) -> list[Array]:
        channels = [None, *compute_category_channels(data, self.chain, self.loss)]
        fold, schema = self._assign_folds(index, data), self.reader.columns
        return [
            categories.sum_by_category(
                data.table.get_column(column, data.rows),
                len(schema[column].levels) + 1,
                fold,
                channels,
            )
            for column in columns
        ]

    def bin_partition(self, index: int, data: Dataset) -> BinnedDataset:
        is_hidden = {
            column: self.reader.create_generator(index, _FIRST_DROPOUT_PURPOSE + column).random(
                len(data.y)
            )
            < fraction
            for column, fraction in self.dropout_fractions.items()
        }
        fold, derived = self._assign_folds(index, data), {}
        for feature, item in self.category_features.items():
            codes = data.table.get_column(column := item.encoding.column, data.rows)
            derived[feature] = item.encode_training_rows(codes, fold, is_hidden.get(column))
        return bin_rows(data, self.chain, HistogramLayout(self.bins), self.loss, derived)


def _bin_sample(
    job: ChainJob, extremes: Sequence[RawColumn], labels: Dataset | None
) -> TrainingRows:
    """Bin the features that are not categorical. ``extremes`` are those of a `DatasetSummary`."""
    chain = job.initial_chain
    if chain is None and labels is not None:
        # The sample may lack a rare class.
        chain = initialize_chain(job.loss, len(job.columns), [(labels.y, labels.get_weights())])
    numeric = tuple(Column("empty") if item.kind == "category" else item for item in job.columns)
    derived_features = job.derived_features._replace(pairs=())
    binned = bin_job(
        replace(job, columns=numeric, initial_chain=chain, derived_features=derived_features),
        np.empty(0, np.intp),
        ThreadPool(),
    )
    bins, data = dict(binned.layout.bins), job.training
    for index, raw in enumerate(extremes):
        if numeric[index].kind == "empty" or not raw.is_numeric:
            continue
        # The sample may also lack a rare flag's only other value, or all missing values.
        is_constant = index not in bins or bins[index].n_bins == 1
        if is_constant or (np.isnan(raw.values).any() and not bins[index].has_missing):
            values = np.append(data.table.get_column(index, data.rows), raw.values)
            bins[index] = find_bins(values, None, choose_max_bins(data, job.settings))
    return binned._replace(layout=HistogramLayout(bins))


def _add_category_features(
    plan: _FeaturePlan, job: ChainJob, partitions: TrainingPartitions, n_rows: int
) -> _FeaturePlan:
    if not (columns := [i for i, item in enumerate(job.columns) if item.kind == "category"]):
        return plan
    sample, layout = job.training, HistogramLayout(plan.bins)
    keys = dict(zip(plan.bins, bin_rows(sample, plan.chain, layout, job.loss).binned, strict=True))
    keys |= {i: compute_dense_ranks(sample.table.get_column(i, sample.rows)) for i in columns}
    is_grouped = (
        sample.groups is not None and len(np.unique(sample.groups)) >= categories.N_CATEGORY_FOLDS
    )
    dropout_fractions = {
        index: categories.compute_dropout_fraction(len(job.columns[index].levels), n_rows)
        for index in columns
        if not is_grouped and categories.needs_dropout(index, keys)
    }
    sum_categories = partitions.apply_to_rows(partial(plan.sum_categories, columns))
    all_totals = partitions.inputs.reduce_partitions(sum_categories, add_results)
    encodings, bins, features = list(plan.chain.encodings), dict(plan.bins), {}
    for index, totals in zip(columns, all_totals, strict=True):
        # Each category and fold is one value, with the weight of its rows.
        codes, folds = np.nonzero(totals[1])
        for item in categories.fit_category_features(
            index, totals, is_grouped, index in dropout_fractions
        ):
            feature = plan.chain.n_columns + categories.register_encoding(encodings, item.encoding)
            values = item.encode_training_rows(np.where(codes, codes, np.nan), folds, None)
            weights = totals[1, codes, folds]
            if index in dropout_fractions:
                values = np.append(values, item.encoding.lookup_table[0])
                weights = np.append(weights, weights.sum() * dropout_fractions[index])
            features[feature] = item
            bins[feature] = find_bins(values, weights, choose_max_bins(sample, job.settings))
    return replace(
        plan,
        chain=replace(plan.chain, encodings=tuple(encodings)),
        bins=bins,
        category_features=features,
        dropout_fractions=dropout_fractions,
    )


def fit_chain(
    job: ChainJob,
    partitions: TrainingPartitions,
    size: DataSize,
    extremes: Sequence[RawColumn],
    labels: Dataset | None,
) -> FittedChain:
    """Fit ``job``, whose training rows are a sample of ``partitions``."""
    binned = _bin_sample(job, extremes, labels)
    plan = _FeaturePlan(
        reader=partitions.reader, loss=job.loss, chain=binned.chain, bins=dict(binned.layout.bins)
    )
    plan = _add_category_features(plan, job, partitions, size.n_rows)
    chain, layout = plan.chain.record_missing_values(plan.bins), HistogramLayout(plan.bins)
    stack = StackedLayout([layout], [chain.feature_columns])
    # The sample is in the order of the table, and the monitored rows must be from all of it.
    order = np.random.default_rng(0).permutation(len(job.training.y))
    rows = bin_rows(sample := job.training.take_rows(order), chain, layout, job.loss)
    params, options = plan_training(job, TrainingRows(chain, layout, rows, sample), stack, size)
    held_out = None if job.held_out is None else ValidationMonitor([job], [chain], stack)
    iterations = get_remaining_iterations(len(chain.trees), job.settings.n_iterations)

    client = partitions.inputs.client
    tasks = partitions.inputs.map_partitions(partitions.apply_to_rows(plan.bin_partition))
    counts = {
        i: item.n_training_rows for i, item in partitions.records.items() if item.n_training_rows
    }
    futures = client.compute([tasks[index] for index in counts])
    backend = DaskBackend(
        client,
        {index: (future, counts[index]) for index, future in zip(counts, futures, strict=True)},
        stack,
        options,
        held_out.worker if held_out else None,
        rows.take_rows(slice(N_MONITORED_ROWS)),
    )
    with closing(backend):
        trees = grow_trees(backend, params, iterations, ThreadPool())
        return run_jobs([job], [chain], trees, backend, held_out, params.shrinkage)[0]
