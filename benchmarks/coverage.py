"""The empirical coverage of the default intervals, on more splits than the slow peers allow."""

import numpy as np

from benchmarks import data, peers, report

LEVELS = (0.8, 0.9, 0.95)


def compute_coverage(split, seed, n_threads, groups=None):
    """Return the coverage at each of `LEVELS`, then at 90% in each quintile of interval width."""
    model = peers.make_sglb_estimator(split, random_state=seed, n_jobs=n_threads).fit(
        split.X, split.y, groups=groups
    )
    intervals = [model.predict_interval(split.X_test, level).T for level in LEVELS]
    coverage_masks = [(low <= split.y_test) & (split.y_test <= high) for low, high in intervals]
    quintile_masks = np.array_split(
        coverage_masks[1][np.argsort(intervals[1][1] - intervals[1][0])], 5
    )
    return [mask.mean() for mask in [*coverage_masks, *quintile_masks]]


def run_benchmark(options):
    if options.data is None:
        raise SystemExit("This benchmark needs --data.")
    report.print_header("set", "splits", "80%", "90%", "95%", "worst fifth at 90%")
    for name in data.list_datasets(options.data):
        first_split = data.load_split(options.data, name)
        if first_split.task != "regression" or not data.is_selected(name, options):
            continue
        for by_client in [False] if first_split.client_ids is None else [False, True]:
            n_splits = options.repeats * (4 if by_client or len(first_split.y) < 3000 else 1)
            splits = [
                (seed, data.load_split(options.data, name, seed, by_client=by_client))
                for seed in range(options.seed, options.seed + min(n_splits, 20))
            ]
            means = np.mean(
                [
                    compute_coverage(
                        split, seed, max(options.threads), split.client_ids if by_client else None
                    )
                    for seed, split in splits
                ],
                axis=0,
            )
            label = f"{name}, new clients with `groups`" if by_client else name
            report.print_row(
                label, len(splits), *(f"{mean:.3f}" for mean in [*means[:3], means[3:].min()])
            )
