"""Convert the fitted state of an older format version to the current one.

A migration takes and returns plain dicts and lists, and imports no schema or runtime class, so it
never has to change once it is released.
"""

from typing import Any

from sgbt.serialization.model_schema import FORMAT_VERSION

_KEYS_RENAMED_IN_V2 = {
    "averaged_share": "averaging_fraction",
    "bands": "bins",
    "emptiness": "density_model",
    "errors": "residual_model",
    "folds": "fold_digest",
    "learnt_missing": "features_with_missing_values",
    "log_size": "knot",
    "n_draws": "effective_sample_size",
    "shrink": "shrinkage_factors",
    "sizes": "scale_model",
    "start": "baseline_prediction",
    "table": "lookup_table",
}


def _rename_keys(document: Any, new_names: dict[str, str]) -> Any:
    if isinstance(document, list):
        return [_rename_keys(item, new_names) for item in document]
    if isinstance(document, dict):
        return {
            new_names.get(key, key): _rename_keys(value, new_names)
            for key, value in document.items()
        }
    return document


def migrate_v1_to_v2(state: dict[str, Any]) -> dict[str, Any]:
    state = state | {
        key: _rename_keys(state[key], _KEYS_RENAMED_IN_V2)
        for key in state.keys() & {"model", "calibration"}
    }
    if (calibration := state.get("calibration")) is not None:
        zero = {"dtype": "float64", "shape": [1], "data": "AAAAAAAAAAA="}
        identity = {"latent": zero, "values": zero, "is_integer": False, "is_non_negative": False}
        residual_model = calibration.pop("residual_model")
        calibration["distribution_model"] = residual_model and {
            "residual_model": residual_model,
            "target_map": identity,
        }
        calibration["conformal"] = {
            "tables": [[calibration.pop("true_chances")]],
            "columns": [],
            "keys": {"dtype": "float64", "shape": [0, 0], "data": ""},
            "trackers": [],
        }
    return state


_MIGRATIONS = {1: migrate_v1_to_v2}


def check_format_version(version: Any, source: str) -> None:
    """Raise a ValueError that names ``source`` unless this release can read ``version``."""
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"{source} has the format version {version!r}, and this sgbt reads versions 1 to "
            f"{FORMAT_VERSION}. Upgrade sgbt to read a newer version."
        )


def migrate_state(state: dict[str, Any], version: int) -> dict[str, Any]:
    """Return ``state``, which has the format ``version``, in the current format."""
    for source_version in range(version, FORMAT_VERSION):
        state = _MIGRATIONS[source_version](state)
    return state
