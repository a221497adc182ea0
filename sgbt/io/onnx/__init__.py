"""Write a model as an ONNX graph.

The library's own NumPy code is *traced*: it runs on a `Tensor`, which records each operation as
ONNX nodes. Only steps that select rows by their values are written again in this package.
"""

from sgbt.io.onnx.export import to_onnx

__all__ = ["to_onnx"]
