"""The fitted model, its predictions and its SHAP values."""
