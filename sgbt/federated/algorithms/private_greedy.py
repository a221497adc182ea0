"""Greedy trees under privacy: pfl's algorithm, and the last stage of the additive one."""

import math
from dataclasses import replace

import numpy as np

from sgbt._utils.arrays import Array
from sgbt._utils.random import StreamId
from sgbt.boosting.settings import replace_auto
from sgbt.boosting.trainer import BoostingParams
from sgbt.federated.algorithms import private_statistics
from sgbt.federated.algorithms.private import PrivateFit, initialize_private_fit
from sgbt.federated.algorithms.standard import resolve_boosting_params, train_federated_chain
from sgbt.federated.server.backend import RoundSchedule
from sgbt.federated.server.features import ThresholdRule, drop_constant_features
from sgbt.federated.server.initialization import InitializationResult
from sgbt.federated.server.job import TrainingJob
from sgbt.model.ensemble import Chain
from sgbt.preprocessing.binning import MAX_BINS, FeatureBins
from sgbt.tree.grower import TreeGrower
from sgbt.uncertainty.calibration import CalibratedModel

# Each bin and each tree takes part of the budget, so the defaults are small.
_DEFAULT_MAX_BINS, _MIN_DEFAULT_TREES = 32, 10
# Noise damps the leaves, so a short private fit needs larger steps than a pipelined one.
_LENGTH_EXPONENT = 0.75
# Below this, a bound would round every response to zero, and its noise with it.
_MIN_CLIPPING_BOUND = 1e-4
# A typical row's Hessian under the log loss. It is 1 for a standardised regression target.
_TYPICAL_CLASSIFICATION_HESSIAN = 0.1
# Clipping biases only the leaves, so the split search tolerates a much tighter bound.
_SEARCH_BOUND_FACTOR, _SEARCH_ROW_BOUND_EXPONENT = 0.7, 0.75
# The l2 that is added per standard deviation of noise on a Hessian sum.
_L2_PER_NOISE_STDDEV = 3


def fit_private_greedy_model(job: TrainingJob) -> CalibratedModel:
    """Fit trees on the declared ranges, with the user's cohorts, bounds and report format."""
    if not job.get_iterations():
        raise ValueError("warm_start=True would spend privacy on no new tree. Raise n_estimators.")
    fit = initialize_private_fit(job)
    n_bins = min(replace_auto(job.settings.max_bins, _DEFAULT_MAX_BINS), MAX_BINS - 1)
    edges, rules, category_orders = {}, {}, {}
    for index, feature in fit.features.items():
        if feature.numeric_bounds is None:
            n_categories = len(job.config.schema.columns[index].levels)
            category_orders[index] = np.arange(1, min(n_categories, MAX_BINS - 1) + 1)
        elif feature.n_questions is None:
            edges[index] = private_statistics.create_uniform_edges(feature, n_bins)
        else:
            rules[index] = ThresholdRule(feature, *feature.numeric_bounds)
            edges[index] = rules[index].compute_root_bins(has_missing=True).edges
    iterations = job.get_iterations(max(_MIN_DEFAULT_TREES, fit.budget.n_trees))
    fraction = 1 - fit.budget.initialization
    chain = train_private_trees(fit, edges, category_orders, rules, iterations, fraction)
    return fit.finish_model(chain)


def train_private_trees(
    fit: PrivateFit,
    edges: dict[int, Array],
    category_orders: dict[int, Array],
    threshold_rules: dict[int, ThresholdRule],
    iterations: range,
    budget_fraction: float,
) -> Chain:
    """Return the chain with trees on the numeric ``edges`` and the ordered category codes."""
    job = fit.job
    config, derived = private_statistics.add_rank_features(job.config, category_orders)
    for column, feature in derived.items():
        n_ranks = len(category_orders[column])
        edges = edges | {feature: private_statistics.create_rank_edges(n_ranks)}
    # Whether any value is missing is not public, so there is always a bin for missing values.
    bins = {index: FeatureBins(item, len(item) + 1) for index, item in edges.items()}
    bins = drop_constant_features(bins)
    job.session.config = replace(config, features=tuple(bins), bins=tuple(bins.values()))
    initialization = InitializationResult(threshold_rules, fit.total_weight)
    params = resolve_boosting_params(job, initialization, len(iterations), _LENGTH_EXPONENT)
    depth = params.tree_params.max_depth
    schedule = PrivateRoundSchedule(fit, budget_fraction, len(iterations), depth)
    params = schedule.add_regularization(params)
    return train_federated_chain(job, initialization, schedule, params, iterations)


class PrivateRoundSchedule(RoundSchedule):
    """Gives every release an equal part of a ``fraction`` of the budget.

    Cohorts are drawn in passes: no client is queried again until all have been, so the budget is
    divided by the number of passes. No amplification by sampling is claimed.
    """

    def __init__(self, fit: PrivateFit, fraction: float, n_trees: int, depth: int) -> None:
        super().__init__(fit.job)
        settings, n_clients = fit.job.settings, self._n_clients
        self._accountant = fit.accountant
        self._remaining_clients: Array = np.empty(0, dtype=np.intp)
        self._n_passes = 0
        sizes = [settings.compute_level_cohort_size(level, n_clients) for level in range(depth)]
        sizes.append(settings.compute_leaf_cohort_size(n_clients))
        n_releases = self._count_passes(sizes * n_trees)
        if settings.pipelined and sizes[0] < n_clients:
            n_releases = (depth + 1) * self._count_passes(sizes[:1] * (n_trees + depth))
        self._release_fraction = fraction / max(n_releases, 1)

        # A unit's Hessians add up, whereas its gradients partly cancel.
        gradient, hessian = fit.bounds.unit_gradient, fit.mechanism.rows_per_unit
        hessian *= _TYPICAL_CLASSIFICATION_HESSIAN if fit.job.loss.is_classification else 1.0
        hessian *= fit.job.loss.n_targets**0.5
        search_gradient = gradient / fit.bounds.row_gradient**_SEARCH_ROW_BOUND_EXPONENT
        # The default bounds on a unit's sums in the leaves, and in one feature's histogram.
        self._leaf_bound = math.hypot(gradient, hessian) * fit.mechanism.weight_bound
        self._search_bound = _SEARCH_BOUND_FACTOR * math.hypot(search_gradient, hessian)
        self._search_bound *= fit.mechanism.weight_bound

    def _count_passes(self, cohort_sizes: list[int]) -> int:
        n_passes = n_remaining = 0
        for size in cohort_sizes:
            if size > n_remaining:
                n_passes, n_remaining = n_passes + 1, self._n_clients
            n_remaining -= size
        return n_passes

    def sample_cohort(self, grower: TreeGrower, size: int) -> tuple[Array | None, bool]:
        if size == self._n_clients:
            self._remaining_clients = self._remaining_clients[:0]
            return None, True
        if starts_pass := size > len(self._remaining_clients):
            self._n_passes += 1
            streams = self._job.streams
            rng = streams.create_generator(StreamId.COHORT, self._first_iteration, self._n_passes)
            self._remaining_clients = rng.permutation(self._n_clients)
        cohort, self._remaining_clients = np.split(self._remaining_clients, [size])
        return cohort, starts_pass

    def compute_clipping_bound(self, depth: int, iteration: int, is_leaves: bool) -> float:
        if (bound := super().compute_clipping_bound(depth, iteration, is_leaves)) is not None:
            return max(bound, _MIN_CLIPPING_BOUND)
        config = self._job.config
        layout = config.report_layout
        is_histogram = layout.report is None or layout.report.per_feature_difference
        n_entries = len(config.features) if is_histogram else layout.size / 2
        return self._leaf_bound if is_leaves else self._search_bound * math.sqrt(n_entries)

    def compute_noise_stddev(self, clipping_bound: float | None) -> float:
        assert clipping_bound is not None
        return self._accountant.compute_noise_stddev(clipping_bound, self._release_fraction)

    def add_regularization(self, params: BoostingParams) -> BoostingParams:
        """Add enough l2 that a node of pure noise neither wins a split nor gets a value."""
        config, tree_params = self._job.config, params.tree_params
        bin_bound = self.compute_clipping_bound(0, self._first_iteration, False)
        leaf_bound = self.compute_clipping_bound(tree_params.max_depth, self._first_iteration, True)
        bin_noise, leaf_noise = map(self.compute_noise_stddev, (bin_bound, leaf_bound))
        split_noise = bin_noise * math.sqrt(np.mean(config.layout.widths)) / 2
        search, leaves = tree_params.regularization, params.leaf_regularization
        if config.is_second_order:
            search = replace(search, l2=search.l2 + _L2_PER_NOISE_STDDEV * split_noise)
        leaf_l2 = leaves.l2 + _L2_PER_NOISE_STDDEV * leaf_noise + leaf_noise**2 / 4
        return replace(
            params,
            tree_params=replace(tree_params, regularization=search),
            leaf_regularization=replace(leaves, l2=leaf_l2),
        )
