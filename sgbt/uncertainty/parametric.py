"""Fit a regressor's distribution from sums: a family's parameters, and its scores' quantiles."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from sgbt._utils.arrays import Array, weighted_quantile
from sgbt.losses import Loss, Scaling
from sgbt.model.ensemble import Model, apply_raw_map
from sgbt.uncertainty import score_tables, statistics
from sgbt.uncertainty.families import Family
from sgbt.uncertainty.quantiles import QuantileTable
from sgbt.uncertainty.regression import DistributionModel
from sgbt.uncertainty.residuals import ResidualModel, ScoreBin
from sgbt.uncertainty.statistics import Estimation, LogLikelihoods, ResidualSummary, ScoreHistogram
from sgbt.uncertainty.target_map import TargetMap

# In units of the target's spread. With noise, fewer cells have larger counts.
_MAGNITUDE_EDGES, _NOISY_MAGNITUDE_EDGES = 2 ** np.arange(-40, 12, 0.25), 2 ** np.arange(-6.0, 7)
_CENTER_EDGES = 0.05 * np.sinh(np.arange(-7, 7, 0.025))
# A noisy count is significant above this many standard deviations.
_SIGNIFICANT_STDDEVS = 3.0
# The ratios of a normal's standard deviation to its median magnitude, and to a logistic's scale.
_STDDEV_PER_MEDIAN, _STDDEV_PER_LOGISTIC_SCALE = 1.4826, 1.7
# The variance of the rate, b, starts at this, unless the whole variance is smaller.
_INITIAL_RATE_VARIANCE = 0.05
# Each exchange tries five values of each parameter, at these steps in its logarithm.
_SEARCH_STEPS = (1.5, 0.5, 0.17)
# The standard deviations of the prior on those logarithms. Training has fitted a duration's scale.
_PRIOR_STDDEV, _DURATION_PRIOR_STDDEV = 3.0, 0.35
# The parameters are fitted to about this many rows with a nonzero, observed target.
_MAX_LIKELIHOOD_ROWS = 1500
# Each bin of the predictions needs this many such rows.
_ROWS_PER_BIN, _MAX_BINS = 200, 10


def needs_family(model: Model) -> bool:
    """Return whether residuals cannot describe the model's errors, even if they are in memory."""
    has_exposure = bool(model.offset.terms) and model.loss.get_link().name == "log"
    return model.loss.is_censored or (has_exposure and not model.loss.is_classification)


@dataclass(frozen=True, kw_only=True)
class ParametricTrainer:
    """The fit for one target. ``n_noisy_rows`` estimates the rows in totals that have noise."""

    loss: Loss
    scaling: Scaling
    is_monotone: bool
    is_non_negative: bool = False
    n_noisy_rows: float | None = None

    @property
    def needs_summary(self) -> bool:
        """Whether the fit requests two statistics under privacy, and not one."""
        return self.loss.get_link().name == "log" and not self.loss.is_censored

    def estimate_distribution(self) -> Estimation[DistributionModel | None]:
        """Return None if there are no held-out rows."""
        family, is_noisy = self._create_initial_family(), self.n_noisy_rows is not None
        edges, knots = np.empty(0), np.zeros(1)
        if self.needs_summary or not is_noisy:
            summary = self._create_summary(family)
            total = yield summary
            counts = np.where(total.sums > _SIGNIFICANT_STDDEVS * total.noise_stddev, total.sums, 0)
            kinds, magnitudes, centers = summary.split_total(counts)
            if not (is_noisy or kinds.any()):
                return None
            family = self._match_moments(family, kinds, magnitudes, summary.magnitude_edges)
            if not is_noisy:
                n_informative = kinds[statistics.INTEGER] + kinds[statistics.FRACTIONAL]
                family = yield from _maximize_likelihood(family, n_informative)
                n_bins = (
                    1
                    if self.is_monotone or self.loss.is_censored
                    else n_informative // _ROWS_PER_BIN
                )
                edges, knots = _choose_bins(summary.center_edges, centers, min(n_bins, _MAX_BINS))

        histogram = ScoreHistogram(
            family=family,
            center_edges=edges,
            score_edges=score_tables.NOISY_SCORE_EDGES if is_noisy else score_tables.SCORE_EDGES,
            separates_censored=self.loss.is_censored and not is_noisy,
        )
        sums, noise_stddev = yield histogram
        if self.n_noisy_rows is not None:
            overall = score_tables.tabulate_noisy_histogram(sums, noise_stddev, self.n_noisy_rows)
        else:
            counts = sums.reshape(histogram.shape)
            overall = score_tables.tabulate_histogram(counts.sum(axis=0))
        tables = map(score_tables.tabulate_histogram, counts) if len(edges) else [overall]
        bins = (ScoreBin(knot=k, quantiles=t) for k, t in zip(knots.tolist(), tables, strict=True))
        return create_parametric_model(family, overall, tuple(bins))

    def _create_initial_family(self) -> Family:
        if self.loss.is_censored:
            return Family(
                "durations", (_STDDEV_PER_LOGISTIC_SCALE,), 1.0, resolution=self.scaling.resolution
            )
        baseline = self.scaling.to_raw(np.zeros((self.loss.n_outputs, 1)))
        # The variance of a constant target can underflow.
        unit = float(self.scaling.spread / (np.sqrt(self.loss.variance(baseline)[0]) or 1))
        if self.needs_summary:
            return Family("amounts", (1.0, 1.0, 1.0), unit)
        return Family("normal", (1.0,), unit, self.is_non_negative)

    def _create_summary(self, family: Family) -> ResidualSummary:
        if self.n_noisy_rows is not None:
            edges = {"magnitude_edges": _NOISY_MAGNITUDE_EDGES, "center_edges": np.empty(0)}
            return ResidualSummary(family=family, **edges)
        centers = self.scaling.offset[0] + self.scaling.factor[0] * _CENTER_EDGES
        return ResidualSummary(
            family=family, magnitude_edges=_MAGNITUDE_EDGES, center_edges=np.unique(centers)
        )

    def _match_moments(self, family: Family, kinds: Array, counts: Array, edges: Array) -> Family:
        """Return the family for the ``kinds`` of targets, and ``counts`` of absolute residuals."""
        if family.name == "durations":
            return family
        magnitudes = np.append(edges, edges[-1]) * (edges[0] / edges[1]) ** 0.5
        if family.name == "normal":
            median = weighted_quantile(magnitudes, counts, 0.5)
            return replace(family, parameters=(float(_STDDEV_PER_MEDIAN * median),))
        variance = float(np.average(magnitudes**2, weights=counts)) if counts.any() else 1.0
        rate_variance = min(_INITIAL_RATE_VARIANCE, variance / 2)
        is_poisson = np.allclose(self.loss.variance(np.array([[0.0, 1.0]])), np.exp([0, 1]))
        if is_poisson and not kinds[statistics.FRACTIONAL]:
            # The family adds the variance of a Poisson count by itself.
            excess = max(variance - 1 / self.scaling.spread, _INITIAL_RATE_VARIANCE * variance)
            return Family("counts", (excess, min(rate_variance, excess)), family.unit)
        n_zeros, n_others = kinds[statistics.ZERO], kinds[statistics.ZERO + 1 :].sum()
        n_events = float(np.log1p((n_others + 0.5) / n_zeros)) if n_zeros else np.inf
        return Family("amounts", (variance, rate_variance, min(n_events, 1e12)), family.unit)


def _maximize_likelihood(family: Family, n_informative: float) -> Estimation[Family]:
    """Search the parameters on successively finer grids. Each grid is one exchange."""
    if family.name == "normal":
        return family
    is_duration, initial = family.name == "durations", np.log(family.parameters)
    prior_stddev = _DURATION_PRIOR_STDDEV if is_duration else _PRIOR_STDDEV
    fraction = min(1.0, _MAX_LIKELIHOOD_ROWS / max(n_informative, 1))
    steps = np.array(list(product(range(-2, 3), repeat=len(initial))))
    grids = [np.linspace(-1, 3, 81)[:, None]] if is_duration else [steps * s for s in _SEARCH_STEPS]
    for grid in grids:
        candidates = np.log(family.parameters) + grid
        total = yield LogLikelihoods(
            family=family, candidates=np.exp(candidates), fraction=fraction
        )
        # A prior with heavy tails yields to clear evidence.
        penalty = 2 * np.log1p(((candidates - initial) / prior_stddev) ** 2 / 3).sum(axis=1)
        best = candidates[np.argmax(total.sums - penalty)]
        family = replace(family, parameters=tuple(np.exp(best).tolist()))
    return family


def _choose_bins(edges: Array, counts: Array, n_bins: float) -> tuple[Array, Array]:
    """Return the ``edges`` of up to ``n_bins`` bins of equal counts, and their medians."""
    cumulative, n_bins = counts.cumsum() / counts.sum(), max(1, int(n_bins))
    cuts = np.unique(cumulative.searchsorted(np.arange(1, n_bins) / n_bins))
    cuts = cuts[(cuts < len(edges)) & (1 - cumulative[cuts] > 0.5 / n_bins)]
    levels = np.concatenate([[0], cumulative[cuts], [1]])
    return edges[cuts], np.interp((levels[1:] + levels[:-1]) / 2, cumulative[:-1], edges)


def create_parametric_model(
    family: Family, overall: QuantileTable, bins: tuple[ScoreBin, ...]
) -> DistributionModel:
    residuals = ResidualModel(scale_model=None, overall=overall, bins=bins, bins_by_prediction=True)
    return DistributionModel(residual_model=residuals, target_map=TargetMap(), family=family)


def center_on_median(model: Model, fitted: DistributionModel) -> tuple[Model, DistributionModel]:
    """Shift a model of durations, so that it predicts the median of its calibrated distribution."""
    if fitted.family is None or fitted.family.name != "durations":
        return model, fitted
    overall, tree_sums = fitted.residual_model.overall, [0.0]
    for chain in model.chains:
        tree_sums += [tree.values[0, 1] for tree in model.iterate_scaled_trees(chain)]
    scale = np.exp(model.compute_intercept()[1] + sum(tree_sums)) * fitted.family.parameters[0]
    median = overall.interpolate_values(np.array(0.5))
    overall = replace(overall, values=overall.values - median)
    return (
        apply_raw_map(model, 1, np.array([scale * median, 0])),
        create_parametric_model(fitted.family, overall, (ScoreBin(knot=0.0, quantiles=overall),)),
    )
