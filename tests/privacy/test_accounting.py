import numpy as np
import pytest
from scipy.integrate import quad
from scipy.stats import chisquare, kstest, norm

from sgbt.privacy.ledger import PrivacyAccountant, compute_epsilon, compute_gdp_mu
from sgbt.privacy.noise import create_byte_source, draw_rounded_gaussian


@pytest.mark.parametrize(("epsilon", "delta"), [(0.1, 1e-5), (1, 1e-9), (4, 1e-5), (30, 1e-3)])
def test_delta_is_the_hockey_stick_divergence(epsilon, delta):
    mu = compute_gdp_mu(epsilon, delta)
    start = epsilon / mu + mu / 2
    divergence = quad(
        lambda x: norm.pdf(x - mu) - np.exp(epsilon) * norm.pdf(x), start, start + 20, epsabs=0
    )[0]
    assert divergence == pytest.approx(delta, rel=1e-6)
    assert compute_epsilon(mu, delta) == pytest.approx(epsilon)


@pytest.mark.parametrize("epsilon", [0.1, 1, 4])
def test_accountant_matches_dp_accounting_pld(epsilon):
    # It comes with pfl, and needs dm-tree, which has no build for Python 3.15.
    dp_accounting = pytest.importorskip("dp_accounting")
    accountant, oracle = (
        PrivacyAccountant(epsilon, 1e-5, "row"),
        dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-4 * epsilon),
    )
    for sensitivity, fraction in [(1.0, 0.5), (3.0, 0.3), (0.2, 0.2)]:
        accountant.record_releases(
            [("sum", sensitivity, accountant.compute_noise_stddev(sensitivity, fraction))]
        )
    for release in accountant.report.releases:
        oracle.compose(dp_accounting.GaussianDpEvent(release.sigma / release.sensitivity))
    assert oracle.get_epsilon(1e-5) == pytest.approx(epsilon, rel=1e-4)


def test_exceeding_budget_raises_runtime_error():
    accountant = PrivacyAccountant(1, 1e-6, "row")
    accountant.record_releases([("first", 1.0, accountant.compute_noise_stddev(1.0, 0.6))])
    with pytest.raises(RuntimeError, match="exceed"):
        accountant.record_releases([("second", 1.0, accountant.compute_noise_stddev(1.0, 0.41))])
    assert len(accountant.report.releases) == 1


@pytest.mark.parametrize("log2_sigma", [12, 19.99, 20, 21, 33, 38.5, 44, 48, 51, 53.99])
def test_noise_is_gaussian_with_uniform_low_bits(log2_sigma):
    sigma = 2.0**log2_sigma
    noise = draw_rounded_gaussian(np.full(200_000, sigma), create_byte_source(0))
    assert kstest(noise / sigma, "norm").pvalue > 1e-4
    # Any group of bits that is well below sigma is uniform under a Gaussian.
    for shift in range(0, int(log2_sigma) - 5, 3):
        assert chisquare(np.bincount((noise >> shift) % 64, minlength=64)).pvalue > 1e-5


def test_small_noise_has_rounded_gaussian_probabilities_beside_large_noise():
    noise = draw_rounded_gaussian(
        np.tile([0, 1.5, 2.0**50], 50_000), create_byte_source(0)
    ).reshape(-1, 3)
    expected = np.diff(norm.cdf([-np.inf, *np.arange(-3.5, 4), np.inf], scale=1.5)) * 50_000
    assert not noise[:, 0].any()
    assert chisquare(np.bincount(noise[:, 1].clip(-4, 4) + 4), expected).pvalue > 1e-4
