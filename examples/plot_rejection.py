"""
Which cases should go to a person?
==================================

Rejecting the most uncertain digits removes most of the errors.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from sgbt import SGLBClassifier
from sgbt.plotting import RejectionDisplay

X_train, X_test, y_train, y_test = train_test_split(
    *load_digits(return_X_y=True), test_size=0.7, random_state=0
)
model = SGLBClassifier(n_estimators=150, random_state=0).fit(X_train, y_train)

RejectionDisplay.from_estimator(model, X_test, y_test)
plt.show()

# %%
# A prediction set with more than one digit also marks a case for manual review.
prediction_sets = model.predict_set(X_test, 0.99)
coverage = prediction_sets[np.arange(len(y_test)), y_test].mean()
print(f"The sets contain the true digit in {coverage:.1%} of cases")
print(f"{np.mean(prediction_sets.sum(axis=1) > 1):.0%} of them contain more than one digit")

# %%
# Images with shuffled pixels are out of distribution, and get high novelty scores.
X_shuffled = np.random.default_rng(0).permuted(X_test, axis=1)
for name, images in [("ordinary", X_test), ("shuffled", X_shuffled)]:
    print(f"{np.mean(model.novelty_score(images) > 0.95):.0%} of the {name} images are flagged")
