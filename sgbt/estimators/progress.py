"""Report a fit's progress through ``verbose`` output and scikit-learn's callbacks."""

import math
import shutil
import sys
import time
from functools import partial
from typing import Any

from sklearn import get_config

from sgbt.boosting.callbacks import IterationCallback, IterationEvent, SnapshotBuilder

# These limit each process's output to one short line per second.
_PRINT_INTERVAL = 1.0
_MAX_PRINTED_SCORES = 3
_BAR_WIDTH = 20


def _print_line(text: str, is_temporary: bool) -> None:
    """On a terminal, the next line replaces a temporary one."""
    if not sys.stdout.isatty():
        print(text, flush=True)
        return
    text = text[: shutil.get_terminal_size().columns - 1] if is_temporary else text
    print(f"\r{text}\x1b[K", end="" if is_temporary else "\n", flush=True)


class _Printer:
    """Prints a bar and the scores at an interval, or after each round if ``verbose`` is 2 or more.

    scikit-learn's callbacks would keep the chains in this process, whereas this runs in workers.
    """

    def __init__(self, n_iterations: int | None, verbose: int) -> None:
        self._n_iterations, self._interval = n_iterations, _PRINT_INTERVAL if verbose < 2 else 0.0
        self._last_time = -math.inf

    def print_event(self, prefix: str, event: IterationEvent) -> None:
        if time.monotonic() - self._last_time < self._interval:
            return
        self._last_time, text = time.monotonic(), f"round {event.iteration + 1}"
        if self._n_iterations is not None:
            filled = "#" * (_BAR_WIDTH * (event.iteration + 1) // self._n_iterations)
            text = f"[{filled:.<{_BAR_WIDTH}}] {text} of {self._n_iterations}"
        scores = list(event.latest_scores.items())[:_MAX_PRINTED_SCORES]
        text += "".join(f", {name} {value:.5g}" for name, value in scores)
        _print_line(prefix + text, is_temporary=bool(self._interval))


class Progress:
    """The progress of one fit. Callbacks receive the nested tasks "fit", "chain" and "round"."""

    def __init__(self, estimator: Any, X: Any, y: Any, metadata: dict[str, Any]) -> None:
        """``metadata`` holds the other arguments of ``fit``."""
        self._estimator, self._verbose = estimator, int(estimator.verbose)
        self._data = {"estimator": estimator, "X": X, "y": y}
        self._metadata = {name: value for name, value in metadata.items() if value is not None}
        self._fit_task: Any = None
        self._chain_tasks: dict[int, Any] = {}

    @property
    def requires_local_process(self) -> bool:
        """Whether the estimator has scikit-learn callbacks. There is no public accessor."""
        return bool(getattr(self._estimator, "_skl_callbacks", None))

    def begin_fit(
        self, n_chains: int, n_iterations: int | None, build_snapshot: SnapshotBuilder
    ) -> None:
        self._n_chains, self._n_iterations = n_chains, n_iterations
        self._build_snapshot, self._printer = build_snapshot, _Printer(n_iterations, self._verbose)
        if self.requires_local_process:
            self._fit_task = self._estimator._init_callback_context(max_subtasks=n_chains)
            self._begin_arguments = self._route_arguments("on_fit_task_begin")
            self._end_arguments = self._route_arguments("on_fit_task_end")
            self._fit_task.call_on_fit_task_begin(**self._begin_arguments)

    def create_callbacks(self, chain_index: int) -> list[IterationCallback]:
        history: list[dict[str, float]] = []

        def call_user_callbacks(event: IterationEvent) -> bool:
            history.append({"chain": chain_index, "round": event.iteration, **event.latest_scores})
            if chain_index not in self._chain_tasks:
                task = self._fit_task.subcontext("chain", max_subtasks=self._n_iterations)
                task.call_on_fit_task_begin(**self._begin_arguments)
                self._chain_tasks[chain_index] = task
            task = self._chain_tasks[chain_index].subcontext(task_name="round")
            task.call_on_fit_task_begin(**self._begin_arguments)
            # scikit-learn calls the lambda only if a callback takes fitted_estimator.
            return task.call_on_fit_task_end(
                **self._end_arguments,
                reconstruction_attributes=lambda: self._build_snapshot(event.get_chain(), history),
            )

        callbacks: list[IterationCallback] = []
        if self._verbose:
            callbacks.append(partial(self._printer.print_event, self._get_prefix(chain_index)))
        return callbacks if self._fit_task is None else [*callbacks, call_user_callbacks]

    def end_chain(self, chain_index: int, n_trees: int) -> None:
        if self._verbose:
            _print_line(f"{self._get_prefix(chain_index)}finished with {n_trees} trees", False)
        if chain_index in self._chain_tasks:
            self._chain_tasks.pop(chain_index).call_on_fit_task_end(**self._end_arguments)

    def end_fit(self) -> None:
        if self._fit_task is not None:
            self._fit_task.call_on_fit_task_end(**self._end_arguments, reconstruction_attributes={})

    def _route_arguments(self, hook_name: str) -> dict[str, Any]:
        metadata = self._metadata
        # With routing, a hook raises on metadata that no callback takes. Without, it ignores it.
        if get_config()["enable_metadata_routing"]:
            router = self._estimator.get_metadata_routing()
            # Weights are offered even if unrequested, so that scikit-learn reports a scorer that
            # would ignore them. Validation data may be meant for the estimator alone.
            names = dict(router)["callback"].router.consumes(hook_name, metadata)
            offered = {name: metadata[name] for name in metadata.keys() & {*names, "sample_weight"}}
            metadata = router.route_params(caller="fit", params=offered).callback[hook_name]
        return self._data | {"metadata": metadata}

    def _get_prefix(self, chain_index: int) -> str:
        return f"chain {chain_index + 1} of {self._n_chains}: " if self._n_chains > 1 else ""
