"""Slow reference implementations. Nothing here imports sgbt."""

from functools import cache
from itertools import permutations

import numpy as np


def make_split_dict(positions, *fields):
    return dict(zip(positions.tolist(), zip(*fields, strict=True), strict=True))


def find_leaf_position(row, splits):
    """Return the leaf position. ``splits[position]`` is (feature, threshold, missing_left)."""
    position = 1
    while position in splits:
        feature, threshold, missing_left = splits[position]
        left = missing_left if np.isnan(row[feature]) else row[feature] <= threshold
        position = 2 * position + (not left)
    return position


def fit_symmetric_boosting(X, y, *, n_rounds, depth, learning_rate, l2, compute_shrinkage):
    """Return the training predictions of exhaustive symmetric trees under squared error."""
    target, margin = (y - y.mean()) / y.std(), np.zeros(len(y))
    candidates = [column > value for column in X.T for value in np.unique(column)[:-1]]
    for iteration in range(n_rounds):
        margin *= compute_shrinkage(iteration) if iteration else 1
        gradient, leaf = margin - target, np.zeros(len(y), int)

        def compute_score(groups, gradient=gradient):
            return sum(
                gradient[groups == group].sum() ** 2 / (np.sum(groups == group) + l2)
                for group in set(groups)
            )

        for _ in range(depth):
            best = max((2 * leaf + right for right in candidates), key=compute_score)
            leaf = best if compute_score(best) > compute_score(leaf) else leaf
        for group in set(leaf):
            margin[leaf == group] -= (
                learning_rate * gradient[leaf == group].sum() / (np.sum(leaf == group) + l2)
            )
    return y.mean() + y.std() * margin


def fit_depthwise_boosting(
    X, y, *, is_binary, bounds, n_questions, n_trees, depth, learning_rate, l2=1.0
):
    """Return the training margins of depthwise trees with equidistant thresholds in each node."""
    margin = np.zeros(len(y))
    for _ in range(n_trees):
        prediction = 1 / (1 + np.exp(-margin)) if is_binary else margin.copy()
        gradient = prediction - y
        hessian = prediction * (1 - prediction) if is_binary else np.ones(len(y))

        def compute_score(rows, gradient=gradient, hessian=hessian):
            return gradient[rows].sum() ** 2 / (hessian[rows].sum() + l2)

        nodes = [(np.ones(len(y), bool), list(bounds), 0)]
        while nodes:
            rows, ranges, level = nodes.pop()
            candidates = []
            for feature, (low, high) in enumerate(ranges if level < depth else []):
                for index in range(1, n_questions + 1):
                    threshold = low + index * (high - low) / (n_questions + 1)
                    sides = rows & (X[:, feature] <= threshold), rows & (X[:, feature] > threshold)
                    candidates.append((sum(map(compute_score, sides)), feature, threshold, sides))
            best = max(candidates, key=lambda candidate: candidate[0], default=[-1])
            if best[0] <= compute_score(rows):
                margin[rows] -= learning_rate * gradient[rows].sum() / (hessian[rows].sum() + l2)
                continue
            _, feature, threshold, sides = best
            low, high = ranges[feature]
            for side, child_range in zip(sides, [(low, threshold), (threshold, high)], strict=True):
                child_ranges = [*ranges[:feature], child_range, *ranges[feature + 1 :]]
                nodes.append((side, child_ranges, level + 1))
    return margin


def compute_shapley_values(row, nodes, n_players):
    """Average marginal contributions over all permutations. ``nodes`` are one tree's records."""

    def compute_expectation(coalition, node_index=0):
        node = nodes[node_index]
        if node["leaf"] is not None:
            return np.asarray(node["value"])
        children = node["left"], node["right"]
        if node["player"] in coalition:
            value = row[node["player"]]
            if value is None or value != value:
                return compute_expectation(coalition, children[not node["missing_left"]])
            left = (
                value in node["left_levels"]
                if node["threshold"] is None
                else value <= node["threshold"]
            )
            return compute_expectation(coalition, children[not left])
        covers = np.array([nodes[child]["cover"] for child in children]) + 1e-12
        return (
            sum(
                cover * compute_expectation(coalition, child)
                for cover, child in zip(covers, children, strict=True)
            )
            / covers.sum()
        )

    orders = list(permutations(range(n_players)))
    get_expectation = cache(compute_expectation)
    values = [0] * n_players
    for order in orders:
        for index, player in enumerate(order):
            coalition = frozenset(order[:index])
            gain = get_expectation(coalition | {player}) - get_expectation(coalition)
            values[player] = values[player] + gain / len(orders)
    return np.array(values)
