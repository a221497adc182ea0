"""Exchange models with XGBoost, pfl and ONNX, list their trees, and explain them with shap."""

from sgbt.io.listing import to_table, to_text
from sgbt.io.onnx import to_onnx
from sgbt.io.pfl import from_pfl, to_pfl
from sgbt.io.shap_explanation import to_shap_explanation
from sgbt.io.xgboost_export import to_xgboost
from sgbt.io.xgboost_import import from_xgboost

__all__ = [
    "from_pfl",
    "from_xgboost",
    "to_onnx",
    "to_pfl",
    "to_shap_explanation",
    "to_table",
    "to_text",
    "to_xgboost",
]
