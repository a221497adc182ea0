"""The time of default fits, with all their chains and calibration, beside ChimeraBoost's."""

from functools import partial

from benchmarks import accuracy, data, report
from benchmarks.cache import is_peer


def run_benchmark(options):
    names = options.methods or ["chimeraboost", "chimeraboost bagged"]
    fits = {name: accuracy.FITS[name] for name in ["sgbt", *filter(is_peer, names)]}
    n_threads, rows = max(options.threads), {}
    # The first calls compile ChimeraBoost's kernels, and start both libraries' processes.
    for task in ("regression", "binary"):
        split = data.make_synthetic_split(3000, 8, task, n_test=10)
        for fit_model in fits.values():
            fit_model(split, options.seed, n_threads)
    for name in data.list_datasets(options.data):
        if data.is_selected(name, options):
            split = data.load_split(options.data, name, options.seed)
            calls = {key: partial(fit, split, options.seed, n_threads) for key, fit in fits.items()}
            results = report.benchmark_interleaved(calls, options.repeats, min_seconds=3)
            seconds = results.pop("sgbt")[1]
            rows[name] = {"sgbt, s": seconds}
            rows[name] |= {f"over {key}": time / seconds for key, (_, time) in results.items()}
    accuracy.print_summary(rows)
