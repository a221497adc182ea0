"""Save and load estimators, as files and as pickles."""

import datetime
import hashlib
import json
from collections.abc import Generator, Iterable, Mapping
from copy import copy
from dataclasses import fields
from typing import Any, SupportsFloat

import numpy as np
from sklearn.base import is_classifier

import sgbt
from sgbt._utils.constraints import check_parameters
from sgbt.data.scalars import is_missing, measure_scalar
from sgbt.federated.options import ClippingBound, Feature, ReportFormat
from sgbt.losses import Loss
from sgbt.losses.classification import LogitLossAdapter
from sgbt.losses.multi_target import get_target_loss
from sgbt.serialization import model_schema
from sgbt.serialization.conversion import (
    FITTED_NAMES,
    encode_state,
    is_builtin_loss,
    pack_record,
    unpack_record,
    unpack_state,
)
from sgbt.serialization.encoding import decode_struct, encode_struct, translate_decoding_errors
from sgbt.serialization.files import PathLike, read_versioned_document, write_document
from sgbt.serialization.migrations import check_format_version, migrate_state

_FORMAT = "sgbt model"
_REQUIRED_STATE = {
    "SGLBRegressor": ["calibration"],
    "SGLBClassifier": ["calibration"],
    "FederatedGBDTRegressor": ["privacy_report", "n_rounds"],
    "FederatedGBDTClassifier": ["privacy_report", "n_rounds"],
}
# The classes in encoded parameters, by their tag or name in a model file.
_OPTION_TYPES = {cls.__name__: cls for cls in (ClippingBound, Feature, ReportFormat)}
_SCALAR_TYPES = {cls.__name__: cls for cls in (float, int, bool)}
_TIME_TYPES: dict[str, Any] = {"instant": np.datetime64, "duration": np.timedelta64}


def save_estimator(estimator: Any, path: PathLike) -> None:
    check_parameters(estimator)
    name = next(cls.__name__ for cls in type(estimator).__mro__ if cls.__name__ in _REQUIRED_STATE)
    keys = getattr(sgbt, name)().get_params(deep=False)
    parameters = {key: getattr(estimator, key) for key in keys}
    # These can be arbitrary objects. Prediction needs none of them, and the model has its seed.
    for key in parameters.keys() & {"cv", "random_state"}:
        parameters[key] = parameters[key] if hasattr(parameters[key], "__int__") else None
    if callable(parameters["scoring"]):
        parameters["scoring"] = "loss"
    state = encode_state(vars(estimator))
    for label in state.get("classes", {}).get("labels", ()):
        if not isinstance(label, str | int | float):
            raise ValueError(
                f"A model file cannot hold the class label {label!r} of type "
                f"{type(label).__name__}. Fit with text or numbers, or pickle the estimator."
            )
    content = {
        "estimator": name,
        "written_by": sgbt.__version__,
        "parameters": {key: encode_parameter(value) for key, value in parameters.items()},
        "state": state,
    }
    write_document(path, _FORMAT, content)


def save_snapshot(estimator: Any, attributes: dict[str, Any], path: PathLike) -> None:
    """Save a copy of ``estimator`` that has the fitted ``attributes``."""
    snapshot = copy(estimator)
    vars(snapshot).update(attributes)
    save_estimator(snapshot, path)


def hash_parameters(estimator: Any) -> str:
    """Return a digest of the parameters that a resumed fit must not change."""
    parameters = estimator.get_params(deep=False)
    names = parameters.keys() - {"n_jobs", "verbose", "random_state"}
    document = {name: encode_parameter(parameters[name]) for name in names}
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def get_pickle_state(estimator: Any) -> dict[str, Any]:
    """Return the estimator's attributes, with the fitted ones in the format of a model file."""
    state = {name: value for name, value in vars(estimator).items() if name not in FITTED_NAMES}
    if not hasattr(estimator, "model_"):
        return state
    if isinstance(state.get("cv"), Generator):
        # The fit has exhausted it, and it cannot be pickled.
        state["cv"] = None
    loss = get_target_loss(estimator.model_.loss)
    loss = loss.loss if isinstance(loss, LogitLossAdapter) else loss
    is_builtin = is_builtin_loss(estimator.model_.loss)
    fitted = encode_state(vars(estimator), omit_loss=not is_builtin)
    stored = {"version": model_schema.FORMAT_VERSION, "state": fitted}
    return state | {"_fitted": stored | {"loss": None if is_builtin else loss}}


def set_pickle_state(estimator: Any, state: dict[str, Any]) -> None:
    vars(estimator).update(state)
    if fitted := vars(estimator).pop("_fitted", None):
        check_format_version(fitted["version"], "The pickle")
        with translate_decoding_errors("The pickle"):
            document = migrate_state(fitted["state"], fitted["version"])
            struct = decode_struct(document, model_schema.FittedState)
            vars(estimator).update(unpack_state(struct, is_classifier(estimator), fitted["loss"]))


def load_model(path: PathLike) -> Any:
    """Read an estimator that ``save_model`` wrote. This runs no code from the file.

    Parameters
    ----------
    path : str or path-like
        The file.

    Returns
    -------
    estimator
        The fitted estimator.

    Raises
    ------
    ValueError
        If the file is invalid, was edited, or comes from a newer version of sgbt.
    """
    content, version = read_versioned_document(path, _FORMAT)
    with translate_decoding_errors(str(path)):
        state = migrate_state(content["state"], version)
        file = decode_struct(content | {"state": state}, model_schema.ModelFile)
        if not state.keys() >= set(required := _REQUIRED_STATE[file.estimator]):
            raise ValueError(f"the state of a {file.estimator} needs {required}")
        parameters = {key: decode_parameter(value) for key, value in file.parameters.items()}
        estimator = getattr(sgbt, file.estimator)(**parameters)
        check_parameters(estimator)
        vars(estimator).update(unpack_state(file.state, is_classifier(estimator)))
    return estimator


def encode_parameter(value: Any) -> Any:
    """Return ``value`` as JSON. A type that JSON lacks becomes ``{tag: content}``."""
    if isinstance(value, datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64):
        kind, microseconds = measure_scalar(value, "")
        return {kind: int(microseconds)}
    if isinstance(value, np.generic):
        return encode_parameter(value.item())
    if isinstance(value, str | int):
        return value
    if isinstance(value, Loss):
        return {"loss": encode_struct(pack_record(value))}
    if isinstance(value, type):
        return {"kind": value.__name__}
    if type(value) in _OPTION_TYPES.values():
        names = [field.name for field in fields(value)]
        content = {name: encode_parameter(getattr(value, name)) for name in names}
        return {type(value).__name__: content}
    if isinstance(value, Mapping):
        return {"dict": encode_parameter(map(list, value.items()))}
    if isinstance(value, Iterable):
        items = [encode_parameter(item) for item in value]
        return {"tuple": items} if isinstance(value, tuple) else items
    if is_missing(value):
        return None
    if not isinstance(value, SupportsFloat):
        raise ValueError(
            f"A model file cannot hold the {type(value).__name__} {value!r} in a parameter. "
            "Convert it to text or a number, or pickle the estimator."
        )
    return float(value)


def decode_parameter(document: Any) -> Any:
    if isinstance(document, list):
        return [decode_parameter(item) for item in document]
    if not isinstance(document, dict):
        return document
    [(tag, content)] = document.items()
    if tag == "tuple":
        return tuple(decode_parameter(content))
    if tag == "dict":
        return dict(decode_parameter(content))
    if tag == "loss":
        return unpack_record(decode_struct(content, model_schema.Loss))
    if tag == "kind":
        return _SCALAR_TYPES[content]
    if tag in _TIME_TYPES:
        return _TIME_TYPES[tag](content, "us")
    return _OPTION_TYPES[tag](**{name: decode_parameter(item) for name, item in content.items()})
