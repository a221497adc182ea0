"""The special functions of ONNX graphs, against SciPy over a wide range of parameters."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from sgbt.io.onnx.graph import Graph
from sgbt.io.onnx.numpy_functions import NUMPY_FUNCTIONS
from sgbt.io.onnx.special_functions import SPECIAL_FUNCTIONS, compute_count_quantiles
from sgbt.io.onnx.tensor import Tensor
from tests.io.onnx_helpers import run_export


def run_traced(function, *columns):
    graph = Graph(onnx, NUMPY_FUNCTIONS | SPECIAL_FUNCTIONS)
    graph.add_input("X", float, len(columns))
    matrix = Tensor(graph, "X", (1, len(columns)), float)
    result = function(*(matrix[:, index] for index in range(len(columns))))
    graph.add_output("result", result.name, float, ())
    return run_export(graph.build_model("test"), np.column_stack(columns))["result"]


def test_normal_distribution_matches_scipy():
    scores = np.append(np.linspace(-36, 5, 1000), np.nan)
    assert_allclose(run_traced(special.ndtr, scores), special.ndtr(scores), rtol=1e-11)
    assert_allclose(run_traced(special.ndtri, special.ndtr(scores)), scores, atol=1e-9)


def test_gamma_quantiles_match_scipy():
    rng = np.random.default_rng(0)
    # For a large shape, SciPy loses precision beyond 4.5 standard deviations below the mean.
    shapes, tails = 10 ** rng.uniform(-6, 7, 200), special.ndtr(rng.uniform(-8, 4, 200))
    tails[:20], tails[20:40] = 1, 1e-280
    actual = run_traced(special.gammainccinv, shapes, tails)
    assert_allclose(actual, special.gammainccinv(shapes, tails), rtol=1e-6, atol=1e-30)


def test_count_quantiles_match_scipy():
    rng = np.random.default_rng(0)
    means, sizes = 10 ** rng.uniform(-4, 9, 150), 10 ** rng.uniform(-2, 5, 150)
    probabilities, scores = sizes / (sizes + means), rng.uniform(-4, 4, 150)
    actual = run_traced(compute_count_quantiles, sizes, probabilities, scores)
    assert_allclose(actual, stats.nbinom.ppf(special.ndtr(scores), sizes, probabilities), rtol=1e-6)


def test_interpolation_matches_numpy_at_repeated_knots():
    x, knots, values = np.arange(-1, 5, 0.25), np.array([0.0, 0, 1, 2, 2, 4]), np.arange(6.0) ** 2
    actual = run_traced(lambda x: np.interp(x, knots, values), x)
    assert_allclose(actual, np.interp(x, knots, values))


def test_untraceable_code_raises_error():
    with pytest.raises(NotImplementedError, match="sort has no ONNX translation"):
        run_traced(np.sort, np.zeros(2))
    with pytest.raises(TypeError, match="unknown during export"):
        run_traced(lambda x: x if x > 0 else -x, np.zeros(2))
