"""Run the trainer for a batch of jobs, with their held-out rows, early stopping and callbacks."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.backends.sharded import ShardedBackend
from sgbt.backends.stacking import StackedLayout
from sgbt.backends.validation import ValidationWorker
from sgbt.boosting.callbacks import EarlyStopping, IterationEvent
from sgbt.boosting.initialization import bin_rows
from sgbt.boosting.jobs import ChainJob, FittedChain
from sgbt.boosting.langevin import Shrinkage
from sgbt.boosting.trainer import train_chains
from sgbt.data.dataset import Dataset
from sgbt.model.ensemble import Chain, map_row_blocks
from sgbt.tree.structure import Tree


def _predict_margin(chain: Chain, data: Dataset) -> Array:
    def predict_block(block: slice) -> Array:
        return chain.predict_margin(chain.compute_used_features(data.table, data.rows[block]))

    return map_row_blocks(predict_block, (len(data.rows), chain.n_columns))


class ValidationMonitor:
    """The stacked held-out rows of a batch, and each chain's margins at its best iteration."""

    def __init__(
        self, jobs: Sequence[ChainJob], chains: Sequence[Chain], stack: StackedLayout
    ) -> None:
        self._jobs, self._chains, parts, predictions = jobs, chains, [], []
        for job, chain, layout in zip(jobs, chains, stack.layouts, strict=True):
            assert job.held_out is not None
            parts.append(rows := bin_rows(job.held_out, chain, layout, job.loss))
            margin = _predict_margin(chain, job.held_out) + rows.get_offset()
            predictions.append(replace(rows, margin=margin))
        self.parts = [rows.take_rows(slice(None)) for rows in parts]
        rows, prediction = stack.stack_rows(parts), stack.stack_rows(predictions).margin
        length = len(rows.y) // len(jobs)
        self._slices = [slice(i * length, i * length + len(part.y)) for i, part in enumerate(parts)]
        self._best_margin = prediction.copy()
        compute_scores = self._compute_scores if jobs[0].score_predictions else None
        fraction = chains[0].averaging_fraction
        self.worker = ValidationWorker(rows, stack, prediction, fraction, compute_scores)

    def _compute_scores(self, margin: Array) -> list[float]:
        return [
            job.score_predictions(chain.scaling.to_raw(margin[:, rows]))
            for job, chain, rows in zip(self._jobs, self._chains, self._slices, strict=True)
            if job.score_predictions
        ]

    def record_best_margin(self, index: int) -> None:
        rows = self._slices[index]
        self._best_margin[:, rows] = self.worker.prediction[:, rows]

    def get_best_raw(self, index: int) -> Array:
        return self._chains[index].scaling.to_raw(self._best_margin[:, self._slices[index]])


def run_jobs(
    jobs: Sequence[ChainJob],
    chains: Sequence[Chain],
    trees: Iterable[Sequence[Tree]],
    backend: ShardedBackend,
    held_out: ValidationMonitor | None,
    shrinkage: Shrinkage,
) -> list[FittedChain]:
    """Append the ``trees`` that ``backend`` grows to the jobs' initial ``chains``."""
    settings, loss, early_stopping = jobs[0].settings, jobs[0].loss, None
    if held_out and settings.n_iter_no_change:
        early_stopping = EarlyStopping(settings.n_iter_no_change)
        if n_initial_trees := len(chains[0].trees):
            metrics = held_out.worker.compute_metrics(loss)
            means = {name: float(np.mean(values)) for name, values in metrics.items()}
            early_stopping.record_scores({n_initial_trees: means})
    histories: list[list[dict[str, float]]] = [[] for _ in jobs]

    def record_iteration(index: int, event: IterationEvent) -> None:
        histories[index].append({"round": event.iteration} | event.latest_scores)
        is_best = early_stopping is None or early_stopping.best_n_trees == event.iteration + 1
        if held_out and is_best:
            held_out.record_best_margin(index)

    results = train_chains(
        chains,
        trees,
        [[partial(record_iteration, index), *job.callbacks] for index, job in enumerate(jobs)],
        collect_scores=backend.collect_scores,
        early_stopping=early_stopping,
        shrinkage=shrinkage,
    )
    return [
        FittedChain(
            result.chain,
            histories[index],
            held_out.get_best_raw(index) if held_out else np.empty((loss.n_outputs, 0)),
        )
        for index, result in enumerate(results)
    ]
