"""Match rows with the values that a calibration stores: subgroups, identifiers and last times."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.data.scalars import FLOAT32_LIMIT
from sgbt.data.table import Column
from sgbt.io.exporting import TIME_KINDS
from sgbt.io.onnx.inputs import InputTable
from sgbt.io.onnx.numpy_functions import find_indices, take_values
from sgbt.io.onnx.tensor import Traced
from sgbt.uncertainty.calibration import Calibration
from sgbt.uncertainty.conformal import ConformalModel
from sgbt.uncertainty.shift import Shift

# From this magnitude, float32 rounds different integers to the same value.
_MAX_FLOAT32_INTEGER = 2**24


def find_subgroups(conformal: ConformalModel, inputs: InputTable) -> Traced:
    """Return ``conformal.find_subgroups`` for the rows of ``inputs``."""
    if not len(conformal.keys):
        return inputs.broadcast_rows(conformal.pooled_index)
    values = conformal.read_keys(inputs)
    # Each column refines the index of a row's prefix among those of the keys, which is -1 if none.
    indices: Traced = 0
    key_indices = np.zeros(len(conformal.keys), np.int64)
    for column, key_values in enumerate(conformal.keys.T):
        distinct, key_codes = np.unique(key_values, return_inverse=True)
        radix = len(distinct) + 1
        prefixes, key_indices = np.unique(key_indices * radix + key_codes, return_inverse=True)
        codes = find_indices(distinct, values[:, column])
        indices = find_indices(prefixes, indices * radix + codes)
    return take_values(np.append(conformal.pooled_index, 1 + key_indices.argsort()), indices + 1)


def round_to_float32(
    calibration: Calibration, columns: Sequence[Column], names: Sequence[str]
) -> Calibration:
    """Round the stored values of numeric columns like float32 inputs, so that they still match."""

    def round_values(values: Array, column: int, is_identifier: bool = True) -> Array:
        if columns[column].kind in TIME_KINDS:
            return values
        # A larger magnitude stands for a missing or an infinite value.
        is_finite, rounded = np.abs(values) < FLOAT32_LIMIT, values.astype(float)
        rounded[is_finite] = values[is_finite].astype(np.float32)
        is_coarse = (np.abs(values[is_finite]) > _MAX_FLOAT32_INTEGER).any()
        has_collision = len(np.unique(rounded)) < len(np.unique(values))
        if is_identifier and (has_collision or (is_coarse and (rounded != values).any())):
            raise ValueError(
                "This ONNX model uses float32, which cannot distinguish the identifiers or "
                f"subgroups in column {names[column]!r}. Pass dtype=numpy.float64."
            )
        return rounded

    def round_shift(shift: Shift) -> Shift:
        if shift.known_values is not None:
            return replace(shift, known_values=round_values(shift.known_values, shift.column))
        if shift.last_time is None:
            return shift
        last_time = round_values(np.array([shift.last_time]), shift.column, False).item()
        return replace(shift, last_time=last_time)

    conformal, keys = calibration.conformal, calibration.conformal.keys.copy()
    for index, column in enumerate(conformal.columns if len(keys) else ()):
        keys[:, index] = round_values(keys[:, index], column)
    return replace(
        calibration,
        conformal=replace(conformal, keys=keys),
        shifts=tuple(map(round_shift, calibration.shifts)),
        targets=tuple(round_to_float32(target, columns, names) for target in calibration.targets),
    )
