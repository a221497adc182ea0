"""The evaluation-only run: one exchange that changes no model."""

from dataclasses import replace
from typing import Any

import numpy as np

from sgbt.federated.evaluation import Evaluation, summarize_evaluations
from sgbt.federated.fixed_point import FIXED_POINT_SCALE
from sgbt.federated.messages import NO_BINS, DatasetSchema, RowStatisticRequest, TrainingConfig
from sgbt.federated.server.session import ServerSession
from sgbt.serialization.conversion import pack_record
from sgbt.serialization.encoding import encode_struct
from sgbt.uncertainty.calibration import CalibratedModel
from sgbt.uncertainty.class_statistics import LOGIT_EDGES, NOISY_LOGIT_EDGES

# The limits on an error, in the target's spreads, and on a log loss. Noise is proportional to them.
_MAX_ERROR, _MAX_NOISY_ERROR = 30.0, 3.0
_MAX_LOG_LOSS, _MAX_NOISY_LOG_LOSS = 40.0, 5.0
# The log durations that separate ranks, in the baseline's scales.
_DURATION_EDGES, _NOISY_DURATION_EDGES = np.sinh(np.linspace(-3, 3, 127)), np.linspace(-3, 3, 9)
# Under client privacy, the rows of a larger client are weighted to count as this many.
_MAX_ROWS_PER_CLIENT = 1.0


def _create_evaluation(
    target: CalibratedModel, confidence_level: float, is_noisy: bool
) -> Evaluation:
    loss, scaling, calibration = (
        target.model.loss,
        target.model.chains[0].scaling,
        target.calibration,
    )
    n_classes, edges = max(2, loss.n_outputs) * loss.is_classification, np.empty(0)
    if n_classes:
        edges = NOISY_LOGIT_EDGES if is_noisy else LOGIT_EDGES
        limits = [1, _MAX_NOISY_LOG_LOSS if is_noisy else _MAX_LOG_LOSS, 1, n_classes]
    else:
        error = loss.get_metric_unit(scaling) * (_MAX_NOISY_ERROR if is_noisy else _MAX_ERROR)
        limits = [error, error**2, 1, 2 * error]
    if loss.is_censored:
        scores = _NOISY_DURATION_EDGES if is_noisy else _DURATION_EDGES
        edges = np.exp(scaling.center + scaling.spread * scores)
    is_calibrated = calibration.distribution_model or calibration.conformal.tables[0][0]
    if is_calibrated:
        target.check_confidence_level(confidence_level)
    return Evaluation(
        calibration=encode_struct(pack_record(replace(calibration, novelty=None)))
        if is_calibrated
        else None,
        confidence_level=float(confidence_level),
        limits=np.array(limits, dtype=float),
        edges=edges,
        n_classes=n_classes,
    )


def evaluate_model(
    session: ServerSession,
    schema: DatasetSchema,
    calibrated: CalibratedModel,
    confidence_level: float,
) -> dict[str, Any]:
    """Return the metrics over the clients' validation rows, or all rows of a client without any."""
    model, accountant = calibrated.model, session.accountant
    session.config = TrainingConfig(
        schema=replace(schema, columns=model.columns, n_targets=model.loss.n_targets),
        loss=model.loss,
        chain=model.chains[0],
        **NO_BINS,
        offset=model.offset,
        max_row_value=1.0,
        rows_are_units=accountant is not None and accountant.report.units_are_rows,
    )
    evaluations = [
        _create_evaluation(target, confidence_level, accountant is not None)
        for target in calibrated.split_targets()
    ]
    fields: dict[str, Any] = {"uses_all_rows": True}
    if accountant is not None:
        bound = (
            evaluations[0].max_row_norm
            * _MAX_ROWS_PER_CLIENT
            * (session.loading_config.weight_bound or 1)
        )
        fields["noise_stddev"] = accountant.compute_noise_stddev(bound, 1 / len(evaluations))
        fields |= {"clipping_bound": bound, "max_rows_per_unit": _MAX_ROWS_PER_CLIENT}
    requests = [
        RowStatisticRequest.from_statistic(evaluation, target=index, **fields)
        for index, evaluation in enumerate(evaluations)
    ]
    totals = session.run_round(requests, stage="evaluation")
    return summarize_evaluations(evaluations, [total / FIXED_POINT_SCALE for total in totals])
