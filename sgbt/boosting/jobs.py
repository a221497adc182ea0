"""What to fit a chain on, and the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sgbt._utils.arrays import Array
from sgbt.boosting.callbacks import IterationCallback
from sgbt.boosting.derived_features import DerivedFeatures
from sgbt.boosting.settings import ChainSettings
from sgbt.data.dataset import Dataset
from sgbt.data.table import Column
from sgbt.losses import Loss
from sgbt.model.ensemble import Chain

_NO_FEATURES = DerivedFeatures()


@dataclass(frozen=True, kw_only=True, slots=True)
class ChainJob:
    columns: tuple[Column, ...]
    loss: Loss
    settings: ChainSettings
    training: Dataset
    held_out: Dataset | None = None
    initial_chain: Chain | None = None
    derived_features: DerivedFeatures = _NO_FEATURES
    callbacks: Sequence[IterationCallback] = ()
    # Scores the raw predictions for ``held_out``. Early stopping then maximises it.
    score_predictions: Callable[[Array], float] | None = None
    # Whether to estimate the leaves again on both sets of rows. There must be no initial trees.
    refits_leaves: bool = False


@dataclass(frozen=True, slots=True)
class FittedChain:
    chain: Chain
    history: list[dict[str, float]]  # The losses after each iteration, also past the best.
    held_out_raw: Array  # The chain's raw predictions for its held-out rows.
    refitted: Chain | None = None  # The same structures, with leaves from all rows.
