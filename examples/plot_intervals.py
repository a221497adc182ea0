"""
Are the intervals calibrated for skewed, heteroscedastic errors?
================================================================

These delivery times have a long right tail, which grows with the distance.
"""

import matplotlib.pyplot as plt
import numpy as np

from sgbt import SGLBRegressor
from sgbt.plotting import CoverageDisplay, IntervalDisplay

rng = np.random.default_rng(0)
distance, hour = rng.uniform(1, 30, 4000), rng.uniform(0, 24, 4000)
rush_hour_factor = np.exp(-((hour - 17) ** 2) / 4)
minutes = 10 + distance * (1.2 + rush_hour_factor + rng.exponential(0.4, 4000))
X = np.column_stack([distance, hour])

model = SGLBRegressor(random_state=0).fit(X[:2500], minutes[:2500])

_, (left_ax, right_ax) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
IntervalDisplay.from_estimator(model, X[2500:], minutes[2500:], ax=left_ax)
CoverageDisplay.from_estimator(model, X[2500:], minutes[2500:], ax=right_ax)
plt.show()
