"""
What can a policy cost if it runs for only part of a year?
==========================================================

These insurance policies last between a month and three years. Most cost nothing, and the others
have a skewed cost. With ``exposure_feature``, the expected cost is proportional to the duration,
and the whole predictive distribution changes with it.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from sgbt import SGLBRegressor

rng = np.random.default_rng(0)


def sample_costs(policies):
    claims_per_year = np.where(policies["driver"] == "new", 0.6, 0.2)
    claim_counts = rng.poisson(policies["years"] * claims_per_year)
    return rng.gamma(2 * claim_counts, np.where(policies["car"] == "large", 700, 500))


X = pd.DataFrame(
    {
        "driver": rng.choice(["new", "experienced"], 10_000),
        "car": rng.choice(["small", "large"], 10_000),
        "years": np.exp(rng.uniform(np.log(1 / 12), np.log(3), 10_000)),
    }
)
cost = sample_costs(X)

model = SGLBRegressor(loss="tweedie", exposure_feature="years", random_state=0).fit(X, cost)
print(f"Predicted total over actual total: {model.predict(X).sum() / cost.sum():.3f}")

# %%
# One driver asks for quotes of several durations. The dashed lines come from simulating that
# driver's claims many times.
quotes = pd.DataFrame({"driver": "new", "car": "small", "years": np.linspace(1 / 12, 3, 36)})
distribution = model.predict_distribution(quotes)
simulated = np.array([sample_costs(quotes.iloc[[row] * 20_000]) for row in quotes.index])

figure, (left_ax, right_ax) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
left_ax.plot(quotes["years"], distribution.cdf(0), label="predicted")
left_ax.plot(quotes["years"], np.mean(simulated == 0, axis=1), "--", color="0.4", label="true")
left_ax.set(ylabel="Probability of no claim", ylim=(0, 1))
curves = {
    "95% quantile": (distribution.icdf(0.95), np.quantile(simulated, 0.95, axis=1)),
    "mean": (model.predict(quotes), simulated.mean(axis=1)),
}
for label, (predicted, true) in curves.items():
    [line] = right_ax.plot(quotes["years"], predicted, label=label)
    right_ax.plot(quotes["years"], true, "--", color=line.get_color())
right_ax.set(ylabel="Cost (dashed: true)")
for ax in (left_ax, right_ax):
    ax.set(xlabel="Duration of the policy (years)")
    ax.legend()
figure.suptitle("A new driver with a small car")
plt.show()
