"""
How likely is a patient to stay free of relapse?
================================================

Many of these simulated patients leave the study before any relapse, so only a lower bound on their
time is known. ``loss="aft"`` learns from such censored durations, and predicts a survival curve for
each patient. On held-out patients, the curves can be checked against Kaplan-Meier estimates.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from sgbt import SGLBRegressor
from sgbt.plotting import SurvivalCurveDisplay

rng = np.random.default_rng(0)
X = pd.DataFrame({"age": rng.uniform(35, 85, 4000), "stage": rng.choice(["I", "II", "III"], 4000)})
typical_years = X["stage"].map({"I": 14, "II": 7, "III": 3}) * np.exp((60 - X["age"]) / 40)
relapse_years = typical_years * rng.weibull(1.4, 4000)
follow_up_years = rng.uniform(1, 12, 4000)

# An observed time t has the bounds (t, t), and a censored one has (t, inf).
is_observed = relapse_years <= follow_up_years
years = np.minimum(relapse_years, follow_up_years)
y = np.column_stack([years, np.where(is_observed, years, np.inf)])
X, X_test, y, y_test = train_test_split(X, y, random_state=0)

model = SGLBRegressor(loss="aft", random_state=0).fit(X, y)
print(f"Censored patients: {1 - is_observed.mean():.0%}")
print(f"Concordance on held-out patients: {model.score(X_test, y_test):.2f}")

patients = pd.DataFrame({"age": [45, 75], "stage": "II"})
times = np.linspace(0, 10, 100)
_, (left_ax, right_ax) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
SurvivalCurveDisplay.from_estimator(
    model, patients, groups=["aged 45", "aged 75"], times=times, ax=left_ax
)
SurvivalCurveDisplay.from_estimator(
    model, X_test, y_test, groups="stage " + X_test["stage"], times=times, ax=right_ax
)
left_ax.set(title="Two patients at stage II", xlabel="Years")
right_ax.set(title="Held-out patients", xlabel="Years")
plt.show()
