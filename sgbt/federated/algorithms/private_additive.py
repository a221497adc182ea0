"""The default private algorithm: a shape function for each feature, and then greedy trees.

The shape functions spend no budget on choosing splits. Each of a few passes releases a Newton
estimate of every function in every bin, which is pooled with the previous ones and denoised. The
prior for denoising is a mixture of Gaussian processes along the bins. This is post-processing, so
it costs no privacy. A function is stored as a tree on its feature.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.special import expit, softmax

from sgbt._utils.arrays import Array
from sgbt.boosting.settings import replace_auto
from sgbt.boosting.trainer import train_chain
from sgbt.federated.algorithms import private_statistics
from sgbt.federated.algorithms.budget_allocation import BudgetAllocation
from sgbt.federated.algorithms.private import DerivativeBounds, PrivateFit, initialize_private_fit
from sgbt.federated.algorithms.private_greedy import train_private_trees
from sgbt.federated.algorithms.private_statistics import GaussianMechanism, NoisyCounts
from sgbt.federated.algorithms.standard import resolve_tree_params
from sgbt.federated.server.job import TrainingJob
from sgbt.losses import Loss
from sgbt.preprocessing.categorical_encoding import CategoryEncoding, rank_categories
from sgbt.tree.leaf_values import enforce_monotonicity
from sgbt.tree.structure import SplitConditions, Tree, TreeStructure
from sgbt.uncertainty.calibration import CalibratedModel

# Hessians change slowly and start from the counts, so they need little of the additive budget.
_HESSIAN_FRACTION = 0.06
# The relative standard deviation of a Hessian's change between passes.
_HESSIAN_DRIFT = 0.25
# Later passes are closer to the optimum, so each gets this multiple of the previous one's budget.
_PASS_GROWTH = 1.5
# A Newton step is unreliable where the Hessian is small.
_MAX_STEP = 2.5
# Previous measurements become stale as other functions change, which matters more at low noise.
_LOG10_SNR_RANGE, _DECAY_RANGE = (3.3, 4.5), (0.85, 0.2)
# Functions or outputs that are updated together may all correct the same error, and overshoot.
_MAX_TOTAL_STEP, _MULTI_OUTPUT_DAMPING = 1.6, 0.75
# The mixture's amplitudes span weak to strong effects. Lengths are fractions of the range.
_AMPLITUDES, _SMOOTH_LENGTH = np.array([0.1, 0.3, 0.8, 2.0]), 0.35
# The relative variance and the length of a rough component, for functions with steps or peaks.
_ROUGH_COMPONENTS = [(0.01, 0.05), (0.15, 0.05), (0.5, 0.01)]
# A squared residual of more than this many variances is treated as a real spike.
_SPIKE_VARIANCES = 5.0
# These keep the estimates of empty bins finite.
_MIN_PRECISION, _MIN_HESSIAN, _MIN_WEIGHT = 1e-8, 1e-6, 1e-12
# Denoising takes cubic time in the number of bins.
_MAX_SHAPE_BINS = 100
# However weak the signal, this many bins keep a trend that denoising can find.
_MIN_SHAPE_BINS = 16
# A bin of the trees needs a weight of this many standard deviations of its count's noise.
_MIN_TREE_BIN_STDDEVS = 3
# A row's typical contribution to the signal in a bin's gradient sum.
_CLASSIFICATION_SIGNAL, _REGRESSION_SIGNAL = 0.25, 0.5
# The mean Hessians of a standardised duration's location and log scale, if a third are censored.
_CENSORED_HESSIANS = (0.3, 1.2)
# A bin needs this signal-to-noise ratio, and more as the noise nears the total weight.
_BIN_SIGNAL_TO_NOISE_RATIO, _RELATIVE_NOISE_FACTOR = 0.7, 300


def _build_tree_structure(feature: int, edges: Array) -> TreeStructure:
    """Return a balanced tree whose leaves are the bins in order, and last the missing values."""
    splits, spans = {1: np.inf}, [(2, 0, len(edges))]
    while spans:
        position, first, end = spans.pop()
        if first < end:
            middle = (first + end) // 2
            splits[position] = edges[middle]
            spans += [(2 * position, first, middle), (2 * position + 1, middle + 1, end)]
    positions, thresholds = map(np.array, zip(*sorted(splits.items()), strict=True))
    features, missing_left = np.full(len(splits), feature), np.zeros(len(splits), bool)
    return TreeStructure(SplitConditions(features, thresholds, missing_left), positions)


def _compute_prior_covariances(counts: Array, is_categorical: bool) -> Array:
    """Return covariances (n_priors, n_bins, n_bins). The bin of missing values is independent."""
    n_bins, weights = len(counts), counts[:-1].clip(0)
    kernels = np.eye(n_bins)[None]
    if not is_categorical:
        # Distance is half by quantile and half by bin, so that a thin tail keeps its extent.
        widths = weights / (weights.sum() or 1) + 1 / (n_bins - 1)
        centers = (widths.cumsum() - widths / 2) / 2
        distance = np.abs(centers[:, None] - centers)
        smooth = (1 + distance / _SMOOTH_LENGTH) * np.exp(-distance / _SMOOTH_LENGTH)
        kernels = kernels.repeat(len(_ROUGH_COMPONENTS), axis=0)
        for kernel, (variance, length) in zip(kernels, _ROUGH_COMPONENTS, strict=True):
            kernel[:-1, :-1] = smooth + variance * np.exp(-distance / length)
    # The added constant allows any intercept.
    return (_AMPLITUDES[:, None, None, None] ** 2 * kernels + 1).reshape(-1, n_bins, n_bins)


def _compute_posterior_mean(measured: Array, variance: Array, priors: Array) -> Array:
    """Return the denoised values (n_bins,), given independent measurements of each."""
    covariance = priors + np.diag(variance)
    weights = np.linalg.solve(covariance, measured)
    log_evidence = -0.5 * (weights @ measured + np.linalg.slogdet(covariance)[1])
    residual = variance * (softmax(log_evidence) @ weights)
    spike_limit = _SPIKE_VARIANCES * variance
    return measured - residual * _SPIKE_VARIANCES * variance / np.maximum(residual**2, spike_limit)


class ShapeFunction:
    """The estimate of one feature's additive term. Its arrays are (n_outputs, n_bins)."""

    def __init__(
        self,
        feature: int,
        bins: NoisyCounts,
        row_hessian: Array,
        monotonic_cst: Array | None,
        loss: Loss,
    ) -> None:
        """``row_hessian`` is each output's mean Hessian at the baseline prediction."""
        self.feature, self.bins, self._monotonic_cst = feature, bins, monotonic_cst
        self._n_targets, self._n_constant_outputs = loss.n_targets, loss.n_constant_outputs
        self._structure = _build_tree_structure(feature, bins.edges)
        self._priors = _compute_prior_covariances(bins.counts, bins.is_categorical)
        self._hessian = np.outer(row_hessian, bins.counts.clip(0))
        self._hessian_variance = np.outer(row_hessian**2, bins.variance)
        self.values, self._precision, self._weighted_sum = np.zeros((3, *self._hessian.shape))

    def update_hessian(self, measured: Array, stddev: float) -> None:
        """Apply one step of a Kalman filter."""
        self._hessian_variance += (_HESSIAN_DRIFT * self._hessian) ** 2
        gain = self._hessian_variance / (self._hessian_variance + stddev**2)
        self._hessian = (self._hessian + gain * (measured - self._hessian)).clip(0)
        self._hessian_variance *= 1 - gain

    def update_values(self, gradient: Array, stddev: float, damping: float, decay: float) -> Tree:
        """Add the measurement ``gradient``, and return the change of the values as a tree."""
        hessian, previous = self._hessian / damping, self.values
        self._precision = decay * self._precision + (hessian / stddev) ** 2
        weighted_estimate = hessian * (hessian * previous - gradient) / stddev**2
        self._weighted_sum = decay * self._weighted_sum + weighted_estimate
        precision = self._precision + _MIN_PRECISION
        # The second term is the sampling variance of the rows.
        variance = 1 / precision + 1 / (hessian + _MIN_HESSIAN)
        outputs = zip(self._weighted_sum / precision, variance, strict=True)
        estimate = np.array([_compute_posterior_mean(*output, self._priors) for output in outputs])
        self.values = values = previous + (estimate - previous).clip(-_MAX_STEP, _MAX_STEP)
        if (constraints := self._monotonic_cst) is not None:
            for index, weights in enumerate(hessian[: self._n_targets]):
                values[index] = enforce_monotonicity(
                    self._structure, values[index], weights, constraints
                )
        for index in range(len(values) - self._n_constant_outputs, len(values)):
            values[index] = np.average(values[index], weights=hessian[index] + _MIN_WEIGHT)
        return self.build_tree(values - previous)

    def build_tree(self, values: Array) -> Tree:
        weights, n_splits = self._hessian + _MIN_WEIGHT, len(self._structure.splits)
        centered = values - np.average(values, axis=1, weights=weights, keepdims=True)
        gain = np.full(n_splits, (weights * centered**2).sum() / n_splits)
        return Tree(self._structure, values.T.copy(), self.bins.counts.clip(0), gain)


def compute_pass_fractions(
    budget: BudgetAllocation, n_features: int, bounds: DerivativeBounds
) -> Array:
    """Return the fraction of the budget for one feature's gradients in each pass."""
    growth = _PASS_GROWTH ** np.arange(budget.n_passes)
    gradient_fraction = budget.additive * (1 - _HESSIAN_FRACTION * bool(bounds.row_hessian))
    return gradient_fraction / n_features * growth / growth.sum()


def iterate_updates(
    mechanism: GaussianMechanism,
    functions: list[ShapeFunction],
    budget: BudgetAllocation,
    bounds: DerivativeBounds,
) -> Iterator[Tree]:
    """Update ``functions`` in place, and yield each change as a tree."""
    n_groups = min(len(functions), budget.additive_exchanges // budget.n_passes)
    hessian_fraction = budget.additive * _HESSIAN_FRACTION / (len(functions) * budget.n_passes)
    decay = float(np.interp(np.log10(budget.signal_to_noise_ratio), _LOG10_SNR_RANGE, _DECAY_RANGE))
    loss = mechanism.session.config.loss  # type: ignore[union-attr]
    output_damping = 1.0 if loss.n_outputs == loss.n_targets else _MULTI_OUTPUT_DAMPING
    # Scaling takes the largest Hessian of the log loss from a quarter to a half.
    hessian_bound = (bounds.row_hessian or 0) * (1 + bounds.scales_rows)
    gradient_bounds = bounds.row_gradient, bounds.unit_gradient
    for fraction in compute_pass_fractions(budget, len(functions), bounds):
        for group in (functions[first::n_groups] for first in range(n_groups)):
            columns = [(function.feature, function.bins.edges) for function in group]
            requests = [
                mechanism.create_request("gradient", *column, fraction, *gradient_bounds)
                for column in columns
            ]
            requests += [
                mechanism.create_request("hessian", *column, hessian_fraction, hessian_bound)
                for column in columns
                if bounds.row_hessian
            ]
            requests = [replace(item, scales_rows=bounds.scales_rows) for item in requests]
            totals = mechanism.release_totals(requests, stage="effects")
            for function, hessian in zip(group, totals[len(group) :], strict=False):
                function.update_hessian(*hessian)
            damping = min(1.0, _MAX_TOTAL_STEP / len(group)) * output_damping
            for function, gradient in zip(group, totals, strict=False):
                tree = function.update_values(*gradient, damping, decay)
                mechanism.session.trees += (tree,)
                yield tree


def fit_private_additive_model(job: TrainingJob) -> CalibratedModel:
    fit = initialize_private_fit(job)
    budget = fit.budget
    max_total = fit.n_units * fit.mechanism.rows_per_unit * fit.mechanism.weight_bound
    counts = private_statistics.learn_counts(fit.mechanism, fit.features, budget.counts, max_total)
    shapes = _create_shape_functions(fit, counts)
    chain = job.config.chain
    updates = iterate_updates(fit.mechanism, [*shapes.values()], budget, fit.bounds)
    is_stopped = train_chain(chain, updates, job.callbacks).is_stopped
    # The updates of one feature add up to a single tree.
    chain = chain.append_trees([shape.build_tree(shape.values) for shape in shapes.values()])
    job.session.config = replace(job.config, chain=chain)

    edges, category_orders = {}, {}
    for index, shape in shapes.items():
        if shape.bins.is_categorical:
            codes = np.arange(len(job.config.schema.columns[index].levels) + 1.0)
            encoding = chain.encodings[shape.feature - chain.n_columns]
            assert isinstance(encoding, CategoryEncoding)
            codes = np.argsort(encoding.encode_values(codes))
            category_orders[index] = codes[_sort_bins_by_value(shape)]
        else:
            min_weight = _MIN_TREE_BIN_STDDEVS * float(np.sqrt(counts[index].variance.max()))
            edges[index] = counts[index].merge_bins(min_weight, budget.tree_bins).edges
    max_depth = min(resolve_tree_params(job).max_depth, budget.depth)
    job = replace(job, settings=replace(job.settings, pipelined=True, max_depth=max_depth))
    fit = replace(fit, job=job)
    n_trees = min(
        budget.n_trees, replace_auto(job.settings.n_estimators, job.limit_trees(budget.n_trees))
    )
    iterations = range(len(chain.trees), len(chain.trees) + n_trees * (not is_stopped))
    chain = train_private_trees(fit, edges, category_orders, {}, iterations, budget.trees or 1.0)
    return fit.finish_model(chain)


def _create_shape_functions(
    fit: PrivateFit, counts: dict[int, NoisyCounts]
) -> dict[int, ShapeFunction]:
    job, loss = fit.job, fit.job.loss
    last_fraction = compute_pass_fractions(fit.budget, len(counts), fit.bounds)[-1]
    bound = fit.bounds.unit_gradient * fit.mechanism.weight_bound
    noise_stddev = fit.accountant.compute_noise_stddev(bound, last_fraction)
    hessian, signal = np.ones(loss.n_outputs), _REGRESSION_SIGNAL
    if loss.is_classification:
        baseline = job.config.chain.baseline_prediction[:, None]
        hessian = loss.derivatives(np.zeros(1, np.float32), baseline)[1][:, 0].astype(float)
        signal = _CLASSIFICATION_SIGNAL
        if fit.bounds.scales_rows:
            hessian /= expit(np.abs(baseline[0]))
    elif loss.is_censored:
        hessian = np.array(_CENSORED_HESSIANS)
    ratio = _RELATIVE_NOISE_FACTOR * noise_stddev / max(fit.total_weight, noise_stddev)
    min_weight = noise_stddev / signal * (_BIN_SIGNAL_TO_NOISE_RATIO + ratio)
    min_weight = min(min_weight, fit.total_weight / _MIN_SHAPE_BINS)

    bins, category_orders = {}, {}
    for index, histogram in counts.items():
        if histogram.is_categorical:
            category_orders[index], bins[index] = histogram.select_top_categories(_MAX_SHAPE_BINS)
        else:
            bins[index] = histogram.merge_bins(min_weight, _MAX_SHAPE_BINS)
    job.session.config, derived = private_statistics.add_rank_features(job.config, category_orders)
    monotonic_cst = resolve_tree_params(job).monotonic_cst
    return {
        index: ShapeFunction(derived.get(index, index), column_bins, hessian, monotonic_cst, loss)
        for index, column_bins in bins.items()
    }


def _sort_bins_by_value(shape: ShapeFunction) -> Array:
    """Return the bin indices of a categorical feature, in the order of the function's values."""
    counts = shape.bins.counts[:-1].clip(1)
    sums = shape.values[:, :-1] * counts
    return np.argsort(rank_categories(0, sums, counts, np.ones(len(counts), bool))[0].lookup_table)
