"""Greedy trees without differential privacy. The private algorithms reuse their training loop."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from sgbt._utils.parallel import ThreadPool
from sgbt.backends.base import SearchSampling
from sgbt.boosting.balancing import needs_balancing
from sgbt.boosting.callbacks import EarlyStopping
from sgbt.boosting.settings import N_SEARCHED_OUTPUTS, ChainHyperparameters, replace_auto
from sgbt.boosting.trainer import BoostingParams, grow_trees, train_chain
from sgbt.federated.server.backend import FederatedBackend, RoundSchedule
from sgbt.federated.server.balancing import balance_exactly
from sgbt.federated.server.calibration import calibrate_model
from sgbt.federated.server.initialization import InitializationResult, initialize_training
from sgbt.federated.server.job import DEFAULT_MAX_DEPTH, TrainingJob
from sgbt.federated.server.quantile_shift import shift_to_level
from sgbt.federated.server.sparse import ColumnSelector
from sgbt.federated.server.validation import ValidationScorer
from sgbt.federated.settings import DEFAULT_N_ESTIMATORS
from sgbt.model.ensemble import Chain
from sgbt.tree.grower import TreeParams, check_histogram_size
from sgbt.tree.leaf_values import Regularization
from sgbt.tree.structure import Tree
from sgbt.uncertainty.calibration import CalibratedModel

_HYPERPARAMETERS = ChainHyperparameters(
    max_depth=DEFAULT_MAX_DEPTH, symmetric=False, random_strength=0.0
)
# Early stopping ends most fits well before this.
_MAX_STOPPED_ITERATIONS = 400
# Entries per level. With the counts and copies of an exchange, this takes about 1.5 GB.
MAX_MESSAGE_HISTOGRAM_SIZE = 2**26
# Such a fit cannot overfit for long, so it takes larger steps, and varies its trees' features.
_MIN_STOPPED_LEARNING_RATE, _STOPPED_MAX_FEATURES, _MIN_SAMPLED_FEATURES = 0.06, 0.5, 3
# The default fit has a fixed length, so small data needs small steps and large data more l2.
_LEARNING_RATE_AT_30000_ROWS, _LEARNING_RATE_SIZE_EXPONENT = 0.1, 0.35
_LEARNING_RATE_RANGE = (0.025, 0.2)
_ROWS_PER_L2, _L2_RANGE = 500, (1.0, 10.0)
# The classes share each tree, so steps grow with the root of their number, up to this.
_MAX_COUNTED_CLASSES = 9
# Larger steps overshoot, however short the fit.
_MAX_SHORT_FIT_LEARNING_RATE = 0.5
# A short fit makes up for its fewer trees with larger steps.
_LENGTH_EXPONENT = 0.5


def resolve_tree_params(job: TrainingJob, default_l2: float = 1.0) -> TreeParams:
    schema, defaults = job.config.schema, replace(_HYPERPARAMETERS, l2=default_l2)
    if job.settings.is_default_method and _stops_early(job):
        fraction = max(_STOPPED_MAX_FEATURES, _MIN_SAMPLED_FEATURES / len(job.config.features))
        defaults = replace(defaults, max_features=min(fraction, 1.0))
    params = job.settings.resolve_tree_params(defaults, schema.names, schema.columns, job.loss)
    return params.extend_constraints(job.config.chain.feature_columns)


def _choose_learning_rate(
    total_weight: float, n_classes: int, n_iterations: int, length_exponent: float
) -> float:
    rate = _LEARNING_RATE_AT_30000_ROWS * (total_weight / 30_000) ** _LEARNING_RATE_SIZE_EXPONENT
    rate = float(np.clip(rate, *_LEARNING_RATE_RANGE)) * min(n_classes, _MAX_COUNTED_CLASSES) ** 0.5
    factor = max(1.0, DEFAULT_N_ESTIMATORS / max(n_iterations, 1)) ** length_exponent
    return min(max(_MAX_SHORT_FIT_LEARNING_RATE, rate), rate * factor)


def resolve_boosting_params(
    job: TrainingJob, initialization: InitializationResult, n_trees: int, length_exponent: float
) -> BoostingParams:
    """With 1 / k of the default iterations, the learning rate is k ** length_exponent as large."""
    settings, n_outputs = job.settings, job.loss.n_outputs
    total_weight = initialization.total_weight
    # Many classes have small Hessians, short fits cannot overfit, and pfl's l2 is 1.
    l2 = 1.0
    is_short = (
        settings.pipelined and n_trees < DEFAULT_N_ESTIMATORS
    ) or settings.epsilon is not None
    if n_outputs == job.loss.n_targets and not (initialization.threshold_rules or is_short):
        l2 = float(np.clip(total_weight / _ROWS_PER_L2, *_L2_RANGE))
    # A noisy target under a log link needs that many times the rows for the same precision.
    l2 *= min(max(initialization.dispersion, 1.0), total_weight)
    search_params = tree_params = resolve_tree_params(job, l2)
    if not job.config.is_second_order:
        # Without Hessians this ranks splits by the sum of squared gradients, and always splits.
        search_params = replace(
            tree_params,
            regularization=Regularization(l2=1.0),
            min_split_gain=-np.inf,
            constrains_search=False,
        )
    n_classes = n_outputs if job.loss.is_classification else 1
    learning_rate = _choose_learning_rate(total_weight, n_classes, n_trees, length_exponent)
    learning_rate = max(learning_rate, _MIN_STOPPED_LEARNING_RATE * _stops_early(job))
    return BoostingParams(
        learning_rate=replace_auto(settings.learning_rate, learning_rate),
        tree_params=search_params,
        leaf_regularization=tree_params.regularization,
        streams=job.streams,
        n_targets=job.loss.n_targets,
        n_constant_outputs=job.loss.n_constant_outputs,
        alpha=(settings.alpha or 0.0) * job.config.is_second_order,
        n_concurrent_trees=tree_params.max_depth + 1 if settings.pipelined else 1,
    )


def _stops_early(job: TrainingJob) -> bool:
    if job.validation_session is not None:
        return bool(job.settings.early_stopping)
    has_scores = job.config.validation_fraction > 0 and job.settings.epsilon is None
    return has_scores and job.settings.stops_on_held_out_rows


def _check_message_size(
    job: TrainingJob, params: TreeParams, sampling: SearchSampling, n_rows: float
) -> None:
    n_channels, n_bins = 2 * sampling.count_outputs(job.loss), job.config.layout.n_total_bins
    n_nodes = n_rows / job.config.support_rule.min_support
    check_histogram_size(params, n_bins, n_channels, n_nodes, MAX_MESSAGE_HISTOGRAM_SIZE)


def train_federated_chain(
    job: TrainingJob,
    initialization: InitializationResult,
    schedule: RoundSchedule,
    params: BoostingParams,
    iterations: range,
) -> Chain:
    """Return the chain of ``job.config`` with a tree for each of ``iterations``."""
    settings, config = job.settings, job.config
    job.session.trees = ()
    job.session.config = config = replace(
        config, chain=config.chain.record_missing_values(config.layout.bins)
    )
    # Smoothing by alpha needs every output's sums from the parent's round.
    samples_outputs = settings.subsample == "auto" and not params.alpha
    n_outputs = N_SEARCHED_OUTPUTS if samples_outputs else None
    row_fraction = replace_auto(settings.subsample, 1.0)
    sampling = SearchSampling(row_fraction=row_fraction, n_outputs=n_outputs)
    scorer = ValidationScorer(job) if job.validation_session or _stops_early(job) else None
    selector = ColumnSelector(job, initialization.screened_columns)

    def iterate_trees() -> Iterator[Tree]:
        for block in selector.iterate_blocks(iterations):
            _check_message_size(job, params.tree_params, sampling, initialization.total_weight)
            backend = FederatedBackend(
                job, initialization.threshold_rules, schedule, sampling, scorer
            )
            yield from (tree for [tree] in grow_trees(backend, params, block, ThreadPool()))

    chain = train_chain(
        config.chain,
        iterate_trees(),
        job.callbacks,
        collect_scores=scorer.collect_scores if scorer else lambda is_final: {},
        early_stopping=EarlyStopping(settings.n_iter_no_change) if _stops_early(job) else None,
    ).chain
    return chain.record_missing_values(selector.bins)


def fit_standard_model(job: TrainingJob) -> CalibratedModel:
    initialization = initialize_training(job)
    iterations = job.get_iterations(
        _MAX_STOPPED_ITERATIONS if _stops_early(job) else DEFAULT_N_ESTIMATORS
    )
    params = resolve_boosting_params(job, initialization, iterations.stop, _LENGTH_EXPONENT)
    chain = train_federated_chain(job, initialization, RoundSchedule(job), params, iterations)
    model = job.create_model(chain)
    model = balance_exactly(job.session, model) if needs_balancing(job.loss) else model
    model = shift_to_level(job, model, initialization.n_rows)
    return calibrate_model(
        job,
        model,
        initialization.total_weight,
        initialization.n_rows,
        initialization.is_non_negative,
    )
