"""Convert a partition to rows, and decide which of them are held out and which are sampled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sgbt._utils.arrays import Array, split_into_chunks
from sgbt._utils.random import RandomStreams, StreamId
from sgbt.cluster.keys import compute_group_keys, compute_keys
from sgbt.cluster.partitions import Partition, concatenate_partitions, read_weights
from sgbt.data import validation
from sgbt.data.dataset import Dataset
from sgbt.data.input_data import InputData
from sgbt.data.offsets import Offset
from sgbt.data.table import Column
from sgbt.losses import Loss

# This many rows show whether a partition has changed, or has another order.
_N_CHECKED_ROWS = 64
# Keeps the temporary arrays of hashing in the CPU cache.
_ROWS_PER_HASH = 15_000


class PartitionRecord(NamedTuple):
    n_training_rows: int
    checksum: bytes


class Samples(NamedTuple):
    """Rows whose ``groups`` are keys, if they have any."""

    training: Partition
    held_out: Partition
    # Rows that are chosen by their values, so that it has all copies of each.
    by_content: Partition
    records: dict[int, PartitionRecord]


def merge_samples(parts: Sequence[Samples | None]) -> Samples | None:
    if not (present := list(filter(None, parts))):
        return None
    return Samples(
        concatenate_partitions([part.training for part in present]),
        concatenate_partitions([part.held_out for part in present]),
        concatenate_partitions([part.by_content for part in present]),
        {index: record for part in present for index, record in part.records.items()},
    )


def _compute_checksum(data: Dataset) -> bytes:
    step = 1 + len(data.y) // _N_CHECKED_ROWS
    return data.take_rows(slice(None, None, step)).hash_rows().tobytes()


@dataclass(frozen=True, kw_only=True)
class PartitionReader:
    """Each row has a key in [0, 1), and is held out if that is below ``held_out_limit``.

    Rows share a key if they are in one group or, with ``groups_copies``, if they are equal.
    """

    columns: tuple[Column, ...]
    loss: Loss  # Of one target.
    classes: Array | None
    weight_unit: float  # Divides the weights, so that their mean is at least 1.
    seed: int
    held_out_limit: float = 0.0
    groups_copies: bool = False
    offset: Offset | None = None
    class_weights: Array | None = None

    def read_rows(self, partition: Partition) -> Dataset | None:
        """Return the rows of positive weight, with the keys of any groups as ``groups``."""
        weight = read_weights(partition) if len(partition.X) else np.zeros(0)
        if weight is not None and not weight.any():
            return None
        table = InputData(partition.X).read_table(self.columns)
        weight = None if weight is None else weight / self.weight_unit
        if self.classes is None:
            data = validation.read_regression_target(table, partition.y, weight, "y", self.loss)
        else:
            data, _ = validation.read_classification_target(
                table, partition.y, weight, "y", self.classes
            )
        if partition.groups is not None:
            keys = compute_group_keys(partition.groups, len(table), self.seed)
            return replace(data, groups=keys[data.rows])
        if self.groups_copies:
            return replace(data, groups=self._compute_content_keys(data))
        return data

    def _compute_content_keys(self, data: Dataset) -> Array:
        chunks = split_into_chunks(len(data.y), _ROWS_PER_HASH)
        hashes = np.concatenate([data.take_rows(chunk).hash_rows() for chunk in chunks])
        return compute_keys(hashes, self.seed)

    def create_generator(self, index: int, purpose: int) -> np.random.Generator:
        return RandomStreams(self.seed).create_generator(StreamId.PARTITION, purpose, index)

    def _find_held_out(self, index: int, data: Dataset) -> Array:
        keys = (
            self.create_generator(index, 0).random(len(data.y))
            if data.groups is None
            else data.groups
        )
        return keys < self.held_out_limit

    def sample_partition(
        self, fractions: tuple[float, float, float], index: int, partition: Partition
    ) -> Samples | None:
        """``fractions`` are the probabilities of a row to be in each of the three `Samples`."""
        if (data := self.read_rows(partition)) is None:
            return None
        is_held_out = self._find_held_out(index, data)
        draws = self.create_generator(index, 1).random(len(data.y))
        is_chosen = np.zeros(len(data.y), dtype=bool)
        if data.groups is None and self.held_out_limit:
            is_chosen = self._compute_content_keys(data) < fractions[2]
            # One row may have any number of copies.
            is_chosen &= is_chosen.cumsum() <= 4 * fractions[2] * len(data.y) + _N_CHECKED_ROWS

        # Extreme targets, such as rare events, are always sampled, and stand only for themselves.
        is_extreme, training_rows = np.zeros(len(data.y), dtype=bool), np.flatnonzero(~is_held_out)
        for y in (
            data.target_columns[:, training_rows]
            if self.classes is None and len(training_rows)
            else ()
        ):
            is_extreme[training_rows[[y.argmin(), y.argmax()]]] = True
        reweighted = replace(
            data, weight=data.get_weights() * np.where(is_extreme, fractions[0], 1)
        )

        def take_sample(source: Dataset, mask: Array) -> Partition:
            sample = source.take_rows(np.flatnonzero(mask))
            rows = partition.take_rows(sample.rows)
            return rows._replace(sample_weight=sample.weight, groups=sample.groups)

        record = PartitionRecord(int(np.count_nonzero(~is_held_out)), _compute_checksum(data))
        return Samples(
            take_sample(reweighted, is_extreme | (~is_held_out & (draws < fractions[0]))),
            take_sample(data, is_held_out & (draws < fractions[1])),
            take_sample(data, is_chosen),
            {index: record},
        )

    def read_training_rows(
        self, records: dict[int, PartitionRecord], index: int, partition: Partition
    ) -> Dataset | None:
        """Return the rows that are not held out, with their offsets and class weights."""
        data, record = self.read_rows(partition), records.get(index)
        if (data and _compute_checksum(data)) != (record and record.checksum):
            raise ValueError(
                "A partition has other rows, or another order, each time that it is computed, as "
                "after a shuffle or a merge. Call persist() on the frame before selecting X and y."
            )
        if data is None or not (record and record.n_training_rows):
            return None
        data = (self.offset or Offset()).attach_values(data)
        data = data.take_rows(np.flatnonzero(~self._find_held_out(index, data)))
        if self.class_weights is None:
            return data
        # Rows of weight 0 stay, so that ``records`` still counts the rows.
        return replace(data, weight=data.get_weights() * self.class_weights[data.y])
