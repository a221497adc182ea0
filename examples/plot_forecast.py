"""
Do the intervals still hold next year?
======================================

This demand grows slowly, and becomes twice as noisy in July 2025. ``time_feature`` calibrates the
intervals on forecasts within the training period, so they allow for the growth. No training row
shows the change in noise, but ``update_calibration`` adapts to it without a refit.
"""

import matplotlib.pyplot as plt
import numpy as np

from sgbt import SGLBRegressor
from sgbt.metrics import mean_interval_score
from sgbt.plotting import CoverageDisplay

rng = np.random.default_rng(0)
dates = np.arange("2023-01-01", "2026-01-01", dtype="datetime64[D]").repeat(8)
day, price = (dates - dates[0]).astype(int), rng.uniform(5, 15, len(dates))
noise = np.where(dates < np.datetime64("2025-07-01"), 4, 8) * rng.normal(size=len(dates))
demand = 100 + 0.015 * day - 3 * price + noise
X, is_past = np.column_stack([day, price]), dates < np.datetime64("2025-01-01")
X_future, y_future, future_dates = X[~is_past], demand[~is_past], dates[~is_past]

intervals = {}
for time_feature in (None, 0):
    model = SGLBRegressor(time_feature=time_feature, random_state=0).fit(
        X[is_past], demand[is_past]
    )
    intervals[f"time_feature={time_feature}"] = model.predict_interval(X_future)

# Each week is predicted before its outcomes update the calibration.
weekly_intervals = []
for rows in np.array_split(np.arange(len(y_future)), 52):
    weekly_intervals.append(model.predict_interval(X_future[rows]))
    model.update_calibration(X_future[rows], y_future[rows])
intervals["time_feature=0 and weekly updates"] = np.concatenate(weekly_intervals)

_, ax = plt.subplots(figsize=(8, 4.5), layout="constrained")
for name, bounds in intervals.items():
    CoverageDisplay.from_predictions(y_future, bounds, time=future_dates, name=name, ax=ax)
    print(f"Interval score with {name}: {mean_interval_score(y_future, bounds):.1f}")
plt.show()
