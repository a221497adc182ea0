"""
What do hospitals gain by training together?
============================================

Four simulated hospitals each hold tumours of one range of sizes. A model trained at one hospital
generalizes poorly to the others. Federated training gives the same model as pooling their rows.
"""

import matplotlib.pyplot as plt
import pandas as pd
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

from sgbt import FederatedGBDTClassifier

X, X_test, y, y_test = train_test_split(
    *load_breast_cancer(return_X_y=True, as_frame=True), random_state=0
)
hospital_ids = pd.qcut(X["mean radius"], [0, 0.4, 0.6, 0.7, 1], labels=list("ABCD"))


def compute_test_loss(row_mask, client_ids):
    model = FederatedGBDTClassifier(n_estimators=60, learning_rate=0.15, max_depth=3)
    model.fit(X[row_mask], y[row_mask], client_ids=client_ids[row_mask])
    return log_loss(y_test, model.predict_proba(X_test))


all_rows_mask = hospital_ids.notna()
losses = {f"{name} alone": compute_test_loss(hospital_ids == name, hospital_ids) for name in "ABCD"}
losses["federated"] = compute_test_loss(all_rows_mask, hospital_ids)
losses["pooled"] = compute_test_loss(all_rows_mask, client_ids=all_rows_mask)

_, ax = plt.subplots(figsize=(6, 3), layout="constrained")
ax.bar_label(ax.barh(list(losses), list(losses.values())), fmt="%.3f", padding=3)
ax.set(xlabel="Log loss on held-out patients (lower is better)", xmargin=0.12)
ax.invert_yaxis()
plt.show()
