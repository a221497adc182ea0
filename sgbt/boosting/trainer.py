"""The one trainer. Central, federated and private fits differ only in the source of their trees."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from sgbt._utils.parallel import ThreadPool
from sgbt._utils.random import RandomStreams, StreamId
from sgbt.backends.base import Backend, LeafStatistics, Scores
from sgbt.boosting.callbacks import EarlyStopping, IterationCallback, IterationEvent
from sgbt.boosting.langevin import Langevin, Shrinkage
from sgbt.model.ensemble import Chain
from sgbt.tree.grower import TreeGrower, TreeParams
from sgbt.tree.leaf_values import (
    GradientStatistics,
    Regularization,
    compute_leaf_values,
    enforce_monotonicity,
)
from sgbt.tree.structure import Tree

_NO_SHRINKAGE = Shrinkage()


@dataclass(frozen=True, kw_only=True, slots=True)
class BoostingParams:
    """The parameters of ``n_chains`` chains that grow together, with nothing left on "auto"."""

    learning_rate: float
    tree_params: TreeParams
    leaf_regularization: Regularization
    streams: RandomStreams
    n_chains: int = 1
    langevin: Langevin | None = None
    shrinkage: Shrinkage = _NO_SHRINKAGE
    alpha: float = 0.0  # The fraction of a leaf's value from its ``parent_round_statistics``.
    # Each further tree is one level behind the last, so that one exchange can finish a tree.
    n_concurrent_trees: int = 1
    # As in `Loss`.
    n_targets: int = 1
    n_constant_outputs: int = 0


class TrainingResult(NamedTuple):
    chain: Chain
    is_stopped: bool  # Whether a callback or early stopping ended the chain.


def get_remaining_iterations(n_initial_trees: int, n_estimators: int) -> range:
    if n_estimators < n_initial_trees:
        raise ValueError(
            f"n_estimators={n_estimators} is below the {n_initial_trees} rounds that "
            "warm_start=True continues from. It counts all rounds, so raise it."
        )
    return range(n_initial_trees, n_estimators)


def renew_leaves(grown: TreeGrower, leaves: LeafStatistics, params: BoostingParams) -> list[Tree]:
    """Return each chain's finished tree, with leaf values that include the learning rate."""
    noise, regularization = None, params.leaf_regularization
    if params.langevin is not None:
        rng = params.streams.create_generator(StreamId.LEAVES, grown.iteration)
        noise = rng.standard_normal(leaves.sums.gradient.shape)
        noise *= params.langevin.compute_noise_scale(leaves.dispersion)
    sums = leaves.sums
    if leaves.minimizers is not None:
        # A convex loss plus l2 has its minimum within this limit, which a few outliers cannot move.
        limit = np.abs(sums.gradient) / regularization.l2 if regularization.l2 else np.inf
        # A quadratic with the same minimum is then regularised like any other loss.
        sums = sums._replace(gradient=-leaves.minimizers.clip(-limit, limit) * sums.hessian)
    values = compute_leaf_values(sums, regularization, noise)
    if leaves.parent_round_statistics is not None:
        parent_values = compute_leaf_values(leaves.parent_round_statistics, regularization)
        values += params.alpha * (parent_values - values)
    structures, gains, _, bounds = grown.result
    if n_constant := params.n_constant_outputs:
        totals = np.add.reduceat(np.array(sums)[:, -n_constant:], bounds[:-1], axis=2)
        constants = compute_leaf_values(GradientStatistics(*totals), regularization)
        values[-n_constant:] = constants.repeat(np.diff(bounds), axis=1)
    slices = list(starmap(slice, pairwise(bounds)))
    if (constraints := params.tree_params.monotonic_cst) is not None:
        for index, hessian in enumerate(sums.hessian[: params.n_targets].clip(0)):
            for structure, part in zip(structures, slices, strict=True):
                values[index, part] = enforce_monotonicity(
                    structure, values[index, part], hessian[part], constraints
                )
    values = np.multiply(values.T, params.learning_rate, order="C")
    return [
        Tree(structure, values[part], leaves.cover[part], gain)
        for structure, gain, part in zip(structures, gains, slices, strict=True)
    ]


def grow_trees(
    backend: Backend, params: BoostingParams, iterations: range, thread_pool: ThreadPool
) -> Iterator[list[Tree]]:
    """Yield each chain's tree for each of ``iterations``, after adding it to the backend."""
    pending = deque(iterations)
    growers: deque[TreeGrower] = deque()
    while pending or growers:
        if pending and len(growers) < params.n_concurrent_trees:
            iteration = pending.popleft()
            backend.shrink_model(params.shrinkage.compute_factor(iteration))
            growers.append(
                TreeGrower(iteration, params.tree_params, params.streams, params.n_chains)
            )
        grown = growers.popleft() if growers[0].is_grown else None
        growing = [grower for grower in growers if not grower.is_grown]
        levels, leaves = backend.aggregate_statistics(growing, grown)
        for grower, statistics in zip(growing, levels, strict=True):
            grower.split_level(statistics, thread_pool)
        if grown is not None and leaves is not None:
            trees = renew_leaves(grown, leaves, params)
            backend.add_trees(grown, trees)
            yield trees


def _average_scores(scores: Sequence[Scores]) -> Scores:
    return {
        n_trees: {
            name: sum(item[n_trees][name] for item in scores) / len(scores) for name in metrics
        }
        for n_trees, metrics in scores[0].items()
    }


def train_chains(
    initial_chains: Sequence[Chain],
    trees: Iterable[Sequence[Tree]],
    callbacks: Sequence[Sequence[IterationCallback]],
    *,
    collect_scores: Callable[[bool], Sequence[Scores]],
    early_stopping: EarlyStopping | None = None,
    shrinkage: Shrinkage = _NO_SHRINKAGE,
) -> list[TrainingResult]:
    """Append ``trees`` to chains of one length, each until its ``callbacks`` stop it.

    ``early_stopping`` ends all of them at the number of trees with the lowest mean validation loss.
    ``collect_scores(is_final)`` returns each chain's metrics that no earlier call returned.
    """
    first, new_trees = len(initial_chains[0].trees), list[Sequence[Tree]]()
    # The number of new trees in each chain that has stopped.
    lengths: dict[int, int] = {}

    def build_chain(index: int, length: int) -> Chain:
        factors = list(map(shrinkage.compute_factor, range(first, first + length)))
        return initial_chains[index].append_trees(
            [row[index] for row in new_trees[:length]], factors
        )

    def get_best_length() -> int:
        best_n_trees = None if early_stopping is None else early_stopping.best_n_trees
        return len(new_trees) if best_n_trees is None else best_n_trees - first

    stopped: set[int] = set()
    for iteration, iteration_trees in enumerate(trees, start=first):
        new_trees.append(iteration_trees)
        scores = collect_scores(False)
        has_converged = bool(
            early_stopping and early_stopping.record_scores(_average_scores(scores))
        )
        running = [index for index in range(len(callbacks)) if index not in stopped]
        for index in running:
            get_chain = partial(build_chain, index, len(new_trees))
            event = IterationEvent(iteration, scores[index], get_chain)
            if sum(bool(callback(event)) for callback in callbacks[index]) or has_converged:
                stopped.add(index)
        if len(stopped) == len(callbacks):
            break
        lengths |= dict.fromkeys(stopped - lengths.keys(), get_best_length())
    final_scores = collect_scores(True)
    if early_stopping is not None:
        early_stopping.record_scores(_average_scores(final_scores))
    return [
        TrainingResult(build_chain(index, lengths.get(index, get_best_length())), index in stopped)
        for index in range(len(callbacks))
    ]


def train_chain(
    initial_chain: Chain,
    trees: Iterable[Tree],
    callbacks: Sequence[IterationCallback],
    collect_scores: Callable[[bool], Scores] = lambda is_final: {},
    early_stopping: EarlyStopping | None = None,
) -> TrainingResult:
    """Return `train_chains` for one chain."""
    [result] = train_chains(
        [initial_chain],
        zip(trees, strict=True),
        [callbacks],
        collect_scores=lambda is_final: [collect_scores(is_final)],
        early_stopping=early_stopping,
    )
    return result
