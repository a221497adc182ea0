"""Score the model on the clients' held-out rows after each tree."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array
from sgbt._utils.random import StreamId
from sgbt.backends.base import Scores
from sgbt.federated.messages import MetricsRequest, Request, RowStatisticRequest
from sgbt.federated.server.job import TrainingJob
from sgbt.losses import Loss
from sgbt.uncertainty.class_statistics import LOGIT_EDGES, ClassHistogram, compute_mean_auc

# Each name of ``scoring``, with the metric that it is a function of, and that function. The mean
# squared error orders models as R² does.
_REGRESSION_SCORES: dict[str | None, tuple[str, Any]] = {
    None: ("mse", np.negative),
    "r2": ("mse", np.negative),
    "neg_mean_squared_error": ("mse", np.negative),
    "neg_root_mean_squared_error": ("mse", lambda mse: -np.sqrt(mse)),
    "neg_mean_absolute_error": ("mae", np.negative),
}
_CLASSIFICATION_SCORES: dict[str | None, tuple[str, Any]] = {
    None: ("accuracy", np.positive),
    "accuracy": ("accuracy", np.positive),
    "neg_log_loss": ("log_loss", np.negative),
    "roc_auc": ("roc_auc", np.positive),
    "roc_auc_ovr": ("roc_auc", np.positive),
}


def check_scoring(scoring: Any, loss: Loss | None) -> None:
    """Raise a ValueError unless sums can serve ``scoring``. ``loss`` is None for a classifier."""
    scores = _CLASSIFICATION_SCORES if loss is None else _REGRESSION_SCORES
    names = ["loss", *([] if loss is not None and loss.is_censored else scores)]
    if scoring not in names:
        raise ValueError(
            f"scoring={scoring!r} cannot be computed from the clients' sums. Use one of {names}."
        )


def label_metrics(loss: Loss, overall: Array, per_client: Array) -> dict[str, float]:
    """Name the means of `Loss.compute_metrics` over all rows, and over the clients' means."""
    names = [*loss.metric_names, *(f"per_client_{name}" for name in loss.metric_names)]
    return dict(zip(names, [*overall.tolist(), *per_client.tolist()], strict=True))


class ValidationScorer:
    """Scores each model in the exchange after its last tree, so that scoring adds no exchange."""

    def __init__(self, job: TrainingJob) -> None:
        self._scores: Scores = {}
        self._job, self._n_initial_trees = job, len(job.config.chain.trees)
        if job.validation_session is not None:
            job.validation_session.config = replace(job.config, category_dropout=())
        # A warm start also scores its initial model.
        self._n_scored_trees = 0
        scores = _CLASSIFICATION_SCORES if job.loss.is_classification else _REGRESSION_SCORES
        score: tuple[str | None, Any] = scores.get(job.settings.scoring, (None, None))
        self._metric, self._convert_metric = score
        self._requests: list[Request] = [MetricsRequest()]
        if self._metric == "roc_auc":
            n_classes = len(job.schema.classes)
            histogram = ClassHistogram(n_classes=n_classes, edges=LOGIT_EDGES, has_other_rows=True)
            self._requests.append(RowStatisticRequest.from_statistic(histogram))

    def collect_scores(self, is_final: bool) -> Scores:
        """Return the metrics that no earlier call returned.

        They may lag behind the model to save an exchange, unless ``is_final``.
        """
        if is_final:
            self.run_round([], None, stage="validation")
        scores, self._scores = self._scores, {}
        return scores

    def run_round(
        self,
        requests: Sequence[Request],
        cohort: Array | None,
        starts_pass: bool = True,
        **record: Any,
    ) -> list[Array]:
        """Call `ServerSession.run_round`, and score the current model if it is new."""
        session, validation = self._job.session, self._job.validation_session
        n_trees = self._n_initial_trees + len(session.trees)
        if n_trees == self._n_scored_trees:
            return session.run_round(requests, cohort, starts_pass, **record) if requests else []
        self._n_scored_trees = n_trees
        if validation is None:
            totals = session.run_round([*requests, *self._requests], cohort, **record)
            totals, (sums, *histograms) = totals[: len(requests)], totals[len(requests) :]
        else:
            validation.trees, validation_cohort = session.trees, None
            if size := self._job.settings.val_cohort_size:
                rng = self._job.streams.create_generator(StreamId.VALIDATION, n_trees)
                validation_cohort = rng.choice(validation.aggregator.n_clients, size, replace=False)
            sums, *histograms = validation.run_round(self._requests, validation_cohort, **record)
            if not requests:
                session.history.append(validation.history[-1])
            totals = session.run_round(requests, cohort, starts_pass, **record) if requests else []
        if sums[0] > 0:
            self._scores[n_trees] = self._compute_metrics(sums[:4], sums[4:], histograms)
            session.history[-1] |= {"validation_trees": n_trees} | self._scores[n_trees]
        return totals

    def _compute_metrics(
        self, row_sums: Array, client_sums: Array, histograms: list[Array]
    ) -> dict[str, float]:
        # Clients measure errors in a unit that is 1 for a classifier.
        units = self._job.loss.get_metric_unit(self._job.config.chain.scaling) ** np.array([1, 2])
        overall, per_client = (sums[2:] / sums[0] * units for sums in (row_sums, client_sums))
        metrics = {"loss": float(row_sums[1] / row_sums[0])}
        metrics |= label_metrics(self._job.loss, overall, per_client)
        for total in histograms:
            metrics["roc_auc"] = compute_mean_auc(
                total.reshape(2, len(self._job.schema.classes), -1)
            )
        if self._metric is not None:
            metrics["score"] = float(self._convert_metric(metrics[self._metric]))
            if np.isnan(metrics["score"]):
                raise ValueError(
                    f"scoring={self._job.settings.scoring!r} is undefined, because the held-out "
                    "rows have only one class. Use scoring='loss', or give validation rows."
                )
        return {f"validation_{name}": value for name, value in metrics.items()}
