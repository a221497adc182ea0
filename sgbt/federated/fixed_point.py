"""Integer representations of floats: fixed point for sums, and order-preserving keys for ranges.

Integer sums make a total independent of how the rows are distributed over the clients.
"""

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.tree.histogram import scatter_add

# The integer that represents 1 in gradients and metrics, and in the weights of range counts.
FIXED_POINT_SCALE, WEIGHT_SCALE = 2**24, 2**16
# This leaves room in int64 for the differences of a report, and for noise.
MAX_SUM = 2.0**60
# A larger total would leave `compute_max_row_value` too low for ordinary gradients.
MAX_TOTAL_WEIGHT = 1e10
MANTISSA_BITS = 52
INFINITY_KEY = 0x7FF << MANTISSA_BITS


def compute_max_row_value(total_weight: float) -> float:
    """Return the bound on a row's values that keeps every sum within `MAX_SUM`."""
    return MAX_SUM / FIXED_POINT_SCALE / max(total_weight, 1.0)


def convert_to_fixed_point(
    values: Array, weights: Array | None = None, scale: float = FIXED_POINT_SCALE
) -> Array:
    """Return ``values * weights * scale`` as int64."""
    # Rounding before weighting makes an integer weight equal to repeated rows.
    scaled = np.rint(np.multiply(values, scale, dtype=float))
    return (scaled if weights is None else np.rint(scaled * weights)).astype(np.int64)


def convert_weights(weights: Array) -> Array:
    return np.maximum(convert_to_fixed_point(weights, None, WEIGHT_SCALE), 1)


def sum_by_group(groups: Array, values: Array, n_groups: int) -> Array:
    """Return exact sums (n_channels, n_groups) of the int64 ``values`` (n_channels, n_rows)."""
    # The arguments can derive from a message, and `scatter_add` checks no bounds.
    is_in_range = groups.min(initial=0) >= 0 and groups.max(initial=0) < n_groups < 2**31
    if not is_in_range or groups.shape != values.shape[1:]:
        raise ValueError(f"groups must have an index in [0, {n_groups}) for each row of values.")
    return scatter_add(groups.astype(np.int32), values, n_groups, np.int64)


def convert_to_keys(values: Array) -> Array:
    """Return int64 keys in the order of ``values``, with 0.0 at key 0. No value may be NaN."""
    magnitudes = np.abs(values, dtype=float).view(np.int64)
    return np.where(values < 0, -magnitudes, magnitudes)


def convert_to_floats(keys: Array) -> Array:
    """Return the value of each key."""
    return np.copysign(np.abs(keys).view(float), keys)
