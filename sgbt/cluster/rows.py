"""The rows of one fit on a cluster, and the bounded samples that the client gets of them.

The training sample gives the numeric bins and the baseline. The held-out sample stops and
calibrates the fit. Classes, categories, their statistics and all trees come from sums over all
rows.
"""

import hashlib
import math
from dataclasses import replace
from functools import partial
from typing import Any

from sgbt._utils.arrays import Array
from sgbt.boosting.balancing import sum_predictions
from sgbt.boosting.jobs import ChainJob, FittedChain
from sgbt.boosting.settings import DataSize
from sgbt.cluster.partitions import Partition, PartitionedInput
from sgbt.cluster.reading import PartitionReader, Samples, merge_samples
from sgbt.cluster.summary import N_SKETCHED_GROUPS, merge_summaries, summarize_partition
from sgbt.cluster.training import TrainingPartitions, add_results, fit_chain
from sgbt.data.dataset import Dataset
from sgbt.data.offsets import Offset
from sgbt.data.table import Column
from sgbt.losses import Loss
from sgbt.model.ensemble import Model
from sgbt.uncertainty.cross_validation import count_folds, find_duplicate_groups

# A sample has this many rows, or fewer if it would have more than this many values.
_SAMPLE_ROWS, _SAMPLE_VALUES, _MIN_SAMPLE_ROWS = 100_000, 2**24, 10_000
# The sample in which copies are sought is smaller by this factor.
_CONTENT_SAMPLE_FRACTION = 0.1
# However large the groups, this many are held out if the folds allow it.
_MIN_HELD_OUT_GROUPS = 1000


class ClusterRows:
    """Summarises ``inputs``. `draw_samples` and `set_weighting` must precede `fit_chain`."""

    def __init__(
        self, client: Any, inputs: Partition, categorical: Any, is_classifier: bool, seed: int
    ) -> None:
        self.inputs, self._seed = PartitionedInput(client, inputs), seed
        summarize_rows = partial(summarize_partition, categorical, is_classifier, seed)
        self.summary = self.inputs.reduce_partitions(summarize_rows, merge_summaries)
        if self.summary.n_input_rows and not self.summary.n_rows:
            raise ValueError("sample_weight is zero for every row; at least one must be positive.")
        max_rows = max(_SAMPLE_VALUES // max(len(self.summary.columns), 1), _MIN_SAMPLE_ROWS)
        self.sample_size = min(_SAMPLE_ROWS, max_rows)

    @property
    def fits_in_sample(self) -> bool:
        return self.summary.n_input_rows <= self.sample_size

    def _choose_held_out_limit(self) -> tuple[float, float]:
        """Return the `PartitionReader`'s limit, and the fraction of the groups below it."""
        keys, n_units = self.summary.group_keys, self.summary.n_rows
        fraction = self.sample_size / n_units
        if keys is not None:
            n_units = len(keys) if len(keys) < N_SKETCHED_GROUPS else round(len(keys) / keys[-1])
            fraction = max(fraction, _MIN_HELD_OUT_GROUPS / n_units)
        if n_units < 2:
            return 0.0, 1.0
        fraction = min(fraction, 1 / count_folds(n_units, 1))
        count = math.ceil(fraction * n_units)
        is_sketched = keys is not None and count < len(keys)
        return float(keys[count]) if keys is not None and is_sketched else fraction, count / n_units

    def draw_samples(
        self, columns: tuple[Column, ...], loss: Loss, classes: Array | None, holds_out_rows: bool
    ) -> Samples:
        summary = self.summary
        limit, held_out_fraction = self._choose_held_out_limit() if holds_out_rows else (0.0, 1.0)
        fraction = self.sample_size / summary.n_rows
        fractions = fraction, fraction / held_out_fraction, fraction * _CONTENT_SAMPLE_FRACTION
        reader = PartitionReader(
            columns=columns,
            loss=loss,
            classes=classes,
            weight_unit=min(1.0, summary.total_weight / summary.n_rows),
            seed=self._seed,
            held_out_limit=limit,
        )

        def sample_rows(reader: PartitionReader) -> Samples:
            sample_partition = partial(reader.sample_partition, fractions)
            samples = self.inputs.reduce_partitions(sample_partition, merge_samples)
            assert samples is not None
            return samples

        samples = sample_rows(reader)
        rows = reader.read_rows(samples.by_content) if limit else None
        if rows and find_duplicate_groups(rows, columns, rows.hash_rows()) is not None:
            samples = sample_rows(reader := replace(reader, groups_copies=True))
        n_rows = sum(record.n_training_rows for record in samples.records.values())
        mean_weight = summary.total_weight / reader.weight_unit / summary.n_rows
        self.size = DataSize(n_rows, n_rows, n_rows * mean_weight)
        description = repr((limit, reader.groups_copies, samples.records)).encode()
        self.fold_digest = hashlib.sha256(description).hexdigest() if limit else ""
        self._partitions = TrainingPartitions(self.inputs, reader, samples.records)
        return samples

    def set_weighting(
        self, offset: Offset, labels: Dataset | None, class_weights: Array | None
    ) -> None:
        """``labels`` has a row for each label of a classifier, with the label's total weight."""
        reader = replace(self._partitions.reader, offset=offset, class_weights=class_weights)
        self._partitions = self._partitions._replace(reader=reader)
        self._labels = labels and labels.apply_class_weights(class_weights)

    def fit_chain(self, job: ChainJob) -> FittedChain:
        return fit_chain(job, self._partitions, self.size, self.summary.columns, self._labels)

    def sum_predictions(self, model: Model) -> Array:
        sum_rows = self._partitions.apply_to_rows(partial(_sum_predictions, model))
        return self.inputs.reduce_partitions(sum_rows, add_results)[0]


def _sum_predictions(model: Model, index: int, data: Dataset) -> list[Array]:
    return [sum_predictions(model, data)]
