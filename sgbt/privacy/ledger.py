"""Exact privacy accounting for Gaussian releases, by Gaussian differential privacy (GDP).

A release with L2 sensitivity s and noise standard deviation sigma has mu = s / sigma. Releases
compose, also adaptively, by adding their mu². The result is (epsilon, delta)-private exactly when

    delta >= Phi(mu / 2 - epsilon / mu) - exp(epsilon) Phi(-mu / 2 - epsilon / mu).
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from scipy.optimize import brentq
from scipy.special import log_ndtr

# Relative margin on sigma, so that rounding cannot make budget fractions sum to more than 1.
_NOISE_MARGIN = 1e-9
# Root-finding bracket for log(mu), wide enough for any practical epsilon and delta.
_LOG_MU_BRACKET = (-30, 15)
# Subtracted from log(mu). It exceeds the solver's tolerance, so mu is never overestimated.
_LOG_MU_MARGIN = 1e-12
# Keeps the argument of a logarithm positive after cancellation.
_MIN_LOG_ARGUMENT = 1e-300


@dataclass(frozen=True, kw_only=True)
class Release:
    """One aggregate released with Gaussian noise.

    Attributes
    ----------
    purpose : str
        The statistic that was aggregated.
    sensitivity : float
        The maximum L2 norm of one privacy unit's contribution, over all sites that may hold it.
    sigma : float
        The standard deviation of the noise on each entry.
    exchange : int
        The index of the communication round. Releases of one round have the same cohort.
    turn : int
        The index of the pass over the clients. The cohorts of one pass are disjoint.
    """

    purpose: str
    sensitivity: float
    sigma: float
    exchange: int
    turn: int


def compute_consumed_budget(releases: Iterable[Release]) -> float:
    """Return the worst-case mu² of a client: the sum over passes of the largest mu² of a round."""
    costs_by_pass: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for release in releases:
        costs_by_pass[release.turn][release.exchange] += (release.sensitivity / release.sigma) ** 2
    return math.fsum(max(costs_by_round.values()) for costs_by_round in costs_by_pass.values())


@dataclass(frozen=True, kw_only=True, repr=False)
class PrivacyReport:
    """The guarantee that holds for everything a fitted estimator contains.

    Attributes
    ----------
    epsilon, delta : float
        The guarantee, for all fits that led to the model together.
    unit : {"client", "row"}
        The privacy unit.
    mu : float
        The same guarantee as Gaussian differential privacy.
    releases : tuple of Release
        Every noisy aggregate that the server received.
    is_guaranteed : bool
        False if ``noise_seed`` made any of the noise reproducible.
    units_are_rows : bool
        Whether only single rows are protected, as also without ``client_ids``.
    """

    epsilon: float
    delta: float
    unit: str
    mu: float
    releases: tuple[Release, ...] = ()
    is_guaranteed: bool = True
    units_are_rows: bool = False

    def __repr__(self) -> str:
        budget = f"(epsilon={self.epsilon:.6g}, delta={self.delta:.3g})"
        release_summary = f"{len(self.releases)} Gaussian releases"
        unit = "client of one row" if self.unit == "client" and self.units_are_rows else self.unit
        if not self.is_guaranteed:
            return (
                f"No guarantee holds: noise_seed makes the noise repeatable. It was sized for "
                f"{budget} per {unit}, over {release_summary}."
            )
        return f"{budget}-differentially private for each {unit}, over {release_summary}."


class PrivacyAccountant:
    """Record releases, and reject those that exceed one fit's (``epsilon``, ``delta``) budget.

    ``report`` states the budget, not the consumed part: the number of releases may depend on
    previous ones, and only a limit fixed in advance is then a valid guarantee. It is composed with
    the report of the previous fits of a warm start, if there is one.

    Each of the ``sites_per_unit`` sites that may hold a unit clips its contribution separately, so
    a release's sensitivity is ``sites_per_unit`` times its clipping bound.
    """

    def __init__(
        self,
        epsilon: float,
        delta: float,
        unit: str,
        *,
        units_are_rows: bool = False,
        is_guaranteed: bool = True,
        previous_report: PrivacyReport | None = None,
        sites_per_unit: int = 1,
    ) -> None:
        self.mu = compute_gdp_mu(epsilon, delta)
        self._sites_per_unit = sites_per_unit
        self.report = PrivacyReport(
            epsilon=float(epsilon),
            delta=float(delta),
            unit=unit,
            mu=self.mu,
            is_guaranteed=is_guaranteed,
            units_are_rows=units_are_rows,
        )
        if previous_report is not None:
            composed_mu = math.hypot(self.mu, previous_report.mu)
            self.report = replace(
                self.report,
                epsilon=compute_epsilon(composed_mu, delta),
                mu=composed_mu,
                releases=previous_report.releases,
                is_guaranteed=is_guaranteed and previous_report.is_guaranteed,
            )
        self._n_previous_releases = len(self.report.releases)

    @property
    def remaining_budget(self) -> float:
        """The unconsumed part of this fit's mu²."""
        releases = self.report.releases[self._n_previous_releases :]
        return self.mu**2 - compute_consumed_budget(releases)

    @property
    def mu_per_site(self) -> float:
        """This fit's mu for a unit at a single site, which sets the signal-to-noise ratio."""
        return self.mu / self._sites_per_unit

    def compute_noise_stddev(self, clipping_bound: float, budget_fraction: float) -> float:
        """Return the sigma at which a clipped release consumes ``budget_fraction`` of mu²."""
        sigma = clipping_bound / (self.mu_per_site * math.sqrt(budget_fraction))
        return sigma * (1 + _NOISE_MARGIN)

    def record_releases(
        self, releases: Sequence[tuple[str, float, float]], starts_pass: bool = True
    ) -> None:
        """Record the (purpose, clipping bound, sigma) of each release of one communication round.

        The round either starts a new pass over the clients or continues the last one. Raise a
        RuntimeError, and record nothing, if the releases would exceed the budget.
        """
        round_index = pass_index = 0
        if previous := self.report.releases:
            round_index, pass_index = previous[-1].exchange + 1, previous[-1].turn + starts_pass
        all_releases = previous + tuple(
            Release(
                purpose=purpose,
                sensitivity=float(clipping_bound) * self._sites_per_unit,
                sigma=float(sigma),
                exchange=round_index,
                turn=pass_index,
            )
            for purpose, clipping_bound, sigma in releases
        )
        if not compute_consumed_budget(all_releases[self._n_previous_releases :]) <= self.mu**2:
            raise RuntimeError(
                f"The query was not sent: it would exceed the privacy budget, mu={self.mu:.6g}."
            )
        self.report = replace(self.report, releases=all_releases)


def _compute_log_delta(mu: float, epsilon: float) -> float:
    """Return the log of the smallest delta at which mu-GDP is (epsilon, delta)-private."""
    upper, lower = log_ndtr(mu / 2 - epsilon / mu), log_ndtr(-mu / 2 - epsilon / mu)
    fraction = -math.expm1(min(epsilon + lower - upper, 0.0))
    return float(upper + math.log(max(fraction, _MIN_LOG_ARGUMENT)))


def compute_gdp_mu(epsilon: float, delta: float) -> float:
    """Return the largest mu at which mu-GDP is (``epsilon``, ``delta``)-private."""

    def compute_residual(log_mu: float) -> float:
        return _compute_log_delta(math.exp(log_mu), epsilon) - math.log(delta)

    return math.exp(brentq(compute_residual, *_LOG_MU_BRACKET, xtol=1e-13) - _LOG_MU_MARGIN)


def compute_epsilon(mu: float, delta: float) -> float:
    """Return the smallest epsilon at which ``mu``-GDP is (epsilon, ``delta``)-private."""
    log_delta = math.log(delta)
    if mu == 0 or _compute_log_delta(mu, 0.0) <= log_delta:
        return 0.0
    max_epsilon = mu * (mu / 2 + math.sqrt(-2 * log_delta) + 1)
    return brentq(lambda e: _compute_log_delta(mu, e) - log_delta, 0, max_epsilon, xtol=1e-14)
