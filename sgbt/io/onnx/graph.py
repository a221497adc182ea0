"""Collect the nodes, constants, inputs and outputs of an ONNX model, by tensor name."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array

ML_DOMAIN = "ai.onnx.ml"


def _collect_input_names(node: Any) -> set[str]:
    """Return the names that ``node`` reads, including those in the body of a loop."""
    body_nodes = (item for attribute in node.attribute for item in attribute.g.node)
    return set(node.input).union(*map(_collect_input_names, body_nodes))


class Graph:
    """``functions`` maps each NumPy or SciPy function that can be traced to its implementation."""

    def __init__(self, onnx: Any, functions: Mapping[Any, Callable[..., Any]]) -> None:
        self.onnx, self.functions = onnx, functions
        self._nodes: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._constants: list[Any] = []
        self._tensor_names: set[str] = set()
        # Equal constants and equal nodes are stored once, which chains and targets often repeat.
        self._constant_names: dict[object, str] = {}
        self._node_names: dict[object, str] = {}

    def reserve_name(self, name: str) -> str:
        """Return ``name`` with as many underscores appended as make it unique in the graph."""
        while name in self._tensor_names:
            name += "_"
        self._tensor_names.add(name)
        return name

    def generate_name(self, prefix: str) -> str:
        return self.reserve_name(f"sgbt/{prefix}/{len(self._tensor_names)}")

    def get_element_type(self, dtype: Any) -> int:
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def make_value_info(self, name: str, dtype: Any, shape: Sequence[int | str | None]) -> Any:
        return self.onnx.helper.make_tensor_value_info(name, self.get_element_type(dtype), shape)

    def add_input(self, name: str, dtype: Any, n_columns: int) -> None:
        self._inputs.append(self.make_value_info(name, dtype, ["n", n_columns]))

    def add_output(self, name: str, source: str, dtype: Any, row_shape: Sequence[int]) -> None:
        name = self.reserve_name(name)
        self.append_node("Identity", [source], [name])
        self._outputs.append(self.make_value_info(name, dtype, ["n", *row_shape]))

    def add_constant(self, values: Array) -> str:
        key = values.dtype, values.shape, values.tobytes()
        if key not in self._constant_names:
            name = self._constant_names[key] = self.generate_name("Constant")
            self._constants.append(self.onnx.numpy_helper.from_array(values, name))
        return self._constant_names[key]

    def append_node(
        self, operator: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: Any
    ) -> None:
        self._nodes.append(self.onnx.helper.make_node(operator, inputs, outputs, **attributes))

    def add_node(self, operator: str, inputs: Sequence[str], **attributes: Any) -> str:
        """Return the name of the output of a node, which is added unless an equal one exists."""
        # The attributes of trees and label encoders are too large for a key.
        key = object() if "domain" in attributes else (operator, *inputs, repr(attributes))
        if key not in self._node_names:
            self._node_names[key] = self.generate_name(operator)
            self.append_node(operator, inputs, [self._node_names[key]], **attributes)
        return self._node_names[key]

    @contextmanager
    def collect_subgraph(self) -> Iterator[list[Any]]:
        """Yield a list that receives the nodes that are added inside the context."""
        outer_nodes, outer_names = self._nodes, self._node_names
        self._nodes, self._node_names = [], dict(outer_names)
        try:
            yield self._nodes
        finally:
            self._nodes, self._node_names = outer_nodes, outer_names

    def build_model(self, name: str) -> Any:
        """Return the ``ModelProto``, without the nodes and constants that no output needs."""
        used_names, nodes = {output.name for output in self._outputs}, []
        for node in reversed(self._nodes):
            if used_names.intersection(node.output):
                used_names |= _collect_input_names(node)
                nodes.append(node)
        constants = [constant for constant in self._constants if constant.name in used_names]
        helper = self.onnx.helper
        return helper.make_model(
            helper.make_graph(nodes[::-1], name, self._inputs, self._outputs, constants),
            producer_name="sgbt",
            ir_version=8,
            opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid(ML_DOMAIN, 3)],
        )
