import numpy as np

from sgbt import losses


class Expectile(losses.Loss):
    def value(self, y, margin):
        return np.where(y > margin[0], 0.9, 0.1) * (y - margin[0]) ** 2 / 2

    def derivatives(self, y, margin):
        weight = np.where(y > margin, 0.9, 0.1)
        return weight * (margin - y), weight
