"""The backend whose sums and validation metrics come from the clients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sgbt._utils.arrays import Array
from sgbt._utils.random import StreamId
from sgbt.backends.base import LeafStatistics, SearchSampling
from sgbt.federated import messages
from sgbt.federated.fixed_point import FIXED_POINT_SCALE
from sgbt.federated.messages import HistogramRequest, SupportRule
from sgbt.federated.options import ClippingBound
from sgbt.federated.server.features import ThresholdRule, compute_node_thresholds
from sgbt.federated.server.job import TrainingJob
from sgbt.federated.server.validation import ValidationScorer
from sgbt.tree.constraints import find_small_splits
from sgbt.tree.grower import LevelSplits, TreeGrower
from sgbt.tree.histogram import select_smaller_children, subtract_sibling_histograms
from sgbt.tree.layout import HistogramLayout
from sgbt.tree.leaf_values import RESIDUAL_EDGES, GradientStatistics, interpolate_leaf_quantiles
from sgbt.tree.structure import Tree


class RoundSchedule:
    """Samples cohorts independently, clips to the user's bound, and adds no noise."""

    def __init__(self, job: TrainingJob) -> None:
        self._job, self._n_clients = job, job.session.aggregator.n_clients
        self._first_iteration = len(job.config.chain.trees)

    def sample_cohort(self, grower: TreeGrower, size: int) -> tuple[Array | None, bool]:
        """Return the client indices, or None for all, and the ``starts_pass`` of the exchange."""
        if size == self._n_clients:
            return None, True
        position = 2 * grower.depth + grower.is_grown
        rng = self._job.streams.create_generator(StreamId.COHORT, grower.iteration, position)
        return rng.choice(self._n_clients, size, replace=False), True

    def compute_clipping_bound(self, depth: int, iteration: int, is_leaves: bool) -> float | None:
        bound = self._job.settings.clipping_bound
        if isinstance(bound, ClippingBound):
            return bound.compute_limit(depth, iteration, self._first_iteration)
        return None if bound is None else float(bound)

    def compute_noise_stddev(self, clipping_bound: float | None) -> float | None:
        return None


class _LevelRequest(NamedTuple):
    request: HistogramRequest
    sides: Array | int | None  # The requested children, if their siblings follow by subtraction.


class FederatedBackend:
    """A `Backend` that requests all open levels and any finished leaves in one exchange."""

    def __init__(
        self,
        job: TrainingJob,
        threshold_rules: Mapping[int, ThresholdRule],
        schedule: RoundSchedule,
        sampling: SearchSampling,
        scorer: ValidationScorer | None,
    ) -> None:
        self._job, self._config, self._threshold_rules = job, job.config, threshold_rules
        self._schedule, self._sampling, self._scorer = schedule, sampling, scorer
        self._n_clients = job.session.aggregator.n_clients
        self._root_cohort_size = job.settings.compute_level_cohort_size(0, self._n_clients)
        # A sibling is its parent minus the other only if both sums are of the same values.
        bound = schedule.compute_clipping_bound(0, len(job.config.chain.trees), False)
        values_change = bound is not None or job.settings.pipelined or threshold_rules
        self._subtracts_siblings = self._root_cohort_size == self._n_clients and not values_change
        # A histogram of residuals has no bounded norm to clip, so clipped leaves take Newton steps.
        has_quantiles = job.loss.leaf_quantile is not None and bound is None
        self._residual_edges = RESIDUAL_EDGES if has_quantiles else None
        # The last level of each unfinished tree, by iteration.
        self._levels: dict[int, AggregatedLevelStatistics] = {}
        self._left_counts: dict[int, Array] = {}
        # By iteration and node position, the sums from the exchange that split the node's parent.
        self._parent_round_sums: dict[int, dict[int, Array]] = {}

    def shrink_model(self, factor: float) -> None:
        if factor != 1:
            raise ValueError("Federated training does not shrink the model.")

    def add_trees(self, grown: TreeGrower, trees: Sequence[Tree]) -> None:
        self._job.session.trees += tuple(trees)

    def aggregate_statistics(
        self, growing: Sequence[TreeGrower], grown: TreeGrower | None
    ) -> tuple[list[AggregatedLevelStatistics], LeafStatistics | None]:
        for grower in [*growing, *filter(None, [grown])]:
            self._store_child_sums(grower)
        level_requests = [self._create_level_request(grower) for grower in growing]
        requests: list[messages.TreeRequest] = [item.request for item in level_requests]
        settings, oldest = self._job.settings, grown or growing[0]
        cohort_size = settings.compute_level_cohort_size(oldest.depth, self._n_clients)
        if grown is not None:
            cohort_size = settings.compute_leaf_cohort_size(self._n_clients)
            leaf_request = messages.LeafStatisticsRequest(
                **self._get_request_fields(grown),
                nodes=grown.result.leaf_paths,
                n_outputs=self._config.loss.n_outputs,
                has_support=self._config.support_rule.is_active,
                residual_edges=self._residual_edges,
            )
            requests.append(leaf_request)
        totals = (self._scorer or self._job.session).run_round(
            requests,
            *self._schedule.sample_cohort(oldest, cohort_size),
            stage="splits" if grown is None else "leaves",
            tree=oldest.iteration,
            depth=oldest.depth,
            clipping_bound=requests[-1].clipping_bound,
        )
        # Every sum is scaled to the root's cohort, so that one regularisation suits them all.
        scale = self._root_cohort_size / cohort_size / FIXED_POINT_SCALE
        levels = [
            self._decode_level(grower, level_request, total, scale)
            for grower, level_request, total in zip(growing, level_requests, totals, strict=False)
        ]
        return levels, None if grown is None else self._decode_leaves(grown, totals[-1], scale)

    def _get_request_fields(self, grower: TreeGrower) -> dict[str, Any]:
        """Return the fields of a `TreeRequest` about ``grower``, except for ``nodes``."""
        schedule = self._schedule
        bound = schedule.compute_clipping_bound(grower.depth, grower.iteration, grower.is_grown)
        indices = [np.empty(0, np.intp), *(level.candidate_indices for level in grower.levels)]
        return {
            "iteration": grower.iteration,
            "structure": grower.get_current_trees().structures[0],
            "candidate_indices": None if self._threshold_rules else np.concatenate(indices),
            "clipping_bound": bound,
            "noise_stddev": schedule.compute_noise_stddev(bound),
        }

    def _create_level_request(self, grower: TreeGrower) -> _LevelRequest:
        config, streams, layout = self._config, self._job.streams, self._config.layout
        nodes, sides, thresholds = grower.open_nodes, None, None
        if self._subtracts_siblings and grower.depth:
            sides = self._levels[grower.iteration].select_smaller_children(grower.levels[-1])
            nodes = nodes[::2] + sides
        if self._threshold_rules:
            rng = streams.create_generator(
                StreamId.SPLIT_CANDIDATES, grower.iteration, grower.depth
            )
            thresholds = compute_node_thresholds(grower, layout, self._threshold_rules, rng)
        outputs = np.arange(config.loss.n_outputs)
        outputs = outputs[self._sampling.select_outputs(config.loss, streams, grower.iteration)]
        n_channels, rule = len(outputs) * (1 + config.is_second_order), config.support_rule
        request = HistogramRequest(
            **self._get_request_fields(grower),
            nodes=nodes,
            outputs=outputs,
            shape=(n_channels, len(nodes), config.report_layout.size),
            thresholds=thresholds,
            row_fraction=self._sampling.row_fraction,
            n_count_bins=layout.n_total_bins if rule.is_active else 0,
            n_excess_candidates=0 if rule.max_per_client is None else len(layout.candidates),
            open_nodes=grower.open_nodes,
        )
        return _LevelRequest(request, sides)

    def _decode_level(
        self, grower: TreeGrower, level_request: _LevelRequest, total: Array, scale: float
    ) -> AggregatedLevelStatistics:
        config, layout, iteration = self._config, self._config.layout, grower.iteration
        request, sides = level_request
        reports, counts, excess = request.unpack_total(total)
        left = layout.compute_left_sums(config.report_layout.decode_reports(reports))
        is_excluded = None
        if sides is not None:
            parents = self._levels[iteration].left
            left = subtract_sibling_histograms(left, parents, grower.levels[-1], sides)
        if counts.size:
            counts = layout.compute_left_sums(counts)
            if sides is not None:
                parents = self._left_counts[iteration]
                counts = subtract_sibling_histograms(counts, parents, grower.levels[-1], sides)
            self._left_counts[iteration] = counts
            rule, is_symmetric = config.support_rule, grower.params.symmetric
            is_excluded = _find_unsupported_candidates(counts[0], excess, rule, is_symmetric)
        scale /= request.row_fraction
        self._levels[iteration] = AggregatedLevelStatistics(
            left, layout, len(request.outputs), scale, request.thresholds, is_excluded
        )
        return self._levels[iteration]

    def _store_child_sums(self, grower: TreeGrower) -> None:
        level = self._levels.get(grower.iteration)
        uses_alpha = self._job.settings.alpha and self._config.is_second_order
        if not uses_alpha or level is None or not grower.depth:
            return
        sums = self._parent_round_sums.setdefault(grower.iteration, {})
        positions = (grower.open_nodes + 2**grower.depth).tolist()
        if positions[0] not in sums:
            sums.update(zip(positions, level.get_child_statistics(grower.levels[-1]), strict=True))

    def _decode_leaves(self, grown: TreeGrower, total: Array, scale: float) -> LeafStatistics:
        n_outputs, rule = self._config.loss.n_outputs, self._config.support_rule
        sums = total.reshape(-1, len(grown.result.leaf_paths))
        if rule.is_active:
            # The leaves' cohort can have fewer rows in a leaf than the cohort that chose it.
            sums = sums[:-1] * (sums[-1] >= rule.min_support)
        sums = sums * scale
        gradient, hessian = sums[:n_outputs], sums[n_outputs : 2 * n_outputs].clip(0)
        cover = sums[-1] if len(sums) > 2 * n_outputs else hessian.sum(axis=0)
        self._levels.pop(grown.iteration, None)
        self._left_counts.pop(grown.iteration, None)
        parent_round = None
        if node_sums := self._parent_round_sums.pop(grown.iteration, None):
            [structure] = grown.result.structures
            leaf_sums = [node_sums[item] for item in structure.leaf_positions.tolist()]
            parent_round = GradientStatistics(*np.stack(leaf_sums, axis=-1))
        return LeafStatistics(
            sums=GradientStatistics(gradient, hessian),
            cover=cover * (self._n_clients / self._root_cohort_size),
            parent_round_statistics=parent_round,
            minimizers=self._interpolate_quantiles(sums[2 * n_outputs : -1]),
        )

    def _interpolate_quantiles(self, histograms: Array) -> Array | None:
        """Return the loss's quantile (n_outputs, n_leaves) in the histograms of residuals."""
        edges, level = self._residual_edges, self._config.loss.leaf_quantile
        if edges is None or level is None:
            return None
        weights = histograms.reshape(self._config.loss.n_outputs, len(edges) + 1, -1)
        return interpolate_leaf_quantiles(weights, level)


@dataclass(eq=False)
class AggregatedLevelStatistics:
    """The clients' sums for one level of a tree, in the form that the grower reads."""

    left: Array  # (n_channels, n_nodes, n_candidates): gradients, then any Hessians.
    layout: HistogramLayout
    n_outputs: int
    scale: float  # Converts ``left`` from fixed point.
    thresholds: Array | None  # As in `HistogramRequest`.
    is_excluded: Array | None  # (n_nodes, n_candidates), for candidates that must not be chosen.
    dtype: type[np.floating] = np.float64
    dispersion: float = 1.0

    def __post_init__(self) -> None:
        self.candidates = self.layout.candidates
        self.features = self.candidates.feature

    def write_left(self, slots: slice, out: Array) -> None:
        np.multiply(self.left[: self.n_outputs, slots], self.scale, out=out[0])
        if len(self.left) == self.n_outputs:
            out[1] = 0
        else:
            hessian = np.multiply(self.left[self.n_outputs :, slots], self.scale, out=out[1])
            # Noise can take a sum below zero, or above its node's total.
            np.minimum(hessian, hessian[..., -1:].copy(), out=hessian)
            np.maximum(hessian, 0, out=hessian)

    def get_thresholds(self, slots: Array, candidate_indices: Array) -> Array | None:
        if self.thresholds is None:
            return None
        return self.thresholds[slots, self.layout.candidate_bins[candidate_indices]]

    def _get_split_sums(self, level: LevelSplits) -> tuple[Array, Array]:
        slots = np.arange(self.left.shape[1]) if level.slots is None else level.slots
        return self.left[:, slots, level.candidate_indices], self.left[:, slots, -1]

    def select_smaller_children(self, level: LevelSplits) -> Array | int:
        left, total = self._get_split_sums(level)
        return select_smaller_children(level, left[-1], total[-1])

    def get_child_statistics(self, level: LevelSplits) -> Array:
        """Return the sums in the children of the splits, shape (n_children, 2, n_outputs)."""
        left, total = self._get_split_sums(level)
        children = np.stack([left.T, (total - left).T], axis=1)
        return children.reshape(-1, 2, self.n_outputs) * self.scale


def _find_unsupported_candidates(
    left_counts: Array, excess: Array, rule: SupportRule, is_symmetric: bool
) -> Array:
    """Return which candidates leave a child with too little support, shape (n_nodes, n_candidates).

    ``left_counts`` has that shape too, and ``excess`` is as in `HistogramRequest`.
    """
    left, right = left_counts, left_counts[:, -1:] - left_counts
    if excess.size:
        left, right = left - excess[0], right - excess[1]
    return find_small_splits(left, right, rule.min_support, int(is_symmetric))
