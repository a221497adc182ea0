"""Plots in scikit-learn's ``Display`` style. They need the extra ``sgbt[plot]``."""

from sgbt.plotting.survival import SurvivalCurveDisplay
from sgbt.plotting.training import ImportanceDisplay, LearningCurveDisplay, PrivacyDisplay
from sgbt.plotting.uncertainty import CoverageDisplay, IntervalDisplay, RejectionDisplay

__all__ = [
    "CoverageDisplay",
    "ImportanceDisplay",
    "IntervalDisplay",
    "LearningCurveDisplay",
    "PrivacyDisplay",
    "RejectionDisplay",
    "SurvivalCurveDisplay",
]
