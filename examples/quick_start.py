"""
How far can I trust a prediction?
=================================

Fit with the defaults, and check the coverage of the prediction intervals on held-out patients.
"""

from sklearn.datasets import load_diabetes
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import train_test_split

from sgbt import SGLBRegressor

X, y = load_diabetes(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
model = SGLBRegressor(random_state=0).fit(X_train, y_train)

print(f"Diabetes progression, {len(y_test)} held-out patients")
rmse = root_mean_squared_error(y_test, model.predict(X_test))
print(f"RMSE {rmse:.1f}, against {y_test.std():.1f} for a constant")
for level in (0.8, 0.9, 0.95):
    low, high = model.predict_interval(X_test, level).T
    coverage = ((low <= y_test) & (y_test <= high)).mean()
    print(f"{level:.0%} intervals cover {coverage:.1%}, and are {(high - low).mean():.0f} wide")
