"""The default number, length and styles of an ensemble's chains, by the size of the data."""

import numpy as np

from sgbt.boosting.settings import ChainHyperparameters

# Small data gains most from averaging, and above the large size one chain takes long enough.
_SMALL_DATA_SIZE, _LARGE_DATA_SIZE = 3_000, 200_000

# Each style has a chain for each fold that it holds out, and about this many rows in all of them.
_ROWS_PER_STYLE, _CHAINS_PER_STYLE_RANGE = 20_000, (2, 5)
# The two styles. Deep symmetric trees on coarse bins suit smooth targets, and depthwise trees on
# fine bins suit local effects.
_SMALL_DATA_CHAINS = [
    ChainHyperparameters(6, True, 0.3, l2=0.5, max_search_bins=16),
    ChainHyperparameters(4, False, 0.3, l2=1.0, max_search_bins=32),
]
_DEFAULT_CHAINS = [
    ChainHyperparameters(8, True, 0.3, l2=1.0, max_search_bins=32),
    ChainHyperparameters(6, False, 0.3, max_search_bins=128),
]
# A single chain on small data has only its split noise against overfitting.
_SINGLE_SMALL_DATA_CHAIN = ChainHyperparameters(6, True, 1.5, max_search_bins=32)
_SINGLE_CHAIN = ChainHyperparameters(6, True, 0.0)
# Limits on the iterations, which bound the time where early stopping never triggers.
_MAX_ITERATIONS = 1000
_SMALL_DATA_ITERATION_RANGE = (50, 400)
_ITERATIONS_AT_10000_ROWS, _ITERATION_EXPONENT = 450, 0.3


def choose_chain_count(n_rows: int) -> int:
    if n_rows > _LARGE_DATA_SIZE:
        return 1
    return 2 * int(np.clip(round(_ROWS_PER_STYLE / n_rows), *_CHAINS_PER_STYLE_RANGE))


def choose_iteration_count(size: float, n_chains: int) -> int:
    if n_chains == 1:
        return _MAX_ITERATIONS
    if size < _SMALL_DATA_SIZE:
        minimum, maximum = _SMALL_DATA_ITERATION_RANGE
        return int(min(maximum, minimum + 2 * size))
    growth = max(1.0, size / 10_000) ** _ITERATION_EXPONENT
    return int(min(_MAX_ITERATIONS, _ITERATIONS_AT_10000_ROWS * growth))


def choose_hyperparameters(size: float, is_single: bool) -> list[ChainHyperparameters]:
    if size < _SMALL_DATA_SIZE:
        return [_SINGLE_SMALL_DATA_CHAIN] if is_single else _SMALL_DATA_CHAINS
    return [_SINGLE_CHAIN] if is_single else _DEFAULT_CHAINS
