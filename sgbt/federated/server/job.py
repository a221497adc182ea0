"""The input of a federated algorithm."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array
from sgbt._utils.random import RandomStreams
from sgbt.boosting.callbacks import IterationCallback
from sgbt.boosting.initialization import initialize_chain
from sgbt.boosting.settings import replace_auto
from sgbt.boosting.trainer import get_remaining_iterations
from sgbt.data.offsets import Offset
from sgbt.data.table import Column
from sgbt.data.validation import compute_class_weights
from sgbt.federated.messages import NO_BINS, DatasetSchema, TrainingConfig
from sgbt.federated.server.session import ServerSession
from sgbt.federated.settings import DEFAULT_N_ESTIMATORS, FederatedSettings
from sgbt.losses import Loss
from sgbt.losses.multi_target import get_target_loss, stack_scalings
from sgbt.model.ensemble import Chain, Model

DEFAULT_MAX_DEPTH = 6
# For connecting and checking the sites, and for the last score, calibration and delivery.
_RESERVED_EXCHANGES = 13


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """An algorithm is a function from a job to a `CalibratedModel`."""

    session: ServerSession
    validation_session: ServerSession | None
    schema: DatasetSchema
    settings: FederatedSettings
    loss: Loss
    streams: RandomStreams
    initial_model: Model | None
    initial_validation_fraction: float  # That of the fit that gave ``initial_model``.
    callbacks: Sequence[IterationCallback]

    @property
    def config(self) -> TrainingConfig:
        assert self.session.config is not None
        return self.session.config

    def get_iterations(self, default_count: int = DEFAULT_N_ESTIMATORS) -> range:
        """Return the indices of the trees that ``n_estimators`` adds to the initial model."""
        first = 0 if self.initial_model is None else self.initial_model.n_iterations
        end = replace_auto(self.settings.n_estimators, first + self.limit_trees(default_count))
        return get_remaining_iterations(first, end)

    def limit_trees(self, n_trees: int) -> int:
        """Return how many of ``n_trees`` a default fit can grow in the remaining exchanges."""
        settings = self.settings
        if settings.max_exchanges is None:
            return n_trees
        depth = replace_auto(settings.max_depth, DEFAULT_MAX_DEPTH)
        n_remaining = settings.max_exchanges - len(self.session.history) - _RESERVED_EXCHANGES
        n_possible = n_remaining - depth if settings.pipelined else n_remaining // (depth + 1)
        return min(n_trees, max(n_possible, 1))

    def resolve_offset(self, columns: Sequence[Column]) -> Offset:
        return self.settings.resolve_offset(
            self.schema.names, columns, self.loss, self.initial_model
        )

    def create_empty_config(self, columns: Sequence[Column], **fields: Any) -> TrainingConfig:
        """Return the config for the requests that precede any model or bins."""
        loss = get_target_loss(self.loss)
        scaling = stack_scalings([loss.scaling(1.0, 1.0)] * self.loss.n_targets)
        baseline = np.zeros(self.loss.n_outputs)
        ranges = self.settings.target.get_ranges(self.loss.n_targets)
        return TrainingConfig(
            schema=replace(self.schema, columns=tuple(columns)),
            loss=self.loss,
            chain=Chain(n_columns=len(columns), scaling=scaling, baseline_prediction=baseline),
            **NO_BINS,
            # Bounds on a censored duration only locate it.
            target_ranges=() if self.loss.is_censored else ranges,
            offset=self.resolve_offset(columns),
            report=self.settings.report,
            **fields,
        )

    def compute_class_weights(self, class_totals: Array) -> Array | None:
        classes = np.array(self.schema.classes)
        return compute_class_weights(self.settings.target.class_weight, classes, class_totals)

    def create_initial_chain(self, summaries: Sequence[tuple[Array, Array]]) -> Chain:
        """Return the chain to add trees to, given values and weights for each target."""
        if self.initial_model is not None:
            [chain] = self.initial_model.chains
            return replace(chain, scaling=self.loss.remove_calibration(chain.scaling))
        base_prediction, center = self.settings.base_prediction, self.config.offset.center
        n_columns = len(self.schema.columns)
        return initialize_chain(self.loss, n_columns, summaries, base_prediction, center)

    def create_model(self, chain: Chain) -> Model:
        return replace(self.config.create_model(), chains=(chain,), seed=self.streams.seed)
