"""Validate the invariants of a loaded model that its schema cannot express.

Each error message starts with the invalid field, as it is named in the model file.
"""

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.data.table import Column
from sgbt.data.time_zones import load_time_zone
from sgbt.model.ensemble import Chain, Model
from sgbt.preprocessing.calendar_encoding import CalendarEncoding
from sgbt.preprocessing.categorical_encoding import Encoding
from sgbt.preprocessing.joint_encoding import JointEncoding, PairEncoding, Projection
from sgbt.serialization.encoding import check_condition, check_values, prefix_field_errors


def check_array(values: Array, shape: tuple[int, ...], field: str, dtype_kind: str = "f") -> None:
    """Check that ``values`` has ``shape`` and is finite. ``dtype_kind`` is "f" or "i"."""
    check_condition(
        values.shape == shape and values.dtype.kind == dtype_kind,
        f"{field} must be {'floats' if dtype_kind == 'f' else 'integers'} of shape {shape}, "
        f"got {values.dtype} of shape {values.shape}",
    )
    check_values(values, np.isfinite(values), field, "finite")


def check_feature_indices(features: Array, chain: Chain, field: str) -> None:
    n_features = len(chain.feature_columns)
    check_array(features, (features.size,), field, "i")
    check_values(
        features, (features >= 0) & (features < n_features), field, f"in [0, {n_features})"
    )


def _check_time_zone(name: str, field: str) -> None:
    expected = "an offset, or a zone of the system's database or of the tzdata package"
    check_values(name, load_time_zone(name) is not None, field, expected)


def _check_joint_encoding(encoding: JointEncoding, columns: tuple[Column, ...]) -> None:
    indices, kind = encoding.columns, "number" if isinstance(encoding, Projection) else "category"
    check_condition(
        len(set(indices)) == len(indices) > 1
        and all(0 <= index < len(columns) and columns[index].kind == kind for index in indices),
        f"columns must be several distinct columns of the kind {kind!r}, got {indices}",
    )
    if isinstance(encoding, Projection):
        check_array(encoding.coefficients, (len(indices),), "coefficients")
        check_array(encoding.is_logarithmic, (len(indices),), "is_logarithmic", "i")
        check_array(encoding.shares, (len(indices),), "shares")
    elif isinstance(encoding, PairEncoding):
        keys, table = encoding.keys, encoding.lookup_table
        check_values(len(indices), len(indices) == 2, "columns", "of length 2")
        check_array(keys, (max(keys.size, 1),), "keys", "i")
        check_values(keys[1:], keys[1:] > keys[:-1], "keys", "increasing")
        check_array(np.nan_to_num(table), (len(keys) + 1,), "lookup_table")


def _check_encoding(encoding: Encoding, columns: tuple[Column, ...]) -> None:
    if isinstance(encoding, JointEncoding):
        _check_joint_encoding(encoding, columns)
        return
    column = encoding.column
    kind = columns[column].kind if 0 <= column < len(columns) else None
    if isinstance(encoding, CalendarEncoding):
        check_values(column, kind == "instant", "column", "the index of a date column")
        _check_time_zone(encoding.time_zone, "time_zone")
        return
    table = encoding.lookup_table
    check_values(column, kind == "category", "column", "the index of a categorical column")
    check_condition(
        table.dtype == float and table.ndim == 1 and len(table),
        f"lookup_table must be a non-empty float64 vector, got {table.dtype} {table.shape}",
    )


def check_chain(chain: Chain, columns: tuple[Column, ...], n_outputs: int) -> None:
    """Raise a ValueError unless ``chain`` maps ``columns`` to ``n_outputs`` finite outputs."""
    scaling, factors, fraction = chain.scaling, chain.shrinkage_factors, chain.averaging_fraction
    check_values(chain.n_columns, chain.n_columns == len(columns), "n_columns", len(columns))
    check_array(chain.baseline_prediction, (n_outputs,), "baseline_prediction")
    check_array(np.array(scaling.offset), (n_outputs,), "scaling.offset")
    check_array(np.array(scaling.factor), (n_outputs,), "scaling.factor")
    center, spread = np.array(scaling.center, float), np.array(scaling.spread, float)
    check_values(center, np.isfinite(center), "scaling.center", "finite")
    check_values(spread, (spread > 0) & (spread < np.inf), "scaling.spread", "in (0, inf)")
    check_array(factors, (len(chain.trees),), "shrinkage_factors")
    check_values(factors, (factors > 0) & (factors <= 1), "shrinkage_factors", "in (0, 1]")
    check_values(fraction, 0 <= fraction <= 1, "averaging_fraction", "in [0, 1]")
    for index, encoding in enumerate(chain.encodings):
        with prefix_field_errors(f"encodings[{index}]"):
            _check_encoding(encoding, columns)
    for width in {tree.values.shape[1] for tree in chain.trees}:
        check_values(width, width == n_outputs, "trees.value.shape[1]", n_outputs)
    features = [np.empty(0, int), *(tree.structure.splits.feature for tree in chain.trees)]
    check_feature_indices(np.concatenate(features), chain, "trees.feature")


def check_model(model: Model) -> None:
    """Raise a ValueError unless the columns, chains and loss of ``model`` are consistent."""
    check_condition(model.columns, "columns must not be empty")
    check_condition(model.chains, "chains must not be empty")
    check_values(model.seed, 0 <= model.seed < 2**32, "seed", "in [0, 2**32)")
    for index, column in enumerate(model.columns):
        n_levels, n_spellings = len(column.levels), len(column.spellings)
        check_condition(
            len(column.codes) == n_levels,
            f"columns[{index}].levels must be distinct, got {len(column.codes)} distinct "
            f"values in {n_levels}",
        )
        check_condition(
            n_spellings in (0, n_levels),
            f"columns[{index}].spellings must have length 0 or {n_levels}, got {n_spellings}",
        )
        _check_time_zone(column.time_zone or "UTC", f"columns[{index}].time_zone")
    for index, chain in enumerate(model.chains):
        with prefix_field_errors(f"chains[{index}]"):
            check_chain(chain, model.columns, model.loss.n_outputs)
            check_condition(chain.trees, "trees must not be empty")
            shape = (model.loss.n_targets,) * (model.loss.n_targets > 1)
            for name in ("center", "spread"):
                check_array(np.array(getattr(chain.scaling, name), float), shape, f"scaling.{name}")
    for term in model.offset.terms:
        is_numeric = (
            term.column < len(model.columns) and model.columns[term.column].kind == "number"
        )
        check_values(term.column, is_numeric, "offset.terms.column", "a numeric column's index")
    if (stages := model.stage_calibration) is not None:
        n_stages = max(1, stages.n_trees.size)
        check_array(stages.n_trees.astype(float), (n_stages,), "stage_calibration.n_trees")
        check_array(stages.slopes, (n_stages,), "stage_calibration.slopes")
        check_array(stages.shifts, (n_stages, model.loss.n_outputs), "stage_calibration.shifts")
