"""The noisy statistics that precede private training: client sizes, the target, and bins."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.federated.fixed_point import FIXED_POINT_SCALE
from sgbt.federated.messages import ColumnStatisticName, ColumnStatisticsRequest, TrainingConfig
from sgbt.federated.options import Feature
from sgbt.federated.server.session import ServerSession
from sgbt.preprocessing.categorical_encoding import CategoryEncoding, register_encoding

# Client sizes and gradient norms are counted in geometric bins, because their scale is unknown.
_SIZE_EDGES, _RELATIVE_NORM_EDGES = np.unique(np.round(1.5 ** np.arange(50))), 0.8 ** np.arange(30)
_PLAUSIBLE_CLIENT_SIZE = 10
# A few large clients must not set the noise of all, so the bounds ignore the tails.
_SIZE_QUANTILE, _MIN_NORM_CLIENT_FRACTION = 0.8, 0.01
# A count is significant above this many standard deviations. A false positive costs the most in a
# clipping bound, less in the target's range, and the least in the choice of bins to refine.
_BOUND_STDDEVS, _TARGET_STDDEVS, _REFINEMENT_STDDEVS = 3.5, 3.0, 2.5
# The first of two counts only locates the rows, so it has few bins with large counts.
_COARSE_TARGET_BINS, _COARSE_BIN_RANGE = 32, (6, 64)
# A feature's average coarse bin holds this many standard deviations of the noise.
_COARSE_BIN_STDDEVS = 1.0
# The total weight is taken as its public limit, unless the counts are this far below that.
_TOTAL_STDDEVS = 3.0
# Every bin of the target keeps a weight of this many standard deviations, so the total is positive.
_TARGET_PRIOR_STDDEVS = 0.02
# The limits on the parts of a coarse bin, below and above a high signal-to-noise ratio.
_MAX_PARTS, _MAX_HIGH_SNR_PARTS, _HIGH_SNR = 16, 64, 3000
# When merging, counts are reduced by this many standard deviations, so that noise forms no bins.
_MERGE_STDDEVS = 0.5
# A remainder with this fraction of the minimum weight is a bin of its own.
_MIN_REMAINDER_FRACTION = 0.3
# The minimum weight grows in small steps, so that the result is close to the limit on bins.
_MIN_WEIGHT_GROWTH = 1.25


@dataclass(frozen=True, slots=True)
class GaussianMechanism:
    """Releases column statistics, with noise calibrated to a ``fraction`` of the budget."""

    session: ServerSession
    rows_per_unit: float = 1.0
    weight_bound: float = 1.0

    def create_request(
        self,
        statistic: ColumnStatisticName,
        feature: int | None,
        edges: Array,
        fraction: float,
        row_bound: float = 1.0,
        unit_bound: float | None = None,
    ) -> ColumnStatisticsRequest:
        """``unit_bound`` is for a unit of weight 1. By default it clips nothing."""
        config, accountant = self.session.config, self.session.accountant
        assert config is not None
        assert accountant is not None
        bound = (unit_bound or row_bound * self.rows_per_unit) * self.weight_bound
        return ColumnStatisticsRequest(
            statistic=statistic,
            feature=feature,
            edges=edges,
            n_outputs=config.loss.n_outputs if statistic in ("gradient", "hessian") else 1,
            row_bound=row_bound,
            max_rows_per_unit=self.rows_per_unit,
            clipping_bound=bound,
            noise_stddev=accountant.compute_noise_stddev(bound, fraction),
        )

    def release_totals(
        self, requests: Sequence[ColumnStatisticsRequest], stage: str = "set-up"
    ) -> list[tuple[Array, float]]:
        """Return each request's totals (n_outputs, n_bins) and their noise's standard deviation."""
        bound = requests[0].clipping_bound
        totals = self.session.run_round(requests, stage=stage, clipping_bound=bound)
        return [
            (total.reshape(request.n_outputs, -1) / FIXED_POINT_SCALE, request.noise_stddev or 0.0)
            for request, total in zip(requests, totals, strict=True)
        ]

    def release_counts(
        self, statistic: ColumnStatisticName, edges: Array, fraction: float, **bounds: float
    ) -> tuple[Array, float]:
        """Return counts (len(edges) + 1,) by target or by client, and their standard deviation."""
        request = self.create_request(statistic, None, edges, fraction, **bounds)
        [(counts, stddev)] = self.release_totals([request])
        return counts[0, :-1], stddev


def learn_rows_per_client(session: ServerSession, fraction: float) -> float:
    """Return a number of rows that most clients do not exceed."""
    mechanism = GaussianMechanism(session)
    counts, stddev = mechanism.release_counts("client_sizes", _SIZE_EDGES, fraction)
    # A size that is k times the plausible one needs k times the likelihood, or noise could pass.
    log_ratios = np.log(_SIZE_EDGES / _PLAUSIBLE_CLIENT_SIZE).clip(0)
    thresholds = np.sqrt(_BOUND_STDDEVS**2 + 2 * log_ratios) * stddev
    cumulative = np.where(counts[:-1] > thresholds, counts[:-1], 0).cumsum()
    return float(_SIZE_EDGES[np.searchsorted(cumulative, _SIZE_QUANTILE * cumulative[-1])])


def learn_class_totals(mechanism: GaussianMechanism, n_classes: int, fraction: float) -> Array:
    counts, stddev = mechanism.release_counts("count", create_rank_edges(n_classes), fraction)
    return counts.clip(stddev)


def learn_gradient_norm(mechanism: GaussianMechanism, row_bound: float, fraction: float) -> float:
    """Return a norm that the summed gradients of nearly all clients stay below."""
    norms = row_bound * mechanism.rows_per_unit * _RELATIVE_NORM_EDGES[::-1]
    counts, stddev = replace(mechanism, weight_bound=1.0).release_counts(
        "gradient_norms", norms, fraction, row_bound=row_bound, unit_bound=1.0
    )
    min_count = _MIN_NORM_CLIENT_FRACTION * mechanism.session.aggregator.n_clients
    is_common = counts[:-1] > max(_BOUND_STDDEVS * stddev, min_count)
    return float(norms[np.flatnonzero(is_common).max(initial=0)])


def learn_distributions[Key: int | tuple[int]](
    mechanism: GaussianMechanism,
    bounds: dict[Key, tuple[float, float]],
    fraction: float,
    max_bins: int,
) -> dict[Key, tuple[Array, Array]]:
    """Return values and weights for each key, from a coarse count and then a finer one.

    A key is a column's index, or a target's index in a tuple. Each spends ``fraction``.
    """
    bounds, results = dict(bounds), {}
    coarse = min(max_bins, _COARSE_TARGET_BINS), _TARGET_STDDEVS
    # The maximum of the noise in empty bins grows with the root of the logarithm of their number.
    for n_bins, threshold in [coarse, (max_bins, np.sqrt(np.log(max_bins)) + 0.5)]:
        all_edges = {key: np.linspace(*pair, n_bins + 1) for key, pair in bounds.items()}
        requests = [
            replace(mechanism.create_request("count", None, edges[1:-1], fraction / 2), **fields)
            for key, edges in all_edges.items()
            for fields in [{"target": key[0]} if isinstance(key, tuple) else {"feature": key}]
        ]
        totals = mechanism.release_totals(requests)
        for (key, edges), ([counts], stddev) in zip(all_edges.items(), totals, strict=True):
            weights = np.where(counts[:-1] > threshold * stddev, counts[:-1], 0)
            if occupied := np.flatnonzero(weights).tolist():
                bounds[key] = edges[max(occupied[0] - 1, 0)], edges[min(occupied[-1] + 2, n_bins)]
            # Two points in each bin give even a single bin a positive variance.
            values = np.linspace(edges[0], edges[-1], 4 * n_bins + 1)[1::2]
            results[key] = values, (weights + _TARGET_PRIOR_STDDEVS * stddev).repeat(2) / 2
    return results


@dataclass(frozen=True, slots=True)
class NoisyCounts:
    """A feature's weight in each bin and last in its missing values, with the noise's variance.

    A categorical feature has a bin for each category.
    """

    edges: Array
    counts: Array
    variance: Array
    is_categorical: bool

    def select_top_categories(self, max_bins: int) -> tuple[Array, NoisyCounts]:
        """Return the most frequent codes and their counts. All other codes count as missing."""
        codes = np.sort(1 + np.argsort(-self.counts[1:-1], kind="stable")[:max_bins])
        counts = np.append(self.counts[codes], np.delete(self.counts, codes).sum())
        variance = np.append(self.variance[codes], np.delete(self.variance, codes).sum())
        return codes, NoisyCounts(create_rank_edges(len(codes)), counts, variance, True)

    def merge_bins(self, min_weight: float, max_bins: int) -> NoisyCounts:
        """Merge adjacent bins into at most ``max_bins``, each with about ``min_weight`` or more."""
        weights = (self.counts - _MERGE_STDDEVS * np.sqrt(self.variance))[:-1].clip(0)
        while len(starts := _find_merged_starts(weights, min_weight)) > max_bins:
            min_weight *= _MIN_WEIGHT_GROWTH
        cuts = np.array([*starts, len(weights)])
        counts, variance = np.add.reduceat(self.counts, cuts), np.add.reduceat(self.variance, cuts)
        return NoisyCounts(self.edges[cuts[1:-1] - 1], counts, variance, self.is_categorical)


def _find_merged_starts(weights: Array, min_weight: float) -> list[int]:
    starts, total, min_remainder = [0], 0.0, _MIN_REMAINDER_FRACTION * min_weight
    for index, weight in enumerate(weights.tolist()):
        # A heavy bin, such as a column's zeros, does not absorb the tail beside it.
        if total >= min_weight or (weight >= min_weight and total > min_remainder):
            starts.append(index)
            total = 0.0
        total += weight
    return starts[:-1] if len(starts) > 1 and total < min_remainder else starts


def create_rank_edges(n_ranks: int) -> Array:
    """Return the edges that separate the integers in ``range(n_ranks)``."""
    return np.arange(max(n_ranks - 1, 0)) + 0.5


def create_uniform_edges(feature: Feature, n_bins: int) -> Array:
    """Return edges that divide the declared bounds evenly."""
    assert feature.numeric_bounds is not None
    edges = np.linspace(*feature.numeric_bounds, 3 if feature.kind is bool else n_bins + 1)
    return _normalize_edges(feature, edges[1:-1])


def _normalize_edges(feature: Feature, edges: Array) -> Array:
    """Return the distinct edges that lie between values that ``feature`` can have."""
    assert feature.numeric_bounds is not None
    low, high = feature.numeric_bounds
    edges = np.unique(np.floor(edges) + 0.5 if feature.kind is int else edges)
    return edges[(edges > low) & (edges < high)]


def _refine_edges(feature: Feature, edges: Array, counts: Array, stddev: float) -> Array:
    """Divide each bin with a significant count into as many parts as that count can resolve."""
    if feature.numeric_bounds is None or feature.kind is bool:
        return edges
    max_parts = _MAX_PARTS if counts.sum() < _HIGH_SNR * stddev else _MAX_HIGH_SNR_PARTS
    n_parts = np.ceil(counts / stddev).clip(2, max_parts).astype(int)
    limits = np.concatenate([feature.numeric_bounds[:1], edges, feature.numeric_bounds[1:]])
    inner_edges = [
        np.linspace(limits[index], limits[index + 1], n_parts[index] + 1)[1:-1]
        for index in np.flatnonzero(counts > _REFINEMENT_STDDEVS * stddev)
    ]
    return _normalize_edges(feature, np.concatenate([edges, *inner_edges]))


def add_rank_features(
    config: TrainingConfig, category_orders: dict[int, Array]
) -> tuple[TrainingConfig, dict[int, int]]:
    """Return the config with a feature that ranks each column's codes, and those features."""
    # Other fits rank categories by their mean target. Exact target sums are not private, so here
    # the order comes from the declaration or from previous noisy releases.
    chain, encodings, features = config.chain, list(config.chain.encodings), {}
    for column, codes in category_orders.items():
        table = np.full(len(config.schema.columns[column].levels) + 1, np.nan)
        table[codes] = np.arange(len(codes))
        index = register_encoding(encodings, CategoryEncoding(column, table))
        features[column] = chain.n_columns + index
    return replace(config, chain=replace(chain, encodings=tuple(encodings))), features


def _project_counts(counts: Array, total: float) -> Array:
    """Return the nearest non-negative counts that add up to ``total``."""
    excess = (np.sort(counts)[::-1].cumsum() - total) / np.arange(1, len(counts) + 1)
    return (counts - excess.max()).clip(0)


def learn_counts(
    mechanism: GaussianMechanism, features: dict[int, Feature], fraction: float, max_total: float
) -> dict[int, NoisyCounts]:
    """Count each column in uniform bins, and then in finer ones within the occupied bins.

    A categorical column is counted by code, so its first bin holds the undeclared categories.
    ``max_total`` is the weight of all units if each has the most that it may.
    """
    assert mechanism.session.config is not None
    columns, fraction = mechanism.session.config.schema.columns, fraction / 2 / len(features)

    def count_columns(edges: dict[int, Array]) -> dict[int, tuple[Array, float]]:
        requests = [mechanism.create_request("count", *item, fraction) for item in edges.items()]
        return dict(zip(edges, mechanism.release_totals(requests), strict=True))

    stddev = mechanism.create_request("count", None, np.empty(0), fraction).noise_stddev or 1.0
    n_bins = int(np.clip(max_total / (_COARSE_BIN_STDDEVS * stddev), *_COARSE_BIN_RANGE))
    coarse_edges, fine_edges, results = {}, {}, {}
    for index, feature in features.items():
        if feature.categories is None:
            coarse_edges[index] = create_uniform_edges(feature, n_bins)
        else:
            coarse_edges[index] = create_rank_edges(len(columns[index].levels) + 1)
    coarse = count_columns(coarse_edges)
    sums, precisions = np.array([(item.sum(), 1 / item.size) for item, _ in coarse.values()]).T
    total, total_stddev = np.average(sums, weights=precisions), stddev / precisions.sum() ** 0.5
    total = max_total if total > max_total - _TOTAL_STDDEVS * total_stddev else max(total, stddev)
    for index, ([counts], stddev) in coarse.items():
        fine_edges[index] = _refine_edges(features[index], coarse_edges[index], counts[:-1], stddev)
    for index, ([counts], stddev) in count_columns(fine_edges).items():
        parents = np.searchsorted(coarse_edges[index], np.append(fine_edges[index], np.inf))
        parents = np.append(parents, len(coarse_edges[index]) + 1)
        n_parts, [coarse_counts] = np.bincount(parents), coarse[index][0]
        # The coarse count is a second measurement of its parts' sum.
        counts = counts + ((coarse_counts - np.bincount(parents, counts)) / (n_parts + 1))[parents]
        variance = stddev**2 * (n_parts / (n_parts + 1))[parents]
        counts = _project_counts(counts, total)
        is_categorical = features[index].categories is not None
        results[index] = NoisyCounts(fine_edges[index], counts, variance, is_categorical)
    return results
