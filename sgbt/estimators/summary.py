"""The table that a notebook shows below a fitted estimator's parameters."""

from collections import Counter
from collections.abc import Iterator
from html import escape
from typing import Any

import numpy as np

from sgbt.data.scalars import KIND_NAMES
from sgbt.uncertainty.calibration import CalibratedModel
from sgbt.uncertainty.quantiles import NotCalibratedError

_MAX_LISTED_ITEMS = 5
_CONFIDENCE_LEVELS = (0.99, 0.95, 0.9, 0.8)


def _describe_calibration(calibrated: CalibratedModel) -> str:
    output = "Prediction sets" if calibrated.model.loss.is_classification else "Intervals"
    for level in _CONFIDENCE_LEVELS:
        try:
            calibrated.check_confidence_level(level)
        except NotCalibratedError:
            continue
        return f"{output} are available at the {level:.0%} level and below."
    return f"{output} are not available. Call calibrate(X, y) with new rows."


def _list_summary_rows(estimator: Any) -> Iterator[tuple[str, str]]:
    model, importances = estimator.model_, estimator.feature_importances_
    n_trees = sum(len(chain.trees) for chain in model.chains)
    chains = f" in {len(model.chains)} chains" * (len(model.chains) > 1)
    yield "Trees", f"{n_trees:,}{chains}"
    kinds = Counter(KIND_NAMES.get(column.kind, "no values") for column in model.columns)
    yield "Columns", ", ".join(f"{count:,} with {kind}" for kind, count in kinds.items())
    if hasattr(estimator, "classes_"):
        labels = estimator.classes_[:_MAX_LISTED_ITEMS].tolist()
        n_others = len(estimator.classes_) - len(labels)
        yield "Classes", ", ".join(map(str, labels)) + f" and {n_others:,} more" * (n_others > 0)
    names = getattr(estimator, "feature_names_in_", None)
    ranked = np.argsort(-importances, kind="stable")[:_MAX_LISTED_ITEMS]
    importance_labels = (
        f"{f'column {index}' if names is None else names[index]} ({importances[index]:.0%})"
        for index in ranked[importances[ranked] > 0]
    )
    yield "Largest split gains", ", ".join(importance_labels) or "none"
    yield "Calibration", _describe_calibration(CalibratedModel(model, estimator.calibration_, 1))
    if hasattr(estimator, "privacy_report_"):
        yield "Privacy", str(estimator.privacy_report_ or "Not differentially private.")


def create_summary_html(estimator: Any) -> str:
    """Return an HTML table, or nothing if ``estimator`` is not fitted."""
    if not estimator.__sklearn_is_fitted__():
        return ""
    style = 'style="text-align: left; padding: 0.2em 0.6em"'
    rows = (
        f"<tr><th {style}>{name}</th><td {style}>{escape(text)}</td></tr>"
        for name, text in _list_summary_rows(estimator)
    )
    return f'<table class="sgbt-summary">{"".join(rows)}</table>'
