"""
What drives the predictions?
============================

Contributions decompose each prediction by feature, and the learning curves show the iteration at
which each chain stopped.
"""

import matplotlib.pyplot as plt
import pandas as pd
from sklearn.datasets import load_diabetes

from sgbt import SGLBRegressor
from sgbt.io import to_text
from sgbt.plotting import ImportanceDisplay, LearningCurveDisplay

X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
model = SGLBRegressor(max_depth=2, random_state=0).fit(X, y)

_, (left_ax, right_ax) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
ImportanceDisplay.from_estimator(model, X, ax=left_ax)
LearningCurveDisplay.from_estimator(model, ax=right_ax)
plt.show()

# %%
# The contribution of each feature to the first patient's prediction:
print(pd.Series(model.predict_contributions(X[:1])[0], [*X.columns, "base value"]).round(1))

# %%
# The first tree:
print(to_text(model, max_trees=1))
