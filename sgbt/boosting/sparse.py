"""Grow a chain on a changing selection of a table's sparse columns."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array
from sgbt._utils.parallel import ThreadPool
from sgbt._utils.random import StreamId
from sgbt.backends.local import LocalBackend
from sgbt.backends.stacking import StackedLayout
from sgbt.backends.validation import ValidationWorker
from sgbt.boosting.initialization import TrainingRows
from sgbt.boosting.jobs import ChainJob
from sgbt.boosting.settings import choose_max_bins
from sgbt.boosting.trainer import BoostingParams, grow_trees
from sgbt.data.dataset import Dataset
from sgbt.model.ensemble import Chain
from sgbt.preprocessing import screening
from sgbt.preprocessing.binning import FeatureBins, find_bins
from sgbt.tree.layout import HistogramLayout
from sgbt.tree.structure import Tree

# A choice takes about as long as two trees.
_TREES_PER_SELECTION = 6


class _SparseRows:
    """The sparse ``columns`` of ``data``, beside the bins ``dense`` of its other features."""

    def __init__(self, data: Dataset, columns: Array, dense: Array) -> None:
        self.values: Any = data.table.get_sparse_block(columns, data.rows)
        self._by_column, self._dense = self.values.tocsc(), dense

    def get_entries(self, index: int) -> tuple[Array, Array]:
        """Return the rows and the values of one column's non-zero entries."""
        entries = slice(*self._by_column.indptr[index : index + 2])
        return self._by_column.indices[entries], self._by_column.data[entries]

    def assign_bins(self, bins_by_index: dict[int, FeatureBins]) -> Array:
        binned = np.empty((len(bins_by_index), self.values.shape[0]), dtype=np.uint8)
        for row, (index, bins) in zip(binned, bins_by_index.items(), strict=True):
            rows, values = self.get_entries(index)
            row[:] = bins.edges.searchsorted(0.0)
            row[rows] = bins.assign_bins(values)
        return np.vstack([self._dense, binned])


class SparseFeatures:
    """The sparse ``columns`` of one job, whose other features are ``binned``."""

    def __init__(self, job: ChainJob, binned: TrainingRows, columns: Array) -> None:
        _, layout, rows, training = binned
        self._job, max_bins = job, choose_max_bins(job.training, job.settings)
        # A layout of no varying feature has a constant one, which may be among ``columns``.
        is_varying = np.array([bins.n_bins > 1 for bins in layout.bins.values()])
        self._dense_bins = {key: bins for key, bins in layout.bins.items() if bins.n_bins > 1}
        self._columns, self._is_varying, self._max_bins = columns, is_varying, max_bins
        self._training = _SparseRows(training, columns, rows.binned[is_varying])
        self._y, self._weight = rows.y, rows.get_weights()
        self._total_weight = float(self._weight.sum())
        self._terms = screening.ScreeningTerms(self._training.values)
        self._bins: dict[int, FeatureBins] = {}

    def record_missing_values(self, chain: Chain) -> Chain:
        values = self._training.values
        features = set(self._columns[values.indices[np.isnan(values.data)]].tolist())
        features.update(chain.features_with_missing_values)
        return replace(chain, features_with_missing_values=tuple(sorted(features)))

    def _get_bins(self, index: int) -> FeatureBins:
        if index not in self._bins:
            rows, values = self._training.get_entries(index)
            weight = self._weight[rows]
            weight = np.append(weight, max(self._total_weight - weight.sum(), 1e-9))
            self._bins[index] = find_bins(np.append(values, 0.0), weight, self._max_bins)
        return self._bins[index]

    def _select_features(self, margin: Array, rng: np.random.Generator) -> dict[int, FeatureBins]:
        loss = self._job.loss
        outputs = screening.select_screened_outputs(loss.n_outputs - loss.n_constant_outputs, rng)
        gradient, hessian = (
            values[outputs] * self._weight for values in loss.derivatives(self._y, margin)
        )
        selected = screening.select_columns(self._terms.compute_sums(gradient, hessian))
        return {index: self._get_bins(index) for index in selected.tolist()}

    def grow_trees(
        self,
        backend: LocalBackend,
        params: BoostingParams,
        iterations: range,
        validation: ValidationWorker | None,
    ) -> Iterator[list[Tree]]:
        """Yield `grow_trees`, and replace the features of ``backend`` and ``validation``."""
        if validation and self._job.held_out:
            dense = validation.rows.binned[self._is_varying]
            held_out = _SparseRows(self._job.held_out, self._columns, dense)
        for start in iterations[::_TREES_PER_SELECTION]:
            rng = params.streams.create_generator(StreamId.SCREENING, start)
            selected = self._select_features(backend.get_margins(), rng)
            bins = {int(self._columns[index]): item for index, item in selected.items()}
            layout = HistogramLayout(self._dense_bins | bins)
            stack = StackedLayout([layout], [np.empty(0)])
            backend.replace_features(self._training.assign_bins(selected), stack)
            if validation:
                validation.replace_features(held_out.assign_bins(selected), layout)
            block = range(start, min(start + _TREES_PER_SELECTION, iterations.stop))
            yield from grow_trees(backend, params, block, ThreadPool())
