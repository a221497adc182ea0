"""Fit the chains of an SGLB estimator, each on its own fold, and calibrate their mean.

Chains that differ in depth and growth policy make different errors, which averaging removes, so no
single tree shape has to suit the data.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, starmap
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from sgbt._utils.arrays import Array, find_run_starts
from sgbt._utils.random import RandomStreams, StreamId
from sgbt.boosting.balancing import balance_model, needs_balancing, sum_predictions
from sgbt.boosting.callbacks import ProgressReporter
from sgbt.boosting.chain import fit_chains, split_into_batches
from sgbt.boosting.derived_features import DerivedFeatures, propose_features
from sgbt.boosting.jobs import ChainJob, FittedChain
from sgbt.boosting.settings import (
    Auto,
    BoostingSettings,
    ChainSettings,
    DataSize,
    replace_auto,
)
from sgbt.data.dataset import Dataset
from sgbt.data.input_data import get_column_index
from sgbt.data.offsets import Offset
from sgbt.data.table import Column
from sgbt.losses import Loss
from sgbt.model.ensemble import Chain, Model
from sgbt.uncertainty import defaults
from sgbt.uncertainty.calibration import CalibratedModel, Calibration
from sgbt.uncertainty.conformal import ConformalModel
from sgbt.uncertainty.cross_validation import (
    Folds,
    Split,
    are_forward_splits,
    collect_out_of_fold_predictions,
    plan_folds,
    wrap_validation_predictions,
)
from sgbt.uncertainty.novelty import fit_novelty
from sgbt.uncertainty.probabilities import calibrate_stages
from sgbt.uncertainty.selection import HeldOutComparison, choose_style_weight, stack_raws
from sgbt.uncertainty.shift_experiments import (
    find_time_column,
    run_experiments,
    select_short_horizons,
)

# Each of several chains predicts with the average of about its last tenth of states.
_AVERAGING_FRACTION = 0.1


class _Plan(NamedTuple):
    data: Dataset
    validation: Dataset | None
    folds: Folds
    jobs: list[ChainJob]
    time_column: int | None
    is_paired: bool  # Whether the second half of the chains holds out what the first does.
    is_forward: bool  # As in `are_forward_splits`.
    is_unseen: bool  # Whether no initial model has trained on the held-out rows.


class RemoteRows(Protocol):
    """Training rows in other processes. The trainer then has only a sample of them."""

    size: DataSize
    fold_digest: str  # As in `Folds`.

    def fit_chain(self, job: ChainJob) -> FittedChain:
        """Fit ``job`` on all rows, in place of its sample."""

    def sum_predictions(self, model: Model) -> Array: ...


@dataclass(frozen=True, kw_only=True)
class SGLBSettings(BoostingSettings):
    """The parameters of an SGLB estimator, under the same names."""

    langevin: bool
    diffusion_temperature: float | Literal["auto", "posterior"]
    model_shrink_rate: float | Auto
    model_shrink_mode: str
    posterior_sampling: bool
    n_chains: int | Auto
    time_feature: Any
    calibration_features: Any
    derived_features: bool
    warm_start: bool
    n_jobs: int | None

    @property
    def holds_out_rows(self) -> bool:
        return self.n_chains != 1 or bool(self.early_stopping)

    @property
    def refits_leaves(self) -> bool:
        """A fit of a given length, or one to be continued, must be a prefix of a longer one."""
        return self.n_estimators == "auto" and bool(self.early_stopping) and not self.warm_start


def _find_styles(jobs: list[ChainJob]) -> list[slice]:
    """Return the runs of ``jobs`` that share their tree parameters."""
    starts = find_run_starts(np.array([id(job.settings.tree_params) for job in jobs]))
    return list(starmap(slice, pairwise([*starts.tolist(), len(jobs)])))


def _split_styles(jobs: list[ChainJob]) -> list[Sequence[ChainJob]]:
    return [batch for style in _find_styles(jobs) for batch in split_into_batches(jobs[style])]


@dataclass(frozen=True, kw_only=True)
class EnsembleTrainer:
    """One fit. The initial model and calibration are those that a warm start continues."""

    settings: SGLBSettings
    names: tuple[str, ...]
    columns: tuple[Column, ...]
    loss: Loss
    offset: Offset
    # Returns a function that scores raw predictions for the given rows, as ``scoring`` specifies.
    create_scorer: Callable[[Dataset], Callable[[Array], float]] | None
    class_weights: Array | None
    seed: int
    initial_model: Model | None
    initial_calibration: Calibration | None
    progress: ProgressReporter
    remote: RemoteRows | None = None

    def fit_ensemble(
        self, data: Dataset, validation: Dataset | None, splits: list[Split] | None
    ) -> dict[str, Any]:
        """Return the estimator's fitted attributes.

        The chains hold out ``validation``, or else the rows of ``splits``, or else random folds.
        """
        fields = self._resolve_calibration_fields()
        plan = self._plan_fit(data, validation, splits)
        fitted, final = self._fit_chains(plan)
        model, raws = self._combine_chains(plan, fitted, final)
        calibration = Calibration(
            novelty=fit_novelty(model, plan.folds.distinct),
            # The final chains of forward splits have trained on the held-out rows.
            fold_digest=plan.folds.digest if plan.is_unseen and not plan.is_forward else "",
            **fields,
        )
        calibrated = self._calibrate_model(model, calibration, plan, raws)
        model, calibration = calibrated.model, calibrated.calibration
        if refitted := [item.refitted for item in final if item.refitted]:
            # The calibration stays that of chains that had not seen their held-out rows.
            pairs = zip(model.chains, refitted, strict=True)
            model = replace(model, chains=tuple(replace(a, trees=b.trees) for a, b in pairs))
            model = self._balance_model(model, plan.data)
            calibration = replace(calibration, fold_digest=self._hash_refitted_fit(plan.folds))
        history = [
            {"chain": index} | record
            for index, result in enumerate(fitted)
            for record in result.history
        ]
        return {"model_": model, "calibration_": calibration, "history_": history}

    def _hash_refitted_fit(self, folds: Folds) -> str:
        """Return the digest of a fit with refitted leaves, which equal parameters can repeat."""
        parameters = replace(self.settings, n_estimators="auto", n_jobs=None, warm_start=False)
        return hashlib.sha256(f"{folds.digest} {parameters}".encode()).hexdigest()

    def _plan_fit(
        self, data: Dataset, validation: Dataset | None, splits: list[Split] | None
    ) -> _Plan:
        settings, n_chains = self.settings, self._count_chains(len(data.y), splits)
        features = self.offset.hide_columns(self.columns)
        time_column = find_time_column(settings.time_feature, data, self.names, features)
        # The two styles hold out the same rows if they can, so that these can weigh them.
        is_paired = splits is None and n_chains % 2 == 0 and (n_chains > 2 or bool(validation))
        n_folds = n_chains // (1 + is_paired)
        folds = Folds([], data.groups, data, self.remote.fold_digest if self.remote else "")
        if validation is None and settings.holds_out_rows and not self.remote:
            streams = RandomStreams(self.seed)
            folds = plan_folds(data, self.columns, data.groups, splits, n_folds, streams)
            data = replace(data, groups=folds.group)
        parts: list[tuple[Dataset, Dataset | None]] = [
            (data.take_rows(train), data.take_rows(test)) for train, test in folds.splits
        ]
        jobs = self._create_jobs((parts or [(data, validation)] * n_folds) * (1 + is_paired))
        is_forward = splits is not None and are_forward_splits(splits, data, time_column)
        initial_digest = self.initial_calibration.fold_digest if self.initial_calibration else ""
        # Refitted leaves have seen the held-out rows, so a warm start repeats their iterations.
        is_new = not self.initial_model or initial_digest == self._hash_refitted_fit(folds)
        if is_new:
            refits = bool(parts) and splits is None and n_chains > 1 and settings.refits_leaves
            jobs = [replace(job, initial_chain=None, refits_leaves=refits) for job in jobs]
        # On other folds, a warm start's held-out rows may be ones that it has trained on.
        is_unseen = is_forward or is_new or folds.digest in ("", initial_digest)
        return _Plan(data, validation, folds, jobs, time_column, is_paired, is_forward, is_unseen)

    def _fit_chains(self, plan: _Plan) -> tuple[list[FittedChain], list[FittedChain]]:
        """Return the chains that held rows out, and those of the model."""
        jobs, distinct = plan.jobs, plan.folds.distinct
        if not plan.is_forward:
            fitted = self._refit_with_derived_features(jobs, self._run_jobs(jobs, distinct))[1]
            return fitted, fitted
        # These chains only choose the iterations and calibrate, so they start anew.
        batches = [[replace(job, initial_chain=None)] for job in jobs]
        fitted = list(fit_chains(batches, self.settings.n_jobs))
        jobs, fitted = self._refit_with_derived_features(jobs, fitted)
        return fitted, self._run_jobs(self._create_final_jobs(jobs, fitted, plan.data), distinct)

    def _combine_chains(
        self, plan: _Plan, fitted: list[FittedChain], final: list[FittedChain]
    ) -> tuple[Model, list[Array]]:
        """Return the model, and the raw predictions for each fold's held-out rows."""
        chains, raws = [item.chain for item in final], [item.held_out_raw for item in fitted]
        if plan.is_paired and plan.jobs[0].held_out is not None:
            # Without early stopping, a fit must equal the same stage of a longer one.
            weight = choose_style_weight(plan.jobs, fitted) if self.settings.early_stopping else 0.5
            n_folds = len(chains) // 2
            chains = [
                replace(chain, weight=weight if index < n_folds else 1 - weight)
                for index, chain in enumerate(chains)
            ]
            pairs = zip(raws[:n_folds], raws[n_folds:], strict=True)
            raws = [second + weight * (first - second) for first, second in pairs]
        model = self._balance_model(self._create_model(chains), plan.data)
        shift = np.subtract(model.chains[0].scaling.offset, final[0].chain.scaling.offset)
        return model, [raw + shift[:, None] for raw in raws]

    def _calibrate_model(
        self, model: Model, calibration: Calibration, plan: _Plan, raws: list[Array]
    ) -> CalibratedModel:
        settings, data, held = self.settings, plan.validation or plan.data, None
        indices = [held_out for _, held_out in plan.folds.splits]
        if plan.is_unseen and plan.validation is not None:
            indices = [np.arange(len(data.y))] * len(raws)
            held = wrap_validation_predictions(data, np.mean(raws, axis=0))
        elif plan.is_unseen and indices:
            if plan.is_forward and plan.time_column is not None:
                times = data.table.get_column(plan.time_column, data.rows)
                indices, raws = select_short_horizons(times, indices, raws)
            held = collect_out_of_fold_predictions(data, indices, raws, plan.folds.group)
        calibrated = CalibratedModel(model, calibration, settings.n_jobs)
        if held is None or self.loss.n_targets > 1:
            calibrated = calibrated.measure_outputs(data)
        if held is None:
            return calibrated
        # With n_chains=1 and the log loss, the result is exactly the best iteration's model.
        adjusts = not (settings.n_chains == 1 and self.loss.is_log_likelihood)
        if adjusts and self.loss.is_classification and not plan.is_forward:
            model = calibrate_stages(model, data, indices * (1 + plan.is_paired))
        split = plan.jobs[-1].training, plan.jobs[-1].held_out or data
        experiments = run_experiments(model, plan.data, plan.time_column, split, settings.n_jobs)
        return replace(calibrated, model=model).fit_out_of_fold(
            held, plan.data, experiments, adjusts
        )

    def _balance_model(self, model: Model, data: Dataset) -> Model:
        if not needs_balancing(self.loss):
            return model
        model = replace(model, stage_calibration=None)
        totals = self.remote.sum_predictions(model) if self.remote else sum_predictions(model, data)
        return balance_model(model, totals, data)

    def _fit_jobs(self, jobs: list[ChainJob], in_process: bool = False) -> Iterable[FittedChain]:
        if self.remote:
            return map(self.remote.fit_chain, jobs)
        return fit_chains(_split_styles(jobs), self.settings.n_jobs, in_process)

    def _refit_with_derived_features(
        self, jobs: list[ChainJob], fitted: list[FittedChain]
    ) -> tuple[list[ChainJob], list[FittedChain]]:
        """Return each style's jobs and chains, with derived features if those lower its loss."""
        if not self.settings.derived_features or self.initial_model or not jobs[0].held_out:
            return jobs, fitted
        candidates = [
            replace(
                job,
                derived_features=propose_features(
                    result.chain, job.training, job.columns, job.settings.tree_params.monotonic_cst
                ),
            )
            for job, result in zip(jobs, fitted, strict=True)
        ]
        refitted = list(self._fit_jobs(candidates))
        jobs, fitted = list(jobs), list(fitted)
        for style in _find_styles(jobs):
            comparison = HeldOutComparison(jobs[style], fitted[style])
            if comparison.select_prediction(
                [stack_raws(fitted[style]), stack_raws(refitted[style])]
            ):
                jobs[style], fitted[style] = candidates[style], refitted[style]
        return jobs, fitted

    def _resolve_calibration_fields(self) -> dict[str, Any]:
        """Return the fields of `Calibration` that follow from the parameters."""
        settings, names = self.settings, self.names
        listed = () if settings.calibration_features is None else settings.calibration_features
        indices = {
            get_column_index(item, names, len(self.columns), "calibration_features")
            for item in listed
        }
        constraints = dict(settings.list_monotonic_columns(names, self.columns, self.loss))
        if conflicts := sorted(indices & constraints.keys()):
            raise ValueError(
                f"Column {conflicts[0]} is in calibration_features and in monotonic_cst, but "
                "quantiles calibrated by its values cannot be monotone in it. Remove it from one."
            )
        return {
            "class_weights": self.class_weights,
            "conformal": ConformalModel(columns=tuple(sorted(indices))),
            "monotonic_cst": tuple(constraints.items()),
        }

    def _count_chains(self, n_rows: int, splits: list[Split] | None) -> int:
        n_chains = self.settings.n_chains
        if self.initial_model is not None:
            if n_chains not in ("auto", n_initial := len(self.initial_model.chains)):
                raise ValueError(
                    f"warm_start=True continues {n_initial} chains, but n_chains={n_chains}."
                )
            return n_initial
        n_rows = self.remote.size.n_rows if self.remote else n_rows
        default = len(splits) if splits else defaults.choose_chain_count(n_rows)
        return int(replace_auto(n_chains, default))

    def _create_model(self, chains: Sequence[Chain]) -> Model:
        return Model(
            columns=self.columns,
            loss=self.loss,
            chains=tuple(chains),
            seed=self.seed,
            offset=self.offset,
        )

    def _build_snapshot(
        self, data: Dataset, chain: Chain, history: list[dict[str, float]]
    ) -> dict[str, Any]:
        """Return all fitted attributes for ``chain`` alone, without held-out calibration."""
        model = self._create_model([chain])
        fields = self._resolve_calibration_fields()
        calibration = Calibration(novelty=fit_novelty(model, data), **fields)
        calibration = CalibratedModel(model, calibration, 1).measure_outputs(data).calibration
        return {"model_": model, "calibration_": calibration, "history_": list(history)}

    def _create_jobs(self, parts: Sequence[tuple[Dataset, Dataset | None]]) -> list[ChainJob]:
        """Return a job for each pair of training and held-out rows."""
        settings, initial = self.settings, self.initial_model
        n_chains, size = len(parts), max(training.get_weights().sum() for training, _ in parts)
        size = self.remote.size.total_weight if self.remote else size
        n_default = defaults.choose_iteration_count(size, n_chains) + (
            initial.n_iterations if initial else 0
        )
        n_iterations = replace_auto(settings.n_estimators, n_default)
        hyperparameters = defaults.choose_hyperparameters(size, n_chains == 1)
        if settings.min_samples_leaf > 1:
            # One small node would veto a split for a whole level of a symmetric tree.
            hyperparameters = [replace(item, symmetric=False) for item in hyperparameters]
        tree_params = [
            settings.resolve_tree_params(item, self.names, self.columns, self.loss)
            for item in hyperparameters
        ]
        return [
            ChainJob(
                columns=self.offset.hide_columns(self.columns),
                loss=self.loss,
                settings=ChainSettings(
                    n_iterations=n_iterations,
                    tree_params=tree_params[index * len(tree_params) // n_chains],
                    streams=RandomStreams(self.seed).spawn_streams(StreamId.CHAIN, index),
                    learning_rate=settings.learning_rate,
                    max_bins=settings.max_bins,
                    subsample=settings.subsample,
                    langevin=settings.langevin,
                    inverse_temperature=settings.diffusion_temperature,
                    shrink_rate=settings.model_shrink_rate,
                    shrink_decreases=settings.model_shrink_mode == "decreasing",
                    posterior_sampling=settings.posterior_sampling,
                    n_iter_no_change=settings.n_iter_no_change if settings.early_stopping else None,
                    averaging_fraction=_AVERAGING_FRACTION * (n_chains > 1),
                    min_samples_leaf=int(settings.min_samples_leaf),
                ),
                training=training,
                held_out=held_out,
                initial_chain=initial.chains[index] if initial else None,
                derived_features=DerivedFeatures.from_chain(initial.chains[index])
                if initial
                else DerivedFeatures(),
                score_predictions=self.create_scorer(held_out)
                if held_out and self.create_scorer
                else None,
            )
            for index, (training, held_out) in enumerate(parts)
        ]

    def _create_final_jobs(
        self, jobs: list[ChainJob], fitted: list[FittedChain], data: Dataset
    ) -> list[ChainJob]:
        """Return ``jobs`` on all rows, with the iterations of the two largest ``fitted`` chains."""
        n_iterations = jobs[0].settings.n_iterations
        if self.settings.early_stopping:
            order = np.argsort([len(job.training.y) for job in jobs], kind="stable")
            n_iterations = max(len(fitted[index].chain.trees) for index in order[-2:])
        n_iterations = max(
            n_iterations, self.initial_model.n_iterations if self.initial_model else 0
        )
        return [
            replace(
                job,
                training=data,
                held_out=None,
                settings=replace(job.settings, n_iterations=n_iterations),
            )
            for job in jobs
        ]

    def _run_jobs(self, jobs: list[ChainJob], distinct_rows: Dataset) -> list[FittedChain]:
        progress, fitted = self.progress, []
        build_snapshot = partial(self._build_snapshot, distinct_rows)
        progress.begin_fit(len(jobs), jobs[0].settings.n_iterations, build_snapshot)
        jobs = [
            replace(job, callbacks=progress.create_callbacks(index))
            for index, job in enumerate(jobs)
        ]
        for index, result in enumerate(self._fit_jobs(jobs, progress.requires_local_process)):
            progress.end_chain(index, len(result.chain.trees))
            fitted.append(result)
        return fitted
