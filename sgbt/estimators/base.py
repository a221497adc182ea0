"""The base class of the four estimators: shared parameters, input checks, and persistence."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.callback import CallbackSupportMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.metadata_routing import AutoRequestMixin, MetadataRouter
from sklearn.utils.validation import check_is_fitted, validate_data

from sgbt._utils import constraints
from sgbt._utils.arrays import Array
from sgbt._utils.constraints import AUTO, BOOLEAN, DICT, LIST, NON_NEGATIVE, NONE, Constraint
from sgbt.boosting.settings import MAX_INTERACTING_COLUMNS, Auto
from sgbt.data.dataset import Dataset
from sgbt.data.input_data import InputData
from sgbt.data.named_values import NamedValues, has_named_values
from sgbt.data.table import Table
from sgbt.data.validation import check_weights
from sgbt.estimators import persistence
from sgbt.estimators.progress import Progress
from sgbt.estimators.rowwise import map_rows
from sgbt.estimators.summary import create_summary_html
from sgbt.losses import Loss
from sgbt.model.ensemble import Model
from sgbt.model.shap import compute_contributions
from sgbt.preprocessing.binning import MAX_BINS
from sgbt.serialization.conversion import FITTED_NAMES
from sgbt.serialization.files import PathLike
from sgbt.tree.grower import MAX_DEPTH

MAX_ITERATIONS = 1_000_000
_COLUMN = (
    NONE
    | constraints.make_integer_range(0)
    | constraints.make_instance_constraint(str, "a column name")
)


@dataclass(kw_only=True, eq=False, repr=False)
class BaseBoosting(AutoRequestMixin, CallbackSupportMixin, BaseEstimator):
    """An estimator also inherits a mixin of `tasks`, which interprets targets and predictions."""

    n_estimators: int | Auto = "auto"
    learning_rate: float | Auto = "auto"
    max_depth: int | Auto = "auto"
    grow_policy: Literal["auto", "symmetric", "depthwise"] = "auto"
    max_bins: int | Auto = "auto"
    l2_regularization: float | Auto = "auto"
    l1_regularization: float = 0.0
    min_child_weight: float = 0.0
    max_delta_step: float = 0.0
    min_split_gain: float = 0.0
    subsample: float | Auto = "auto"
    max_features: float | Auto = 1.0
    random_strength: float | Auto = "auto"
    categorical_features: Any = "auto"
    monotonic_cst: Any = None
    interaction_cst: Any = None
    min_samples_leaf: int = 1
    exposure_feature: int | str | None = None
    offset_feature: int | str | None = None
    scoring: Any = "loss"
    early_stopping: bool | Auto = "auto"
    n_iter_no_change: int = 30
    warm_start: bool = False
    n_jobs: int | None = None
    random_state: int | np.random.RandomState | None = None
    verbose: int = 0

    if TYPE_CHECKING:
        classes_: Array = field(init=False)
        model_: Model = field(init=False)

    parameter_constraints: ClassVar[dict[str, Constraint]] = {
        "n_estimators": AUTO | constraints.make_integer_range(1, MAX_ITERATIONS),
        "learning_rate": AUTO | constraints.POSITIVE,
        "max_depth": AUTO | constraints.make_integer_range(1, MAX_DEPTH),
        "grow_policy": constraints.make_options("auto", "symmetric", "depthwise"),
        "max_bins": AUTO | constraints.make_integer_range(2, MAX_BINS),
        "l2_regularization": AUTO | constraints.make_interval("[0, 1e30]"),
        "l1_regularization": constraints.make_interval("[0, 1e30]"),
        "min_child_weight": constraints.make_interval("[0, 1e30]"),
        "max_delta_step": NONE | constraints.make_interval("[0, 1e30]"),
        "min_split_gain": constraints.make_interval("[0, 1e30]"),
        "subsample": AUTO | constraints.make_interval("(0, 1]"),
        "max_features": AUTO | constraints.make_interval("(0, 1]"),
        "random_strength": AUTO | NON_NEGATIVE,
        "categorical_features": constraints.make_options("auto", None) | LIST,
        "monotonic_cst": NONE | LIST | DICT,
        "interaction_cst": constraints.make_options(None, *MAX_INTERACTING_COLUMNS)
        | Constraint(
            "a list of lists of columns",
            lambda groups: LIST.is_satisfied_by(groups) and all(map(LIST.is_satisfied_by, groups)),
        ),
        "min_samples_leaf": constraints.make_integer_range(1),
        "exposure_feature": _COLUMN,
        "offset_feature": _COLUMN,
        "scoring": NONE
        | constraints.make_instance_constraint(str, "'loss', a scorer's name")
        | Constraint("a callable", callable),
        "early_stopping": AUTO | BOOLEAN,
        "n_iter_no_change": constraints.make_integer_range(1),
        "warm_start": BOOLEAN,
        "n_jobs": NONE
        | Constraint(
            "a non-zero integer",
            lambda n: constraints.make_integer_range(-(2**31)).is_satisfied_by(n) and n != 0,
        ),
        "random_state": NONE
        | constraints.make_integer_range(0, 2**32 - 1)
        | constraints.make_instance_constraint(np.random.RandomState, "a RandomState"),
        "verbose": BOOLEAN | constraints.make_integer_range(0),
    }

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def get_metadata_routing(self) -> MetadataRouter:
        """Get the routing of metadata to this estimator and its callbacks.

        As in scikit-learn's histogram boosting, weights and validation data are requested
        automatically.

        Returns
        -------
        MetadataRouter
            The routing.
        """
        request = BaseEstimator.get_metadata_routing(self)
        validation_names = request.fit.requests.keys() & {"X_val", "y_val", "sample_weight_val"}
        request.fit.add_auto_request(*validation_names)
        return super().get_metadata_routing().add_self_request(request)

    @property
    def feature_importances_(self) -> Array:
        """Each column's fraction of the total split gain."""
        check_is_fitted(self)
        return self.model_.compute_feature_importances()

    @property
    def n_estimators_(self) -> int:
        """The number of boosting iterations in the longest chain."""
        check_is_fitted(self)
        return self.model_.n_iterations

    @map_rows()
    def apply(self, X: Any) -> Array:
        """Return the index of each row's leaf in every tree.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n_samples, n_trees)
            Leaf indices, from left to right. Trees are ordered by chain.
        """
        table = self._read_table(X)
        return self.model_.predict_leaf_indices(table, self.n_jobs).T

    @map_rows()
    def predict_contributions(self, X: Any) -> Array:
        """Compute exact SHAP values: each column's contribution to each raw prediction.

        The raw prediction is a classifier's ``decision_function``, and a regressor's prediction or,
        under a log link, its logarithm.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n_samples, n_features + 1) or (n_samples, n_features + 1, n_classes)
            The contributions, and last the base value. Together they sum to the raw prediction.
            With several targets, the shape is (n_samples, n_targets, n_features + 1).
        """
        table = self._read_table(X)
        values = compute_contributions(self.model_, table, self.n_jobs).transpose(2, 0, 1)
        if (n_targets := self.model_.loss.n_targets) > 1:
            return np.ascontiguousarray(values[..., :n_targets].transpose(0, 2, 1))
        return np.ascontiguousarray(
            values if is_classifier(self) and values.shape[2] > 1 else values[..., 0]
        )

    def save_model(self, path: PathLike) -> None:
        """Write the fitted estimator to a JSON file, which `sgbt.load_model` reads.

        An existing file is replaced only once the new one is complete.

        Parameters
        ----------
        path : str or path-like
            The output file.
        """
        check_is_fitted(self)
        persistence.save_estimator(self, path)

    @property
    def _repr_html_(self) -> Callable[[], str]:
        create_diagram = super()._repr_html_
        return lambda: create_diagram() + create_summary_html(self)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        bundle = super()._repr_mimebundle_(**options)
        if "text/html" in bundle:
            bundle["text/html"] += create_summary_html(self)
        return bundle

    def __getstate__(self) -> dict[str, Any]:
        return persistence.get_pickle_state(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        persistence.set_pickle_state(self, state)

    def __copy__(self) -> Self:
        # The default would encode and decode the whole model.
        copy = object.__new__(type(self))
        copy.__dict__.update(vars(self))
        return copy

    def _read_table(self, X: Any) -> Table:
        if isinstance(X, Table):
            return X
        check_is_fitted(self)
        return self._check_features(X, reset=False).read_table(self.model_.columns)

    def _read_dataset(
        self, table: Table, y: Any, sample_weight: Any, loss: Loss | None, suffix: str = ""
    ) -> Dataset:
        weight = check_weights(sample_weight, len(table), f"sample_weight{suffix}")
        return self._read_target(table, y, weight, f"y{suffix}", loss)

    def _check_features(self, X: Any, *, reset: bool) -> InputData:
        if has_named_values(X):
            return self._check_named_values(X, reset)
        inputs = InputData(X)
        validate_data(self, inputs.validated_input, reset=reset, skip_check_array=True)
        return inputs

    def _check_named_values(self, X: Any, reset: bool) -> InputData:
        if reset:
            inputs = NamedValues(X, None)
            self.feature_names_in_ = np.array(inputs.names, dtype=object)
            self.n_features_in_ = len(inputs.names)
            return inputs
        if not hasattr(self, "feature_names_in_"):
            raise ValueError(
                "X has named values, but this model was fitted without column names. Pass rows of "
                f"{self.n_features_in_} values, or fit on a data frame."
            )
        return NamedValues(X, self.feature_names_in_.tolist())

    def _predict_raw(self, X: Any) -> Array:
        table = self._read_table(X)
        return self.model_.predict_raw(table, self.n_jobs)

    def _iterate_staged_raw(self, X: Any) -> Iterator[Array]:
        table = self._read_table(X)
        return self.model_.iterate_staged_raw(table)

    def _copy_parameters[Settings](
        self, settings_class: type[Settings], **resolved: Any
    ) -> Settings:
        """Create ``settings_class`` from ``resolved``, and from the same-named parameters."""
        names = {item.name for item in fields(settings_class)} - resolved.keys()  # type: ignore[arg-type]
        return settings_class(**{name: getattr(self, name) for name in names}, **resolved)

    def _continues_model(self) -> bool:
        return self.warm_start and self.__sklearn_is_fitted__()

    def _get_seed(self) -> int:
        if self._continues_model():
            return self.model_.seed
        return int(check_random_state(self.random_state).randint(2**32, dtype=np.uint32))

    @contextmanager
    def _guard_fit(self, X: Any = None, y: Any = None, **metadata: Any) -> Iterator[Progress]:
        """Check the parameters, and restore the previous attributes if the fit fails."""
        constraints.check_parameters(self)
        previous_attributes = dict(vars(self))
        try:
            if not self.warm_start:
                # Callbacks see the estimator, which must not mix the attributes of two fits.
                for name in FITTED_NAMES & previous_attributes.keys():
                    delattr(self, name)
            progress = Progress(self, X, y, metadata)
            yield progress
            progress.end_fit()
        except BaseException:
            for name in [name for name in vars(self) if name.endswith("_")]:
                delattr(self, name)
            self.__dict__.update(previous_attributes)
            raise
