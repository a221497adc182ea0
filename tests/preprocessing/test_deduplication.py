import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sgbt.preprocessing.deduplication import _sort_rows_by_digest


@pytest.mark.parametrize("n_rows", [1, 2, 1000])
def test_digest_order_matches_lexsort_when_only_low_bits_differ(n_rows):
    rng = np.random.default_rng(n_rows)
    high_bits, low_bits, tie_breaker = (
        rng.integers(size, size=n_rows, dtype=np.uint64) for size in (400, 2, 2)
    )
    digests = high_bits << np.uint64(55) | low_bits
    order, starts = _sort_rows_by_digest(digests, [tie_breaker])
    assert_array_equal(order, np.lexsort([tie_breaker, digests]))
    pairs = np.column_stack([digests, tie_breaker])[order]
    assert_array_equal(starts, np.unique(pairs, axis=0, return_index=True)[1])
