"""Synthetic data sets, and data sets loaded from a directory."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split


@dataclass(frozen=True)
class Split:
    name: str
    task: str  # "regression", "binary" or "multiclass"
    X: object
    y: np.ndarray
    X_test: object
    y_test: np.ndarray
    client_ids: np.ndarray | None = None
    sample_weight: np.ndarray | None = None
    validation: tuple | None = None
    regression_metric: Callable = root_mean_squared_error

    def compute_loss(self, prediction):
        """Return ``regression_metric`` on the test set, or the log loss of probabilities."""
        if self.task == "regression":
            return self.regression_metric(self.y_test, prediction)
        return log_loss(self.y_test, prediction, labels=np.unique(self.y))

    def predict_test(self, model):
        method = model.predict if self.task == "regression" else model.predict_proba
        return method(self.X_test)


def make_synthetic_split(n_rows, n_features, task, seed=0, n_classes=2, n_test=50_000):
    """Return a `Split` with smooth, step and pairwise effects of decreasing size, plus noise."""
    rng = np.random.default_rng([seed, n_rows, n_features])
    X = rng.standard_normal((n_rows + n_test, n_features), dtype=np.float32)
    shape_functions = [np.positive, np.abs, lambda x: np.sin(2 * x), lambda x: 2.0 * (x > 0.5)]

    def sample_signal():
        total = np.zeros(len(X))
        for rank, column in enumerate(rng.permutation(n_features)[:20]):
            total += shape_functions[rank % 4](X[:, column]) / np.sqrt(1 + rank)
            if rank % 3 == 0:
                total += X[:, column] * np.tanh(X[:, rng.integers(n_features)]) / np.sqrt(1 + rank)
        return total - total.mean()

    if task == "regression":
        y = sample_signal() + rng.standard_normal(len(X))
    elif task == "binary":
        y = (rng.random(len(X)) < expit(1.5 * sample_signal())).astype(int)
    else:
        y = np.argmax(
            [1.5 * sample_signal() + rng.gumbel(size=len(X)) for _ in range(n_classes)], axis=0
        )
    name = f"{n_rows:,} x {n_features} {task if task != 'multiclass' else f'{n_classes} classes'}"
    return Split(name, task, X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:])


def is_selected(name, options):
    return not options.only or any(word in name for word in options.only)


def list_datasets(directory):
    return sorted(path.name.split(".")[0] for path in directory.glob("*.csv*")) if directory else []


def list_regression_datasets(directory):
    names = list_datasets(directory)
    return [name for name in names if load_split(directory, name).task == "regression"]


def read_frame(directory, name):
    path = next(directory.glob(f"{name}.csv*"), None)
    if path is None:
        raise SystemExit(f"{directory} contains neither {name}.csv nor {name}.csv.gz.")
    return pd.read_csv(path)


def load_split(
    directory, name, split_index=0, test_fraction=0.2, by_client=False, client_as_feature=False
):
    """Return split ``split_index`` of a data set: from NAME.splits.npy, or else at random."""
    frame = read_frame(directory, name)
    target = frame.pop("target")
    client_ids = frame.pop("client").to_numpy() if "client" in frame else None
    if client_as_feature:
        frame["client"] = [f"client_{client_id}" for client_id in client_ids]
    if target.nunique() == 2 or not pd.api.types.is_numeric_dtype(target):
        task = "binary" if target.nunique() == 2 else "multiclass"
        y = np.unique(target, return_inverse=True)[1]
    else:
        task, y = "regression", target.to_numpy(float)

    rng = np.random.default_rng(split_index)
    splits_path = directory / f"{name}.splits.npy"
    if by_client:
        unique_clients = rng.permutation(np.unique(client_ids))
        test_indices = np.flatnonzero(
            np.isin(client_ids, unique_clients[: round(test_fraction * len(unique_clients))])
        )
    elif splits_path.exists():
        splits = np.load(splits_path)
        test_indices = splits[split_index % len(splits)]
    else:
        test_indices = rng.permutation(len(y))[: round(test_fraction * len(y))]
    train_indices = rng.permutation(np.setdiff1d(np.arange(len(y)), test_indices))
    client_ids = None if client_ids is None else client_ids[train_indices]
    return Split(
        name,
        task,
        frame.iloc[train_indices],
        y[train_indices],
        frame.iloc[test_indices],
        y[test_indices],
        client_ids,
    )


def load_seeded_splits(directory, name, options, **split_parameters):
    """Return pairs of seed and split, at most as many as the data set has standard splits."""
    n_splits = options.splits or (options.repeats if len(read_frame(directory, name)) < 2000 else 1)
    splits_path = directory / f"{name}.splits.npy"
    if splits_path.exists():
        n_splits = min(n_splits, len(np.load(splits_path)))
    seeds = range(options.seed, options.seed + n_splits)
    return [(seed, load_split(directory, name, seed, **split_parameters)) for seed in seeds]


def split_at_random(name, X, y, seed, test_fraction=0.2):
    """Return a regression `Split` of the frame ``X`` and the array ``y``, with shuffled rows."""
    X, X_test, y, y_test = train_test_split(X, y, test_size=test_fraction, random_state=seed)
    return Split(name, "regression", X, y, X_test, y_test)


def make_random_splits(name, X, y, options):
    """Return pairs of seed and split, as many as ``--splits`` or else ``--repeats``."""
    seeds = range(options.seed, options.seed + (options.splits or options.repeats))
    return [(seed, split_at_random(name, X, y, seed)) for seed in seeds]
