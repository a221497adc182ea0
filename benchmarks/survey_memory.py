"""Each library's peak memory in a fit, in a separate process. Part of `survey`; needs Linux."""

import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks import data, peers, report

FIT_FUNCTIONS = {
    "sgbt": lambda split, n_iterations: peers.fit_sgbt(
        split, n_estimators=n_iterations, n_chains=1, early_stopping=False, n_jobs=1
    ),
    "catboost": lambda split, n_iterations: peers.fit_catboost(
        split, iterations=n_iterations, thread_count=1
    ),
    "hessboost": lambda split, n_iterations: peers.fit_hessboost(split, n_iterations, nthread=1),
}


def read_status_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure_relative_peak_memory(name, seed):
    FIT_FUNCTIONS[name](data.make_synthetic_split(100, 4, "regression"), 1)  # Loads the library.
    split = data.make_synthetic_split(1_500_000, 24, "regression", seed)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    initial_bytes = read_status_bytes("VmRSS")
    FIT_FUNCTIONS[name](split, 5)
    return (read_status_bytes("VmHWM") - initial_bytes) / split.X.nbytes


def compare_peak_memory(seed):
    report.print_header("1,500,000 x 24 float32", "peak memory beyond X, over X")
    for name in FIT_FUNCTIONS:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            report.print_row(
                name, f"{pool.submit(measure_relative_peak_memory, name, seed).result():.2f}"
            )
