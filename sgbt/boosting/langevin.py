"""The noise and the shrinkage that turn boosting into a Langevin diffusion.

See Ustimenko and Prokhorenkova, "SGLB: Stochastic Gradient Langevin Boosting" (ICML 2021).
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Langevin:
    learning_rate: float
    inverse_temperature: float  # Larger values give less noise.
    # Whether the noise variance is proportional to the dispersion, which falls as the chain fits.
    scales_with_dispersion: bool = False

    def compute_noise_scale(self, dispersion: float) -> float:
        """Return the standard deviation of the noise on one row's gradient."""
        variance = 2 / (self.learning_rate * self.inverse_temperature)
        # Noise increases the dispersion, so the cap prevents positive feedback.
        scale = min(dispersion, 1.0) if self.scales_with_dispersion else 1.0
        return math.sqrt(variance * scale)


@dataclass(frozen=True, kw_only=True, slots=True)
class Shrinkage:
    learning_rate: float = 1.0
    rate: float = 0.0
    decreasing: bool = False

    def __post_init__(self) -> None:
        if self.compute_factor(1) > 0:
            return
        problem = f"would multiply the model by {self.compute_factor(1):g}"
        if self.decreasing:
            raise ValueError(
                f"model_shrink_rate={self.rate:g} with model_shrink_mode='decreasing' {problem} in "
                "the second round. Set model_shrink_rate below 1."
            )
        raise ValueError(
            f"model_shrink_rate={self.rate:g} with learning_rate={self.learning_rate:g} {problem} "
            f"in each round. Set model_shrink_rate below {1 / self.learning_rate:g}, or lower "
            "learning_rate."
        )

    def compute_factor(self, iteration: int) -> float:
        """Return the factor that multiplies the model before the tree of ``iteration``."""
        if iteration == 0:
            return 1.0
        return 1 - (self.rate / iteration if self.decreasing else self.rate * self.learning_rate)
