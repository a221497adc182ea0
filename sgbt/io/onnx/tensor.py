"""A symbolic array that records NumPy operations as ONNX nodes.

The axis of the rows has the length 1 in ``shape``, and the batch size at run time. So a constant
that traced code creates for each row, such as ``np.zeros(len(table))``, broadcasts against it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from sgbt.io.onnx.graph import Graph

# A `Tensor`, or a NumPy value if it does not depend on the inputs. Traced code takes either.
type Traced = Any
type Shape = tuple[int, ...]


def _forward_to(function: Callable[..., Any]) -> Callable[..., Traced]:
    """Return a method that calls the NumPy ``function``."""
    return lambda self, *arguments, **options: function(self, *arguments, **options)


class Tensor(NDArrayOperatorsMixin):
    """The ONNX tensor ``name``. An assignment rebinds ``name``, so there are no views."""

    def __init__(self, graph: Graph, name: str, shape: Shape, dtype: Any) -> None:
        self.graph, self.name, self.shape, self.dtype = graph, name, shape, np.dtype(dtype)

    def apply_operator(
        self, operator: str, *operands: Traced, shape: Shape, dtype: Any = None, **attributes: Any
    ) -> Traced:
        """Add a node on this tensor and ``operands``. ``dtype`` defaults to that of this tensor."""
        names = [self.name, *(convert_to_tensor(self.graph, item).name for item in operands)]
        name = self.graph.add_node(operator, names, **attributes)
        return Tensor(self.graph, name, shape, dtype or self.dtype)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Traced:
        if function not in self.graph.functions:
            raise NotImplementedError(f"The function {function.__name__} has no ONNX translation.")
        return self.graph.functions[function](*arguments, **options)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Traced:
        if method != "__call__":
            raise NotImplementedError(f"{ufunc.__name__}.{method} has no ONNX translation.")
        [output] = options.pop("out", [None])
        result = self.__array_function__(ufunc, (), operands, options)
        if not isinstance(output, Tensor):
            return result
        output.name, output.shape = result.name, result.shape
        return output

    def __array__(self, *arguments: Any, **options: Any) -> Any:
        raise TypeError(f"The values of the ONNX tensor {self.name!r} are unknown during export.")

    def __bool__(self) -> bool:
        return bool(self.__array__())

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Traced:
        return np.transpose(self)

    def astype(self, dtype: Any) -> Traced:
        if self.dtype == dtype:
            return Tensor(self.graph, self.name, self.shape, dtype)
        element_type = self.graph.get_element_type(dtype)
        return self.apply_operator("Cast", shape=self.shape, dtype=dtype, to=element_type)

    def clip(self, min: Traced = None, max: Traced = None) -> Traced:
        # Unlike Clip, Where takes bounds of any shape, and keeps NaN in every runtime.
        values: Traced = self
        values = values if min is None else np.where(values < min, min, values)
        return values if max is None else np.where(values > max, max, values)

    # A row's result never depends on other rows, so a test of the whole batch can only select a
    # shortcut. These two answer as for a batch with rows of every kind, which takes none.
    def all(self) -> bool:
        return False

    def any(self, axis: int | None = None, keepdims: bool = False) -> Traced:
        return True if axis is None else self.sum(axis=axis, keepdims=keepdims) > 0

    sum, cumsum = _forward_to(np.sum), _forward_to(np.cumsum)
    min, max = _forward_to(np.min), _forward_to(np.max)
    take, repeat = _forward_to(np.take), _forward_to(np.repeat)

    def expand_like(self, other: Tensor) -> Traced:
        """Broadcast against the shape that ``other`` has at run time."""
        sizes = other.apply_operator("Shape", shape=(other.ndim,), dtype=np.int64)
        shape = np.broadcast_shapes(self.shape, other.shape)
        return self.apply_operator("Expand", sizes, shape=shape)

    def __getitem__(self, key: Any) -> Traced:
        """Index each axis independently, with constants. The row axis must not be indexed."""
        result, axis = self.astype(self.dtype), 0
        for item in key if isinstance(key, tuple) else (key,):
            if item is None:
                shape = (*result.shape[:axis], 1, *result.shape[axis:])
                result = result.apply_operator("Unsqueeze", [axis], shape=shape)
            elif not _is_full_slice(item):
                indices = np.arange(result.shape[axis])[item]
                result = result.take(indices, axis=axis)
                axis += indices.ndim - 1
            axis += 1
        return result

    def __setitem__(self, key: Any, value: Traced) -> None:
        """Assign to constant indices of one axis, which only full slices precede in ``key``."""
        *leading, item = key if isinstance(key, tuple) else (key,)
        if not all(map(_is_full_slice, leading)):
            raise NotImplementedError(f"An assignment to {key} has no ONNX translation.")
        axis = len(leading)
        order = np.arange(self.shape[axis])
        if not (indices := order[item].copy()).size:
            return
        value = convert_to_tensor(self.graph, value).astype(self.dtype).expand_like(self[key])
        value = value if indices.ndim else value[*leading, None]
        order[indices] = len(order) + np.arange(indices.size).reshape(indices.shape)
        combined: Traced = np.concatenate([self, value], axis=axis)
        self.name = combined.take(order, axis=axis).name


def _is_full_slice(item: Any) -> bool:
    return isinstance(item, slice) and item == slice(None)


def convert_to_tensor(graph: Graph, value: Traced) -> Traced:
    if isinstance(value, Tensor):
        return value
    array = np.asarray(value)
    return Tensor(graph, graph.add_constant(array), array.shape, array.dtype)


def find_graph(*values: Traced) -> Graph:
    return next(value.graph for value in values if isinstance(value, Tensor))


def run_loop(
    update_state: Callable[..., tuple[Traced, Sequence[Traced]]],
    initial_state: Sequence[Traced],
    template: Tensor,
    max_iterations: int,
) -> list[Traced]:
    """Return the state after an ONNX loop. All its entries are float64 and like ``template``.

    ``update_state(iteration, *state)`` returns a mask of the unfinished elements, and the next
    state. A finished element keeps its state, so that it does not depend on the other rows.
    """
    graph, shape = template.graph, template.shape

    def create_variable(shape: Shape, dtype: Any) -> Traced:
        return Tensor(graph, graph.generate_name("Loop"), shape, dtype)

    def describe_variable(item: Tensor) -> Any:
        return graph.make_value_info(item.name, item.dtype, [None] * item.ndim)

    initial = [convert_to_tensor(graph, item).expand_like(template) for item in initial_state]
    initial.append(convert_to_tensor(graph, True).expand_like(template))
    iteration, condition = create_variable((), np.int64), create_variable((), bool)
    *state, is_active = variables = [create_variable(shape, item.dtype) for item in initial]
    with graph.collect_subgraph() as nodes:
        is_unfinished, updated = update_state(iteration.astype(float), *state)
        updated = [np.where(is_active, *pair) for pair in zip(updated, state, strict=True)]
        is_unfinished = is_unfinished & is_active
        count = is_unfinished.astype(float).apply_operator("ReduceSum", shape=(), keepdims=0)
        body_outputs = [count > 0, *updated, is_unfinished]
    body = graph.onnx.helper.make_graph(
        nodes,
        graph.generate_name("Body"),
        list(map(describe_variable, [iteration, condition, *variables])),
        list(map(describe_variable, body_outputs)),
    )
    inputs = [convert_to_tensor(graph, item).name for item in (max_iterations, True, *initial)]
    outputs = [create_variable(shape, item.dtype) for item in initial]
    graph.append_node("Loop", inputs, [item.name for item in outputs], body=body)
    return outputs[:-1]
