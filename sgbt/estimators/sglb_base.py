"""The parameters and methods that the two SGLB estimators share."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.callback import with_callbacks

from sgbt._utils import constraints
from sgbt._utils.constraints import AUTO, BOOLEAN, LIST, Constraint
from sgbt._utils.dask import find_client, is_dask_collection
from sgbt.boosting.settings import Auto
from sgbt.cluster.partitions import Partition, PartitionedInput
from sgbt.cluster.rows import ClusterRows
from sgbt.cluster.summary import SummarizedInput
from sgbt.data.dataset import Dataset
from sgbt.data.durations import check_censoring
from sgbt.data.input_data import InputData, extend_columns
from sgbt.data.labels import find_distinct_labels
from sgbt.data.table import Column, MatrixTable, Table
from sgbt.data.validation import check_vector
from sgbt.estimators.progress import Progress
from sgbt.estimators.scoring import HeldOutScorer
from sgbt.estimators.uncertainty import BaseCalibrated
from sgbt.losses import Loss
from sgbt.losses.multi_target import count_targets
from sgbt.losses.selection import check_warm_start_loss
from sgbt.uncertainty.cross_validation import check_cv_splits
from sgbt.uncertainty.ensemble import EnsembleTrainer, SGLBSettings

MAX_CHAINS = 1000


@dataclass(kw_only=True, eq=False, repr=False)
class BaseSGLB(BaseCalibrated):
    langevin: bool = True
    diffusion_temperature: float | Literal["auto", "posterior"] = "auto"
    model_shrink_rate: float | Auto = "auto"
    model_shrink_mode: Literal["constant", "decreasing"] = "constant"
    posterior_sampling: bool = False
    n_chains: int | Auto = "auto"
    cv: Any = None
    time_feature: int | str | None = "auto"
    calibration_features: Any = None
    derived_features: bool = False

    parameter_constraints: ClassVar[dict[str, Constraint]] = {
        "langevin": BOOLEAN,
        "diffusion_temperature": constraints.make_options("auto", "posterior")
        | constraints.POSITIVE,
        "model_shrink_rate": AUTO | constraints.NON_NEGATIVE,
        "model_shrink_mode": constraints.make_options("constant", "decreasing"),
        "posterior_sampling": BOOLEAN,
        "derived_features": BOOLEAN,
        "n_chains": AUTO | constraints.make_integer_range(1, MAX_CHAINS),
        "time_feature": constraints.NONE
        | constraints.make_integer_range(0)
        | constraints.make_instance_constraint(str, "'auto' or a column name"),
        "calibration_features": constraints.NONE | LIST,
        "cv": constraints.NONE
        | constraints.make_integer_range(2, MAX_CHAINS)
        | Constraint(
            "a splitter or a list of splits",
            lambda cv: (
                not isinstance(cv, str) and (hasattr(cv, "split") or hasattr(cv, "__iter__"))
            ),
        ),
    }

    @with_callbacks
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Fit the chains, and calibrate them on the rows that they held out.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Numbers, text, categories, dates or durations, any of which may be missing. A Dask
            frame or array stays on the workers of the current client.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The target. With ``loss="aft"``, each duration's lower and upper bound.
        sample_weight : array-like of shape (n_samples,), default=None
            How many times each row counts.
        groups : array-like of shape (n_samples,), default=None
            Rows of one group are held out together. Also passed to ``cv``.
        X_val : array-like, sparse matrix or data frame, default=None
            Rows to hold out from every chain, in place of a share of X.
        y_val : array-like, default=None
            The target of ``X_val``.
        sample_weight_val : array-like, default=None
            The weights of ``X_val``.

        Returns
        -------
        self
            The fitted estimator.
        """
        with self._guard_fit(
            X,
            y,
            sample_weight=sample_weight,
            groups=groups,
            X_val=X_val,
            y_val=y_val,
            sample_weight_val=sample_weight_val,
        ) as progress:
            has_validation = not (X_val is None and y_val is None and sample_weight_val is None)
            self._check_conflicts(has_validation)
            if has_validation and (X_val is None or y_val is None):
                raise ValueError("X_val and y_val must be given together.")
            rows, seed = Partition(X, y, sample_weight, groups), self._get_seed()
            validation = Partition(X_val, y_val, sample_weight_val) if has_validation else None
            if is_dask_collection(X) and (client := find_client()):
                self._fit_on_cluster(client, rows, validation, seed, progress)
            else:
                self._fit_rows(rows, validation, seed, progress)
        return self

    def _fit_on_cluster(
        self,
        client: Any,
        rows: Partition,
        validation: Partition | None,
        seed: int,
        progress: Progress,
    ) -> None:
        categorical = self._list_categorical_features()
        cluster = ClusterRows(client, rows, categorical, is_classifier(self), seed)
        if validation and is_dask_collection(validation.X):
            validation = PartitionedInput(client, validation).sample_rows(cluster.sample_size)
        if cluster.fits_in_sample:
            self._fit_rows(
                cluster.inputs.sample_rows(cluster.sample_size), validation, seed, progress
            )
            return
        if self.cv is not None:
            raise ValueError(
                "cv indexes rows in memory, but X is on a Dask cluster. Pass groups, or X_val and "
                "y_val."
            )
        columns, summary, labels = (
            self._infer_columns(SummarizedInput(cluster.summary)),
            cluster.summary,
            None,
        )
        if summary.labels is not None:
            table = MatrixTable(np.empty((len(summary.labels), 0)))
            labels = self._read_target(table, summary.labels, summary.label_weights, "y")
        holds_out_rows = validation is None and self._copy_parameters(SGLBSettings).holds_out_rows
        classes = vars(self).get("classes_")
        samples = cluster.draw_samples(columns, self._resolve_loss(), classes, holds_out_rows)
        if len(samples.held_out.X):
            validation = samples.held_out
        self._fit_rows(samples.training, validation, seed, progress, (cluster, columns, labels))

    def _fit_rows(
        self,
        rows: Partition,
        validation_rows: Partition | None,
        seed: int,
        progress: Progress,
        remote: tuple[ClusterRows, tuple[Column, ...], Dataset | None] | None = None,
    ) -> None:
        """Fit on ``rows``, or on the cluster of ``remote``, with its columns and its labels."""
        inputs = scored_inputs = self._check_features(rows.X, reset=not self._continues_model())
        cluster, columns, labels = remote or (None, self._infer_columns(inputs), None)
        data = self._read_rows(inputs.read_table(columns), rows, None)
        settings, initial_model = self._copy_parameters(SGLBSettings), vars(self).get("model_")
        loss = self._resolve_loss(count_targets(data.y, self._resolve_loss()))
        offset = settings.resolve_offset(inputs.text_names, columns, loss, initial_model)
        if initial_model is None:
            offset = offset.center_on_rows(loss, data)
        else:
            check_warm_start_loss(loss, initial_model.loss)
        if loss.is_censored:
            check_censoring(data.y[:, 0].max() > 0, data.y[:, 1].min() < np.inf)
        class_weights = self._compute_class_weights(labels or data)
        data, validation, splits = (
            offset.attach_values(data).apply_class_weights(class_weights),
            None,
            None,
        )
        if cluster is not None:
            cluster.set_weighting(offset, labels, class_weights)
        if validation_rows is not None:
            scored_inputs = self._check_features(validation_rows.X, reset=False)
            validation = self._read_rows(
                scored_inputs.read_table(columns), validation_rows, loss, "_val"
            )
            validation = offset.attach_values(validation).apply_class_weights(class_weights)
        if self.cv is not None and settings.holds_out_rows:
            groups = (
                None
                if rows.groups is None
                else check_vector(rows.groups, len(data.table), "groups")
            )
            splits = check_cv_splits(self.cv, data, rows.y, groups, is_classifier(self))
        create_scorer = partial(HeldOutScorer, self, loss, scored_inputs.validated_input)
        trainer = EnsembleTrainer(
            settings=settings,
            names=inputs.text_names,
            columns=columns,
            loss=loss,
            offset=offset,
            create_scorer=None if self.scoring == "loss" else create_scorer,
            class_weights=class_weights,
            seed=seed,
            initial_model=initial_model,
            initial_calibration=vars(self).get("calibration_"),
            progress=progress,
            remote=cluster,
        )
        self.__dict__.update(trainer.fit_ensemble(data, validation, splits))

    def _read_rows(
        self, table: Table, rows: Partition, loss: Loss | None, suffix: str = ""
    ) -> Dataset:
        data = self._read_dataset(table, rows.y, rows.sample_weight, loss, suffix)
        if rows.groups is None:
            return data
        groups = check_vector(rows.groups, len(table), "groups")[data.rows]
        return replace(data, groups=find_distinct_labels(groups, "groups")[1])

    def _list_categorical_features(self) -> Any:
        if self._continues_model():
            return [i for i, item in enumerate(self.model_.columns) if item.kind == "category"]
        return self.categorical_features if LIST.is_satisfied_by(self.categorical_features) else []

    def _infer_columns(self, inputs: InputData) -> tuple[Column, ...]:
        if self._continues_model():
            return extend_columns(self.model_.columns, inputs)
        listed = self._list_categorical_features()
        return inputs.infer_columns(inputs.get_indices(listed, "categorical_features"))

    def _check_conflicts(self, has_validation: bool) -> None:
        if has_validation and self.cv is not None:
            raise ValueError("cv and X_val both say which rows to hold out. Give only one of them.")
        if self.derived_features and self.interaction_cst is not None:
            raise ValueError(
                "derived_features=True combines columns, which interaction_cst keeps apart. Set "
                "only one of them."
            )
        if self.derived_features and not (
            has_validation or self.early_stopping or self.n_chains != 1
        ):
            raise ValueError(
                "derived_features=True is judged on held-out rows, and n_chains=1 with "
                "early_stopping=False has none. Pass X_val and y_val, or change one of the two."
            )
        if not self.posterior_sampling:
            return
        required = {
            "langevin": True,
            "diffusion_temperature": "auto",
            "model_shrink_rate": "auto",
            "model_shrink_mode": "constant",
        }
        for name, value in required.items():
            if getattr(self, name) != value:
                raise ValueError(
                    f"posterior_sampling=True sets the noise and the shrinkage itself, so it "
                    f"conflicts with {name}={getattr(self, name)!r}. Leave {name} at {value!r}, or "
                    "set posterior_sampling=False."
                )
