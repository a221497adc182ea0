"""Choose among many sparse columns from the clients' sums, and learn bins only for the chosen."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from sgbt._utils.arrays import Array
from sgbt._utils.random import StreamId
from sgbt.data.table import MAX_NARROW_COLUMNS, select_sparse_columns
from sgbt.federated.fixed_point import FIXED_POINT_SCALE
from sgbt.federated.messages import NonzeroCountRequest, ScreeningRequest, SupportRule
from sgbt.federated.server import distributions
from sgbt.federated.server.features import drop_constant_features
from sgbt.federated.server.job import TrainingJob
from sgbt.federated.server.session import SubProtocol
from sgbt.preprocessing import screening
from sgbt.preprocessing.binning import FeatureBins

# A choice takes several exchanges, and makes the clients bin their rows again.
_TREES_PER_SELECTION = 16
# A sparse column has few non-zero values to divide.
_MAX_BINS = 8


def find_sparse_columns(job: TrainingJob, rule: SupportRule) -> tuple[Array, Array]:
    """Return the sparse columns, and those among them with enough non-zero values for a leaf."""
    columns = job.schema.columns
    if job.settings.features is not None or len(columns) <= MAX_NARROW_COLUMNS:
        return np.empty(0, np.intp), np.empty(0, np.intp)
    [total] = job.session.run_round([NonzeroCountRequest(n_columns=len(columns), rule=rule)])
    (counts, support), n_rows = total[:-1].reshape(2, -1), total[-1]
    features = job.config.offset.hide_columns(columns)
    is_number = np.array([column.kind == "number" for column in features])
    sparse = select_sparse_columns(np.where(is_number, counts, n_rows), n_rows)
    return sparse, sparse[support[sparse] >= rule.min_support]


def _learn_bins(index: int, max_bins: int, rule: SupportRule) -> SubProtocol[FeatureBins]:
    distribution = yield from distributions.learn_distribution(index, max_bins, rule)
    bins = distribution.compute_bins(max_bins, rule.min_support)
    if rule.max_per_client is None:
        return bins
    request = distributions.request_bin_support(index, bins, rule)
    support = request.unpack_total((yield request)).support
    return distributions.merge_unsupported_bins(bins, support, rule.min_support)


class ColumnSelector:
    """Sets the features of the job's config to its dense ones and a selection of ``columns``."""

    def __init__(self, job: TrainingJob, columns: Array) -> None:
        self._job, self._columns = job, columns
        self._dense_bins = {
            key: item for key, item in job.config.layout.bins.items() if item.n_bins > 1
        }
        self.bins: dict[int, FeatureBins] = {}  # Of every column that was ever selected.

    def iterate_blocks(self, iterations: range) -> Iterator[range]:
        """Yield consecutive parts of ``iterations``, each after its selection."""
        # A limited number of exchanges is better spent on trees.
        is_fixed = not len(self._columns) or self._job.settings.max_exchanges is not None
        length = max(1, len(iterations)) if is_fixed else _TREES_PER_SELECTION
        for start in iterations[::length]:
            if len(self._columns):
                self._select_columns(start)
            yield range(start, min(start + length, iterations.stop))

    def _select_columns(self, iteration: int) -> None:
        job, session, loss = self._job, self._job.session, self._job.loss
        rng = job.streams.create_generator(StreamId.SCREENING, iteration)
        outputs = screening.select_screened_outputs(loss.n_outputs - loss.n_constant_outputs, rng)
        [total] = session.run_round([ScreeningRequest(columns=self._columns, outputs=outputs)])
        sums = total.reshape(-1, len(outputs), len(self._columns)) / FIXED_POINT_SCALE
        selected = self._columns[screening.select_columns(sums)].tolist()
        max_bins = _MAX_BINS if job.settings.max_bins == "auto" else job.settings.max_bins
        rule, new_columns = job.config.support_rule, sorted({*selected} - self.bins.keys())
        self.bins |= session.run_subprotocols(
            {index: _learn_bins(index, max_bins, rule) for index in new_columns}
        )
        bins = drop_constant_features(self._dense_bins | {key: self.bins[key] for key in selected})
        session.config = replace(job.config, features=tuple(bins), bins=tuple(bins.values()))
