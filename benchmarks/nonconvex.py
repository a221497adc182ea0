"""The effect of Langevin noise on the non-convex ``smooth_zero_one`` loss.

The label is the sign of a product of three features plus noise. No single split reduces the
loss, which is flat for large negative margins, so noiseless descent can stop at a local minimum.
"""

import numpy as np

from benchmarks import report
from sgbt import SGLBClassifier

SETTINGS = {
    "log_loss, no noise": {"loss": "log_loss", "langevin": False},
    "smooth_zero_one, no noise": {"langevin": False},
    "smooth_zero_one, shrinkage only": {"langevin": False, "model_shrink_rate": 1e-3},
    "smooth_zero_one, default noise": {},
    **{
        f"smooth_zero_one, T = {temperature}": {
            "diffusion_temperature": temperature,
            "model_shrink_rate": 1e-3,
        }
        for temperature in (1_000, 100, 10)
    },
}


def compute_error_rates(parameters, seed):
    """Return the training and test error rates."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((21_000, 3))
    y = np.sin(X.prod(axis=1)) + rng.standard_normal(len(X)) > 0
    common_parameters = {
        "loss": "smooth_zero_one",
        "n_estimators": 500,
        "max_bins": 6,
        "random_strength": 0,
    }
    model = SGLBClassifier(
        **common_parameters | parameters, n_chains=1, early_stopping=False, random_state=seed
    ).fit(X[:1000], y[:1000])
    return 1 - model.score(X[:1000], y[:1000]), 1 - model.score(X[1000:], y[1000:])


def run_benchmark(options):
    seeds = range(options.seed, options.seed + 4 * options.repeats)
    for depth, learning_rate in [(1, 0.1), (3, 0.01), (3, 0.1)]:
        tree_parameters = {"max_depth": depth, "learning_rate": learning_rate}
        results = {
            name: np.array(
                [compute_error_rates(parameters | tree_parameters, seed) for seed in seeds]
            )
            for name, parameters in SETTINGS.items()
        }
        report.print_header(
            f"depth {depth}, step {learning_rate}",
            "training error",
            "test error",
            "less that of no noise",
        )
        for name, result in results.items():
            error_difference = result[:, 1] - results["smooth_zero_one, no noise"][:, 1]
            standard_error = error_difference.std(ddof=1) / np.sqrt(len(error_difference))
            report.print_row(
                name, *result.mean(axis=0), f"{error_difference.mean():+.4f} ± {standard_error:.4f}"
            )
