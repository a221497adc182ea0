"""
What does privacy cost in accuracy?
===================================

Compare values of epsilon on synthetic data that resembles yours, because every fit on the real data
consumes privacy budget.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import expit

from sgbt import Feature, FederatedGBDTClassifier
from sgbt.plotting import PrivacyDisplay

rng = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "age": rng.integers(18, 90, 12_000),
        "pressure": rng.normal(125, 18, 12_000),
        "smoking": rng.choice(["never", "former", "current"], 12_000),
    }
)
log_odds = (X["age"] - 60) / 15 + (X["pressure"] - 125) / 12 * (X["smoking"] == "current")
y = rng.random(len(X)) < expit(log_odds)

model = FederatedGBDTClassifier(
    epsilon=1,
    privacy_unit="row",
    classes=[False, True],
    features=[
        Feature("age", bounds=(18, 90), kind=int),
        Feature("pressure", bounds=(60, 200)),
        Feature("smoking", categories=["never", "former", "current"]),
    ],
)
print(model.fit(X[:6000], y[:6000]).privacy_report_)

PrivacyDisplay.from_estimator(
    model,
    X[:6000],
    y[:6000],
    X[6000:],
    y[6000:],
    epsilons=[0.03, 0.1, 0.3, 1, 10, 100],
    scoring="roc_auc",
)
plt.show()
