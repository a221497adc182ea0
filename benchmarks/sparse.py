"""Time, memory and loss on sparse input, beside LightGBM. Each fit has a process of its own."""

import resource
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
from scipy import sparse
from scipy.special import expit
from sklearn.metrics import log_loss

from benchmarks import data, report

N_ROUNDS, N_COLUMNS, N_TEST_ROWS = 100, 50_000, 10_000
# The rows, the stored values of each, and whether the columns' frequencies follow Zipf's law.
CASES = {
    "uniform": (20_000, 50, False),
    "uniform, 10x rows": (200_000, 50, False),
    "uniform, 10x density": (20_000, 500, False),
    "zipf": (20_000, 50, True),
}


def make_documents(n_rows, row_length, is_zipf, seed):
    """Return term weights, and labels from a logistic model of a hundredth of the columns."""
    rng, size = np.random.default_rng(seed), (n_rows + N_TEST_ROWS) * row_length
    columns = N_COLUMNS ** rng.random(size) - 1 if is_zipf else N_COLUMNS * rng.random(size)
    pointers = np.arange(0, size + 1, row_length, dtype=np.int32)
    shape = n_rows + N_TEST_ROWS, N_COLUMNS
    X = sparse.csr_matrix((0.5 + rng.random(size), columns.astype(np.int32), pointers), shape)
    X.sum_duplicates()
    logits = X @ (rng.normal(size=N_COLUMNS) * (rng.random(N_COLUMNS) < 0.01))
    y = rng.random(len(logits)) < expit(3 * (logits - logits.mean()) / logits.std())
    return X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:]


def create_model(method, n_threads):
    if method == "lightgbm":
        from lightgbm import LGBMClassifier

        return LGBMClassifier(n_estimators=N_ROUNDS, n_jobs=n_threads, verbose=-1)
    from sgbt import FederatedGBDTClassifier, SGLBClassifier

    estimator_class = SGLBClassifier if method == "sgbt" else FederatedGBDTClassifier
    # Early stopping would end some fits before all their rounds.
    options = {"n_iter_no_change": N_ROUNDS, "n_jobs": n_threads, "random_state": 0}
    return estimator_class(n_estimators=N_ROUNDS, **options)


def measure_fit(case, method, n_threads, seed):
    """Return the seconds, the peak megabytes of the calling process, and the test loss."""
    X, y, X_test, y_test = make_documents(*CASES[case], seed)
    model = create_model(method, n_threads)
    seconds = report.time_call(lambda: model.fit(X, y))[1]
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    probabilities, prediction_seconds = report.time_call(lambda: model.predict_proba(X_test))
    return seconds, megabytes, log_loss(y_test, probabilities), prediction_seconds


def run_benchmark(options):
    report.print_header("case", "method", "fit, s", "peak MB", "log loss", "predict, s")
    for case in (name for name in CASES if data.is_selected(name, options)):
        for method in options.methods or ["lightgbm", "sgbt", "federated"]:
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                arguments = case, method, max(options.threads), options.seed
                report.print_row(case, method, *pool.submit(measure_fit, *arguments).result())
