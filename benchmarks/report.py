"""Time and memory measurement, and Markdown table output."""

import time
import tracemalloc

import numpy as np


def time_call(function):
    """Return the result of ``function()`` and its wall time in seconds."""
    start_time = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start_time


def benchmark_interleaved(functions, repeats, min_seconds=0.0):
    """Return each function's result and minimum time.

    Calls are interleaved, so that changes in system load affect all ``functions`` equally.
    """
    runs, deadline = [], time.perf_counter() + min_seconds
    while len(runs) < repeats or time.perf_counter() < deadline:
        runs.append({name: time_call(function) for name, function in functions.items()})
    return {name: (runs[0][name][0], min(run[name][1] for run in runs)) for name in functions}


def compute_geometric_mean(ratios):
    return float(np.exp(np.mean(np.log(ratios))))


def print_header(*names):
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def print_row(*values):
    texts = [
        f"{value:.4g}" if isinstance(value, float | np.floating) else str(value) for value in values
    ]
    print("|", " | ".join(texts), "|", flush=True)


def print_frame(frame):
    """Print a data frame and its index as a table, with empty cells for missing values."""
    frame = frame.reset_index()
    print_header(*frame.columns)
    for row in frame.astype(object).where(frame.notna(), "").itertuples(index=False):
        print_row(*row)


def measure_peak_bytes(function):
    """Return the peak memory that Python and NumPy allocate during ``function()``, in bytes."""
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak
