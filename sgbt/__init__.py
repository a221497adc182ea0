"""Gradient boosting with calibrated uncertainty, and federated training with privacy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from sgbt.estimators.federated import FederatedGBDTClassifier, FederatedGBDTRegressor
    from sgbt.estimators.persistence import load_model
    from sgbt.estimators.sglb import SGLBClassifier, SGLBRegressor
    from sgbt.estimators.unwrapping import calibrate, predict_distribution, unwrap
    from sgbt.federated.options import ClippingBound, Feature, ReportFormat
    from sgbt.uncertainty.distribution import PredictiveDistribution

# Names are imported on first use, so that workers and federated clients never import scikit-learn.
_MODULES_BY_NAME = {
    "ClippingBound": "sgbt.federated.options",
    "Feature": "sgbt.federated.options",
    "FederatedGBDTClassifier": "sgbt.estimators.federated",
    "FederatedGBDTRegressor": "sgbt.estimators.federated",
    "PredictiveDistribution": "sgbt.uncertainty.distribution",
    "ReportFormat": "sgbt.federated.options",
    "SGLBClassifier": "sgbt.estimators.sglb",
    "SGLBRegressor": "sgbt.estimators.sglb",
    "calibrate": "sgbt.estimators.unwrapping",
    "load_model": "sgbt.estimators.persistence",
    "predict_distribution": "sgbt.estimators.unwrapping",
    "unwrap": "sgbt.estimators.unwrapping",
}
__all__ = [
    "ClippingBound",
    "Feature",
    "FederatedGBDTClassifier",
    "FederatedGBDTRegressor",
    "PredictiveDistribution",
    "ReportFormat",
    "SGLBClassifier",
    "SGLBRegressor",
    "calibrate",
    "load_model",
    "predict_distribution",
    "unwrap",
]


def __getattr__(name: str) -> Any:
    if name in ("io", "losses", "metrics", "plotting"):
        return import_module(f"sgbt.{name}")
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'sgbt' has no attribute {name!r}")
    return getattr(import_module(_MODULES_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
