"""Apply a prediction method to parts of X: lazily for Dask, and in turn for many outputs."""

import copy
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, cast

import numpy as np

from sgbt._utils.arrays import split_into_chunks
from sgbt._utils.dask import is_dask_collection, list_partitions
from sgbt._utils.imports import import_extra
from sgbt.data.table import MatrixTable, RowSubset

# With up to this many outputs of all chains, the temporary arrays are no larger than a typical X.
_MAX_UNCHUNKED_OUTPUTS = 16
_VALUES_PER_CHUNK = 2**24


def _list_arrays(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple) else [result]


def _restore_structure(template: Any, arrays: list[Any]) -> Any:
    if not isinstance(template, tuple):
        return arrays[0]
    return getattr(template, "_make", tuple)(arrays)


def _replace_length(shape: tuple[int, ...], axis: int, length: Any) -> tuple[Any, ...]:
    return *shape[:axis], length, *shape[axis + 1 :]


def _predict_partition(call: Callable[[Any], Any], empty: list[Any], X: Any) -> list[Any]:
    if not X.shape[0]:
        return empty
    arrays = zip(_list_arrays(call(X)), empty, strict=True)
    return [array.astype(template.dtype, copy=False) for array, template in arrays]


def _predict_lazily(call: Callable[[Any], Any], X: Any, n_columns: int, axis: int) -> Any:
    dask, dask_array = import_extra("dask", "dask"), import_extra("dask.array", "dask")
    # One row gives the result's shapes and dtypes, and raises any error that all rows would.
    template = call(MatrixTable(np.ones((1, n_columns))))
    empty = [array.take([], axis) for array in _list_arrays(template)]
    predict = dask.delayed(partial(_predict_partition, call, empty), traverse=False)
    results = list(map(predict, list_partitions(X)))
    lengths = X.chunks[0] if hasattr(X, "chunks") else [np.nan] * len(results)
    arrays = []
    for index, array in enumerate(empty):
        blocks = [
            dask_array.from_delayed(
                result[index], _replace_length(array.shape, axis, length), array.dtype
            )
            for result, length in zip(results, lengths, strict=True)
        ]
        arrays.append(dask_array.concatenate(blocks, axis, allow_unknown_chunksizes=True))
    return _restore_structure(template, arrays)


def _predict_in_chunks(call: Callable[[Any], Any], table: Any, max_rows: int, axis: int) -> Any:
    if len(chunks := split_into_chunks(len(table), max_rows)) == 1:
        return call(table)
    outputs: list[Any] = []
    for chunk in chunks:
        result = call(RowSubset(table, np.arange(chunk.start, chunk.stop)))
        outputs = outputs or [
            np.empty(_replace_length(array.shape, axis, len(table)), array.dtype)
            for array in _list_arrays(result)
        ]
        for output, array in zip(outputs, _list_arrays(result), strict=True):
            output[(slice(None),) * axis + (chunk,)] = array
    return _restore_structure(result, outputs)


def _call_method(estimator: Any, name: str, arguments: Any, options: Any, X: Any) -> Any:
    return getattr(estimator, name)(X, *arguments, **options)


def map_rows[Method: Callable[..., Any]](axis: int = 0) -> Callable[[Method], Method]:
    """Decorate a method that returns an array, or a tuple of them, with the rows on ``axis``."""

    def decorate(method: Method) -> Method:
        @wraps(method)
        def call_method(self: Any, X: Any, *arguments: Any, **options: Any) -> Any:
            if (model := vars(self).get("model_")) is None:
                return method(self, X, *arguments, **options)
            if is_dask_collection(X):
                # The copy keeps the model of this call if the estimator is fitted again.
                call = partial(_call_method, copy.copy(self), method.__name__, arguments, options)
                return _predict_lazily(call, X, len(model.columns), axis)
            if (n_outputs := model.loss.n_outputs * len(model.chains)) <= _MAX_UNCHUNKED_OUTPUTS:
                return method(self, X, *arguments, **options)
            return _predict_in_chunks(
                lambda table: method(self, table, *arguments, **options),
                self._read_table(X),
                _VALUES_PER_CHUNK // n_outputs,
                axis,
            )

        return cast(Method, call_method)

    return decorate
