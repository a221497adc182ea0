"""Determine the bins, categories and baseline of a non-private fit from aggregated statistics."""

from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array, weighted_quantile
from sgbt.boosting.balancing import needs_balancing
from sgbt.data.durations import check_censoring
from sgbt.data.table import Column
from sgbt.federated import fixed_point
from sgbt.federated.messages import (
    CategoryStatisticsRequest,
    SupportRule,
    TargetStatisticsRequest,
)
from sgbt.federated.options import Feature
from sgbt.federated.server import distributions, features
from sgbt.federated.server.categories import learn_categories
from sgbt.federated.server.distributions import Distribution
from sgbt.federated.server.features import ThresholdRule
from sgbt.federated.server.job import TrainingJob
from sgbt.federated.server.session import SubProtocol
from sgbt.federated.server.sparse import find_sparse_columns
from sgbt.losses import Loss
from sgbt.preprocessing.binning import MAX_BINS, FeatureBins
from sgbt.preprocessing.categorical_encoding import register_encoding
from sgbt.uncertainty.target_map import NEAR_ZERO

# Fewer clients are assumed to be institutions, which may have categories and leaves of their own.
MANY_CLIENTS = 20
# Most losses need only the target's range and centre, but robust ones start from its quantiles.
_TARGET_BINS, _ROBUST_TARGET_BINS = 16, 256
# In squared widths of the target's range. This keeps a constant target's scale positive.
_MIN_TARGET_VARIANCE = 1e-12
_STANDARD_POINTS = np.sqrt(1.5) * np.array([-1, 0, 1])


@dataclass(frozen=True, slots=True)
class InitializationResult:
    threshold_rules: dict[int, ThresholdRule]
    total_weight: float
    dispersion: float = 1.0  # The variance of the standardised target.
    is_non_negative: tuple[bool, ...] = ()  # Whether each target cannot be below 0.
    n_rows: int = 0  # Those of positive weight.
    # The sparse columns among which a `ColumnSelector` chooses.
    screened_columns: Array = field(default_factory=lambda: np.empty(0, np.intp))


def _choose_support_rule(job: TrainingJob) -> SupportRule:
    """Return the rule for these clients. Raise if the leaves' cohort is too small to satisfy it."""
    if (min_support := int(job.settings.min_samples_leaf)) == 1:
        return SupportRule()
    n_clients, n_rows = job.session.aggregator.n_clients, job.session.aggregator.n_rows
    limits_clients = MANY_CLIENTS <= n_clients < n_rows
    cohort_size = job.settings.compute_leaf_cohort_size(n_clients)
    expected_row_count = cohort_size * n_rows / n_clients
    is_too_small = expected_row_count < min_support or (limits_clients and cohort_size == 1)
    if cohort_size < n_clients and is_too_small:
        raise ValueError(
            f"min_samples_leaf={min_support} needs that many rows, of more than one client among "
            f"many, in each leaf, but the leaves' cohort has {cohort_size} of {n_clients} clients "
            f"and about {expected_row_count:.0f} rows. Raise cohort_size, lower "
            "leaf_nodes_reduction_factor, or set min_samples_leaf=1."
        )
    max_per_client = min_support // 2 if limits_clients else None
    return SupportRule(min_support=min_support, max_per_client=max_per_client)


def _learn_column(
    index: int, feature: Feature, column: Column, max_bins: int, rule: SupportRule
) -> SubProtocol[Any]:
    """Return the common categories of a categorical column, or the distribution of another."""
    if column.kind == "category":
        if feature.n_questions is not None:
            raise ValueError(f"Feature {feature.column!r} has n_questions, but is categorical.")
        if feature.categories is not None and not rule.is_active:
            return feature.create_column().levels
        return (yield from learn_categories(index, rule))
    if feature.n_questions is not None and feature.numeric_bounds is not None:
        return (yield from distributions.learn_missing_values(index, rule))
    return (yield from distributions.learn_distribution(index, max_bins, rule))


def _check_total_weight(total_weight: float) -> None:
    if not 0 < total_weight <= fixed_point.MAX_TOTAL_WEIGHT:
        raise ValueError(
            f"The rows' weights add up to {total_weight:g}, and the limit for federated training "
            f"is {fixed_point.MAX_TOTAL_WEIGHT:g}. Scale the weights down."
        )


def _check_target(loss: Loss, target: Distribution) -> None:
    """Clients load their rows before they receive the loss, so its domain is checked here."""
    if loss.is_censored:
        check_censoring(bool(target.lower.any()), bool(target.lower[-1] > 0))
    elif not loss.admits(target.lower[:1]).all():
        sign = "negative values" if target.lower[0] < 0 else "zero"
        raise ValueError(f"y holds {sign}, for which the loss {loss} is not defined.")


def _request_target_statistics(
    job: TrainingJob, index: int, target: Distribution
) -> TargetStatisticsRequest:
    target_range, center = (0.0, 0.0), 0.0
    if not job.loss.is_classification:
        _check_target(job.loss, target)
        target_range = float(target.lower[0]), float(target.upper[-1])
        center = float(weighted_quantile(target.lower, target.weight, 0.5))
    return TargetStatisticsRequest(
        n_classes=len(job.schema.classes),
        target=index,
        target_range=target_range,
        center=center,
        # The largest scale at which every total is exact in float64.
        scale=2.0 ** (fixed_point.MANTISSA_BITS - np.ceil(np.log2(target.weight.sum() + 1))),
    )


def _learn_baseline(
    job: TrainingJob,
    targets: list[Distribution],
    requests: list[TargetStatisticsRequest],
    totals: list[Array],
) -> InitializationResult:
    """Put the initial chain and the class weights in the config."""
    loss, total_weight = job.loss, float(targets[0].weight.sum())
    summaries, stddevs, class_weights = [], [], None
    if loss.is_classification:
        class_totals = totals[0] / requests[0].scale
        if (class_weights := job.compute_class_weights(class_totals)) is not None:
            class_totals = class_totals * class_weights
        _check_total_weight(total_weight := float(class_totals.sum()))
        summaries.append((np.arange(len(class_totals)), class_totals))
    else:
        for target, request, moments in zip(targets, requests, totals, strict=False):
            mean = moments[1] / moments[0]
            variance = max(moments[2] / moments[0] - mean**2, _MIN_TARGET_VARIANCE)
            stddevs.append(request.width * variance**0.5)
            # Three points of equal weight have these moments. A single range holds no quantiles.
            points = request.center + request.width * mean + stddevs[-1] * _STANDARD_POINTS
            has_quantiles = loss.is_censored or (loss.is_robust and len(target.lower) > 1)
            summaries.append(
                (target.lower, target.weight) if has_quantiles else (points, np.ones(3))
            )
    chain = job.create_initial_chain(summaries)
    max_row_value = fixed_point.compute_max_row_value(total_weight)
    job.session.config = replace(
        job.config, chain=chain, class_weights=class_weights, max_row_value=max_row_value
    )
    is_noisy = needs_balancing(loss)
    dispersion = np.mean(np.divide(stddevs, chain.scaling.spread) ** 2) if is_noisy else 1.0
    is_non_negative = tuple(
        bool(0 <= target.lower[0] <= NEAR_ZERO * request.center and not job.config.offset.terms)
        for target, request in zip(targets, requests, strict=True)
    )
    return InitializationResult({}, total_weight, float(dispersion), is_non_negative)


def _learn_encodings(
    job: TrainingJob,
    common_levels: dict[int, tuple[str, ...]],
    max_bins: int,
    dropout: Container[int],
) -> dict[int, FeatureBins]:
    """Add rank features to the config's chain, from the gradients at the baseline. Return bins."""
    config, loss = job.config, job.loss
    requests = [
        CategoryStatisticsRequest(
            column=index,
            codes=np.array(
                [config.schema.columns[index].codes[level] for level in levels], np.intp
            ),
            n_outputs=loss.n_outputs - loss.n_constant_outputs,
        )
        for index, levels in common_levels.items()
    ]
    chain, encodings, bins = config.chain, list(config.chain.encodings), {}
    job.session.config = replace(
        config, chain=replace(chain, trees=(), shrinkage_factors=np.empty(0))
    )
    for request, total in zip(
        requests, job.session.run_round(requests) if requests else [], strict=True
    ):
        index = request.column
        sums = np.zeros((request.n_outputs + 2, len(config.schema.columns[index].levels) + 1))
        sums[:, [0, *request.codes]] = total.reshape(len(sums), -1) / fixed_point.FIXED_POINT_SCALE
        for encoding, item in features.encode_categories(index, sums, max_bins, index in dropout):
            bins[chain.n_columns + register_encoding(encodings, encoding)] = item
    job.session.config = replace(config, chain=replace(chain, encodings=tuple(encodings)))
    return bins


def initialize_training(job: TrainingJob) -> InitializationResult:
    """Learn the bins, categories and baseline from the clients, and set the session's config."""
    session, schema, settings, loss = job.session, job.schema, job.settings, job.loss
    rule = _choose_support_rule(job)
    session.config = job.create_empty_config(schema.columns, max_row_value=1.0, support_rule=rule)
    if (offset := job.config.offset).terms and job.initial_model is None:
        # The target's summaries depend on the centred offset, so this comes first.
        distribution_by_column = session.run_subprotocols(
            {i: distributions.learn_distribution(i, _TARGET_BINS, rule) for i in offset.columns}
        )
        offset = offset.fit_center(loss, lambda i: distribution_by_column[i].get_midpoints())
        session.config = replace(job.config, offset=offset)
    sparse_columns, screened_columns = find_sparse_columns(job, rule)
    excluded = {*offset.columns, *sparse_columns.tolist()}
    used_features = features.index_features(settings.features, schema, excluded)
    max_bins = MAX_BINS - 1 if settings.max_bins == "auto" else settings.max_bins
    subprotocols: dict[Any, SubProtocol[Any]] = {
        index: _learn_column(index, feature, schema.columns[index], max_bins, rule)
        for index, feature in used_features.items()
        if schema.columns[index].kind != "empty"
    }
    n_bins = _ROBUST_TARGET_BINS if loss.is_robust or loss.is_censored else _TARGET_BINS
    target_keys = [(index,) for index in range(loss.n_targets * (not loss.is_classification))]
    subprotocols |= {
        key: distributions.learn_distribution(None, n_bins, rule, *key) for key in target_keys
    }
    summaries = session.run_subprotocols(subprotocols | {None: distributions.learn_total_weight()})
    all_rows = summaries.pop(None)
    targets, n_rows = (
        [summaries.pop(key) for key in target_keys] or [all_rows],
        int(all_rows.support[0]),
    )
    _check_total_weight(float(all_rows.weight[0]))

    columns, common_levels = list(schema.columns), {}
    for index, feature in used_features.items():
        if columns[index].kind == "category":
            # A declared or inherited category can be rare too, and then gets no sums of its own.
            common_levels[index] = summaries.pop(index)
            columns[index] = Column(
                "category", feature.create_column().levels or common_levels[index]
            )
    schema = replace(schema, columns=features.merge_columns(columns, job.initial_model))
    if not rule.is_active:
        common_levels = {index: schema.columns[index].levels for index in common_levels}

    bins, threshold_rules, bin_requests = {}, {}, {}
    for index, distribution in summaries.items():
        bins[index], threshold_rule = features.bin_numeric_feature(
            used_features[index], distribution, max_bins, rule.min_support
        )
        if threshold_rule is not None:
            threshold_rules[index] = threshold_rule
        elif rule.max_per_client is not None:
            # A client's rows can span several ranges, so their summed support overstates a bin's.
            bin_requests[index] = distributions.request_bin_support(index, bins[index], rule)

    dropout = features.choose_category_dropout(common_levels, n_rows)
    fraction = 0.0 if job.validation_session else settings.choose_validation_fraction(n_rows)
    if job.initial_model is not None:
        # The rows that a smaller fraction holds out are among those that a larger one does.
        fraction = min(fraction, job.initial_validation_fraction)
    session.config = replace(
        job.config,
        schema=schema,
        validation_fraction=fraction,
        # A sample by content alone would take all equal rows or none.
        indexes_duplicates=bool(fraction or (dropout and features.is_discrete_table(bins))),
    )
    requests = [_request_target_statistics(job, *item) for item in enumerate(targets)]
    totals = session.run_round([*requests, *bin_requests.values()])
    for (index, request), total in zip(bin_requests.items(), totals[len(requests) :], strict=True):
        support = request.unpack_total(total).support
        bins[index] = distributions.merge_unsupported_bins(bins[index], support, rule.min_support)
    result = _learn_baseline(job, targets, requests, totals)
    bins = features.drop_constant_features(
        bins | _learn_encodings(job, common_levels, max_bins, dropout)
    )
    session.config = replace(
        job.config,
        features=tuple(bins),
        bins=tuple(bins.values()),
        category_dropout=tuple(dropout.items()),
    )
    return replace(
        result, threshold_rules=threshold_rules, n_rows=n_rows, screened_columns=screened_columns
    )
