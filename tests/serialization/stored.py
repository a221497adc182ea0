"""The models stored in ``models/``. Run this module to add those of a new format version."""

import json
import pickle
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from sgbt import Feature
from sgbt.serialization.model_schema import FORMAT_VERSION
from sgbt.uncertainty.quantiles import NotCalibratedError
from tests.helpers import make_estimators, make_mixed_frame, make_target

MODEL_DIRECTORY = Path(__file__).with_name("models")
ROWS = pd.DataFrame(
    {
        "a": [-1.2, 0.3, 9],
        "b": [0.5, np.nan, -1],
        "c": [0.1, -2, 1],
        "city": ["Oslo", None, "Quito"],
        "flag": [True, False, True],
    }
)
METHODS = [
    "predict",
    "predict_proba",
    "decision_function",
    "apply",
    "predict_contributions",
    "predict_interval",
    "predict_set",
    "predict_members",
    "novelty_score",
]


def compute_all_outputs(model, X):
    results = {"importances": model.feature_importances_}
    for name in METHODS:
        if hasattr(model, name):
            with suppress(NotCalibratedError):
                results[name] = getattr(model, name)(X)
    if hasattr(model, "predict_uncertainty"):
        results |= model.predict_uncertainty(X)._asdict()
    return results | {"staged": np.array(list(model.staged_predict(X)))}


def fit_small_models():
    X, y = make_mixed_frame(60)
    *non_private_models, private_model = make_estimators()
    features = [Feature("a", (-3, 3)), Feature("city", categories=["Oslo", "Lima"])]
    private_model.set_params(epsilon=20.0, features=features, classes=[0, 1], noise_seed=0)
    return [
        model.set_params(n_estimators=3, max_depth=2).fit(X, make_target(model, y))
        for model in [*non_private_models, private_model]
    ]


if __name__ == "__main__":
    output_directory = MODEL_DIRECTORY / f"v{FORMAT_VERSION}"
    output_directory.mkdir(parents=True)
    for model in fit_small_models():
        path = output_directory / f"{type(model).__name__}.json"
        model.save_model(path)
        path.with_suffix(".pickle").write_bytes(pickle.dumps(model, protocol=5))
        expected = {
            name: result.tolist() for name, result in compute_all_outputs(model, ROWS).items()
        }
        path.with_suffix(".expected").write_text(json.dumps(expected) + "\n")
