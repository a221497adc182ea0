"""The NumPy functions that can be traced, as ONNX operators."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.io.onnx.tensor import Tensor, Traced, convert_to_tensor, find_graph

_FLOAT_MAX = np.finfo(float).max
_ARITHMETIC_OPERATORS = {
    np.add: "Add",
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.negative: "Neg",
    np.absolute: "Abs",
    np.sign: "Sign",
    np.minimum: "Min",
    np.maximum: "Max",
    np.bitwise_and: "And",
    np.bitwise_or: "Or",
    np.invert: "Not",
}
_FLOAT_OPERATORS = {
    np.divide: "Div",
    np.power: "Pow",
    np.exp: "Exp",
    np.log: "Log",
    np.sqrt: "Sqrt",
    np.floor: "Floor",
    np.tanh: "Tanh",
}
_PREDICATE_OPERATORS = {
    np.less: "Less",
    np.less_equal: "LessOrEqual",
    np.greater: "Greater",
    np.greater_equal: "GreaterOrEqual",
    np.equal: "Equal",
    np.isnan: "IsNaN",
}


def _promote_operands(operands: Sequence[Traced], dtype: Any = None) -> list[Traced]:
    """Return ``operands`` as tensors of ``dtype``, by default their common one."""
    graph = find_graph(*operands)
    operands = [item if isinstance(item, Tensor) else np.asarray(item) for item in operands]
    dtype = dtype or np.result_type(*(item.dtype for item in operands))
    return [convert_to_tensor(graph, item.astype(dtype)) for item in operands]


def _apply_elementwise(
    operator: str, *operands: Traced, dtype: Any = None, output_dtype: Any = None
) -> Traced:
    first, *others = tensors = _promote_operands(operands, dtype)
    shape = np.broadcast_shapes(*(item.shape for item in tensors))
    return first.apply_operator(operator, *others, shape=shape, dtype=output_dtype)


def _select_where(condition: Traced, if_true: Traced, if_false: Traced) -> Traced:
    graph = find_graph(condition, if_true, if_false)
    condition = convert_to_tensor(graph, condition)
    choices = _promote_operands([convert_to_tensor(graph, if_true), if_false])
    shape = np.broadcast_shapes(*(item.shape for item in (condition, *choices)))
    return condition.apply_operator("Where", *choices, shape=shape, dtype=choices[0].dtype)


def _reduce_axis(operator: str, values: Traced, axis: int, keepdims: bool = False) -> Traced:
    values = values.astype(np.int64) if values.dtype == bool else values
    axis %= values.ndim
    shape = (*values.shape[:axis], *[1] * keepdims, *values.shape[axis + 1 :])
    # In opset 17, only ReduceSum takes its axes as an input.
    if operator == "ReduceSum":
        return values.apply_operator(operator, [axis], shape=shape, keepdims=int(keepdims))
    return values.apply_operator(operator, shape=shape, axes=[axis], keepdims=int(keepdims))


def _transpose_axes(values: Traced, axes: Sequence[int] | None = None) -> Traced:
    axes = list(axes or reversed(range(values.ndim)))
    shape = tuple(values.shape[axis] for axis in axes)
    return values.apply_operator("Transpose", shape=shape, perm=axes)


def take_values(values: Traced, indices: Traced, axis: int | None = None) -> Traced:
    """``np.take``, which NumPy does not dispatch on ``indices``."""
    if not isinstance(values, Tensor) and not isinstance(indices, Tensor):
        return np.take(values, indices, axis)
    graph = find_graph(values, indices)
    values, indices = convert_to_tensor(graph, values), convert_to_tensor(graph, indices)
    if axis is None and values.ndim > 1:
        values = values.apply_operator("Reshape", [-1], shape=(int(np.prod(values.shape)),))
    axis = axis or 0
    shape = (*values.shape[:axis], *indices.shape, *values.shape[axis + 1 :])
    return values.apply_operator("Gather", indices, shape=shape, axis=axis)


def _concatenate_tensors(parts: Sequence[Traced], axis: int = 0) -> Traced:
    first, *others = parts = _promote_operands(parts)
    shape = (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
    return first.apply_operator("Concat", *others, shape=shape, axis=axis)


def _stack_rows(parts: Sequence[Traced]) -> Traced:
    """``np.vstack`` for parts whose last axis is that of the rows."""
    parts = [part[None] if part.ndim == 1 else part for part in parts]
    first_row = next(part for part in parts if isinstance(part, Tensor))[0]
    return np.concatenate([part.expand_like(first_row) for part in _promote_operands(parts)])


def _compute_einsum(equation: str, *operands: Traced) -> Traced:
    first, *others = tensors = _promote_operands(operands)
    shape = np.einsum(equation, *(np.zeros(item.shape) for item in tensors)).shape
    return first.apply_operator("Einsum", *others, shape=shape, equation=equation)


def _replace_non_finite(values: Traced, nan: float = 0.0) -> Traced:
    return np.where(np.isnan(values), nan, values.clip(-_FLOAT_MAX, _FLOAT_MAX))


def _compute_hypot(first: Traced, second: Traced) -> Traced:
    # Scaling keeps the squares finite.
    unit = np.maximum(abs(first), abs(second)).clip(np.finfo(float).tiny, _FLOAT_MAX)
    return unit * np.sqrt((first / unit) ** 2 + (second / unit) ** 2)


def _compute_log1p(values: Traced) -> Traced:
    # The quotient cancels the rounding error of the sum (Kahan).
    total = 1 + values
    return np.where(total == 1, values, np.log(total) * (values / (total - 1)))


def _compute_expm1(values: Traced) -> Traced:
    half = np.tanh(values / 2)
    return np.where(abs(values) < 1, 2 * half / (1 - half), np.exp(values) - 1)


def find_segments(knots: Array, values: Traced) -> Traced:
    """Return the index of the last of the sorted ``knots`` that is at most each value, or 0."""
    n_steps = max(1, (len(knots) - 1).bit_length())
    # No comparison with NaN holds, so the binary search never enters the padding.
    padded = np.append(knots.astype(float), np.full(2**n_steps - len(knots), np.nan))
    indices: Traced = 0
    for step in reversed(range(n_steps)):
        candidates = indices + 2**step
        indices = np.where(take_values(padded, candidates) <= values, candidates, indices)
    return indices


def find_indices(keys: Array, values: Traced) -> Traced:
    """Return the index of each value among the sorted ``keys``, or -1 if it is none of them."""
    if not len(keys):
        return np.full(values.shape, -1)
    indices = find_segments(keys, values)
    return np.where(take_values(keys, indices) == values, indices, -1)


def _interpolate_linearly(x: Traced, knots: Array, values: Array) -> Traced:
    widths = np.diff(knots)
    slopes = np.divide(np.diff(values), widths, out=np.zeros(len(widths)), where=widths > 0)
    indices = find_segments(knots, x)
    distances = x.clip(knots[0], knots[-1]) - take_values(knots, indices)
    inside = take_values(values, indices) + take_values(np.append(slopes, 0), indices) * distances
    # The first knot may be repeated, with another value.
    return np.where(x < knots[0], values[0], inside)


NUMPY_FUNCTIONS: dict[Any, Callable[..., Traced]] = {
    **{key: partial(_apply_elementwise, name) for key, name in _ARITHMETIC_OPERATORS.items()},
    **{
        key: partial(_apply_elementwise, name, dtype=float)
        for key, name in _FLOAT_OPERATORS.items()
    },
    **{
        key: partial(_apply_elementwise, name, output_dtype=bool)
        for key, name in _PREDICATE_OPERATORS.items()
    },
    np.where: _select_where,
    np.clip: Tensor.clip,
    np.nan_to_num: _replace_non_finite,
    np.hypot: _compute_hypot,
    np.log1p: _compute_log1p,
    np.expm1: _compute_expm1,
    np.sum: partial(_reduce_axis, "ReduceSum"),
    np.min: partial(_reduce_axis, "ReduceMin"),
    np.max: partial(_reduce_axis, "ReduceMax"),
    np.nansum: lambda values, axis: np.where(np.isnan(values), 0, values).sum(axis=axis),
    np.cumsum: lambda values, axis: values.apply_operator("CumSum", axis, shape=values.shape),
    np.einsum: _compute_einsum,
    np.outer: lambda first, second: np.asarray(first)[:, None] * second,
    np.transpose: _transpose_axes,
    np.concatenate: _concatenate_tensors,
    np.vstack: _stack_rows,
    np.empty_like: lambda values: values.astype(values.dtype),
    np.take: take_values,
    np.take_along_axis: lambda values, indices, axis: values.apply_operator(
        "GatherElements", indices, shape=indices.shape, axis=axis
    ),
    np.repeat: lambda values, count, axis: values.take(
        np.arange(values.shape[axis]).repeat(count), axis
    ),
    np.interp: _interpolate_linearly,
    np.isin: lambda values, keys: find_indices(np.unique(keys), values) >= 0,
}
