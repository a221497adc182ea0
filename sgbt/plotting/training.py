"""Plots of learning curves, feature importances and the privacy-utility trade-off."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import clone
from sklearn.metrics import check_scoring
from sklearn.preprocessing import normalize

from sgbt._utils.arrays import Array
from sgbt.io.exporting import get_column_names, get_fitted_model
from sgbt.plotting.display import Display


@dataclass(kw_only=True, eq=False)
class LearningCurveDisplay(Display):
    """The loss of each chain by boosting iteration.

    ``curves`` maps (name, chain index) to iterations and losses, of shape (2, n_points).
    """

    curves: dict[tuple[str, int], Array]

    @classmethod
    def from_estimator(cls, estimator: Any, *, ax: Any = None) -> Self:
        """Plot the ``history_`` of a fitted estimator."""
        get_fitted_model(estimator)
        points = defaultdict(list)
        for record in estimator.history_:
            for key, name in [("train_loss", "training"), ("validation_loss", "held out")]:
                if key in record:
                    n_trees = (
                        record["round"] + 1 if "round" in record else record["validation_trees"]
                    )
                    points[name, record.get("chain", 0)].append((n_trees, record[key]))
        if not points:
            raise ValueError(
                "history_ contains no losses. Fit with X_val, or with early_stopping=True."
            )
        return cls(
            curves={key: np.transpose(curve_points) for key, curve_points in points.items()}
        ).plot(ax)

    def _draw_axes(self, ax: Any) -> None:
        for (name, chain), curve in self.curves.items():
            ax.plot(
                *curve,
                color="C0" if name == "training" else "C1",
                linewidth=1,
                label=None if chain else name,
            )
        ax.set(xlabel="Boosting iteration", ylabel="Mean loss")
        ax.legend()


@dataclass(kw_only=True, eq=False)
class ImportanceDisplay(Display):
    """The ``importances`` of the most important features, labelled with their ``names``."""

    names: list[str]
    importances: Array
    measure: str

    @classmethod
    def from_estimator(
        cls, estimator: Any, X: Any = None, *, max_features: int = 20, ax: Any = None
    ) -> Self:
        """Plot ``feature_importances_`` or, given rows ``X``, their mean absolute contributions."""
        n_targets = get_fitted_model(estimator).loss.n_targets
        measure, values = "Fraction of total gain", estimator.feature_importances_
        if X is not None and n_targets > 1:
            # Each target has its own unit, so each gets the same total.
            mean_contributions = np.abs(estimator.predict_contributions(X)).mean(axis=0)[:, :-1]
            measure = "Fraction of absolute contributions, averaged over the targets"
            values = normalize(mean_contributions, "l1").mean(axis=0)
        elif X is not None:
            mean_contributions = np.abs(estimator.predict_contributions(X)).mean(axis=0)[:-1]
            measure = "Mean absolute contribution"
            values = mean_contributions.reshape(len(mean_contributions), -1).sum(axis=1)
        top_indices = np.argsort(-values, kind="stable")[:max_features]
        names = get_column_names(estimator)
        return cls(
            names=[names[index] for index in top_indices],
            importances=values[top_indices],
            measure=measure,
        ).plot(ax)

    def _draw_axes(self, ax: Any) -> None:
        y_positions = -np.arange(len(self.names))
        ax.barh(y_positions, self.importances)
        ax.set_yticks(y_positions, self.names, parse_math=False)
        ax.set(xlabel=self.measure)


@dataclass(kw_only=True, eq=False)
class PrivacyDisplay(Display):
    """A federated estimator's test score against epsilon.

    ``scores`` has shape (n_epsilons, n_repeats).
    """

    epsilons: Array
    scores: Array
    score_without_privacy: float
    score_name: str

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: Any,
        X_test: Any,
        y_test: Any,
        *,
        epsilons: Sequence[float] = (0.1, 0.3, 1, 3, 10),
        scoring: Any = None,
        n_repeats: int = 3,
        client_ids: Any = None,
        ax: Any = None,
    ) -> Self:
        """Fit clones of ``estimator`` at each epsilon and without privacy, and plot their scores.

        The plot itself is not private, so use public or synthetic data.
        """
        scorer = check_scoring(estimator, scoring)

        def compute_test_score(epsilon: float | None) -> float:
            fitted_estimator = (
                clone(estimator).set_params(epsilon=epsilon).fit(X, y, client_ids=client_ids)
            )
            return float(scorer(fitted_estimator, X_test, y_test))

        return cls(
            epsilons=np.array(epsilons),
            scores=np.array(
                [[compute_test_score(epsilon) for _ in range(n_repeats)] for epsilon in epsilons]
            ),
            score_without_privacy=compute_test_score(None),
            score_name=f"Test {scoring}" if isinstance(scoring, str) else "Test score",
        ).plot(ax)

    def _draw_axes(self, ax: Any) -> None:
        ax.plot(self.epsilons, self.scores.mean(axis=1), "o-", label="private")
        ax.fill_between(
            self.epsilons,
            self.scores.min(axis=1),
            self.scores.max(axis=1),
            alpha=0.25,
            label="range over repeats",
        )
        ax.axhline(self.score_without_privacy, linestyle="--", color="0.4", label="without privacy")
        ax.set(xscale="log", xlabel="Epsilon (smaller is more private)", ylabel=self.score_name)
        ax.legend()
