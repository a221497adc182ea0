"""Benchmark sgbt against the installed peer libraries, and print time ratios and test losses."""

import argparse
from importlib import import_module
from pathlib import Path

BENCHMARKS = [
    "accuracy",
    "defaults",
    "nonconvex",
    "coverage",
    "distributions",
    "jobs",
    "ablation",
    "federated",
    "federated_calibration",
    "deployment",
    "privacy",
    "sparse",
    "cluster",
    "survey",
]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("benchmark", nargs="?", default="survey", choices=BENCHMARKS)
    parser.add_argument(
        "--data",
        type=Path,
        help="a directory of NAME.csv or NAME.csv.gz files, each with a column named 'target'",
    )
    parser.add_argument(
        "--only", nargs="+", default=[], help="run only cases whose names contain these words"
    )
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--repeats", type=int, default=3, help="number of timings or splits")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rows", type=int, default=20_000_000, help="of the cluster benchmark")
    cached = parser.add_argument_group(
        "options of accuracy, distributions, jobs and federated_calibration"
    )
    cached.add_argument(
        "--splits",
        type=int,
        help="number of splits per data set (default: --repeats below 2,000 rows, otherwise 1)",
    )
    cached.add_argument(
        "--cache", type=Path, help="a JSON file of scores; peers that it holds are not run again"
    )
    cached.add_argument(
        "--methods",
        nargs="+",
        default=[],
        help="run only methods whose names start with these words; cached scores are still shown",
    )
    options = parser.parse_args()
    if options.data is not None and not options.data.is_dir():
        parser.error(f"--data {options.data} is not a directory")
    if options.splits is not None and options.splits < 1:
        parser.error(f"--splits must be at least 1, got {options.splits}")
    import_module(f"benchmarks.{options.benchmark}").run_benchmark(options)


if __name__ == "__main__":
    main()
