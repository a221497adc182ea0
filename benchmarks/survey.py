"""Speed-ups over the fastest peer on the same task. All peer libraries must be installed.

Fits are in plain mode, with posterior sampling, depth 6 and a learning rate of 0.1. The default
symmetric trees are compared with CatBoost and hessboost, and depthwise trees with hessboost, whose
trees are depthwise.
"""

import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

from benchmarks import data, peers, report, survey_fit, survey_memory, survey_predict

# Speed-ups are comparable only between fits of about equal test loss.
MAX_LOSS_RATIO = 1.01


def make_fit_calls(split, settings, n_threads):
    sgbt_parameters, catboost_parameters, hessboost_parameters = settings
    problem_size = (
        len(split.y)
        * split.X.shape[1]
        * max(1, len(set(split.y[:999])) / 4 * (split.task == "multiclass"))
    )
    n_iterations = 200 if problem_size < 1e6 else 100 if problem_size < 8e6 else 40
    common_parameters = {"learning_rate": 0.1, "max_depth": 6, "posterior_sampling": True}
    fit = partial(
        peers.fit_sgbt,
        split,
        **common_parameters | {"early_stopping": False} | sgbt_parameters,
        n_estimators=n_iterations,
        n_chains=1,
        n_jobs=n_threads,
    )
    calls = {"symmetric": partial(fit, random_state=0)}
    if catboost_parameters is not None:
        calls["catboost"] = partial(
            peers.fit_catboost,
            split,
            **common_parameters | catboost_parameters,
            iterations=n_iterations,
            thread_count=n_threads,
        )
    if hessboost_parameters is not None:
        calls["hessboost"] = partial(
            peers.fit_hessboost,
            split,
            n_iterations,
            **common_parameters | hessboost_parameters,
            nthread=n_threads,
        )
        calls["depthwise"] = partial(fit, grow_policy="depthwise", random_state=0)
    return calls


def compare_fits(options):
    pairs = [("symmetric", "catboost"), ("symmetric", "hessboost"), ("depthwise", "hessboost")]
    titles = [f"{policy} over {peer}" for policy, peer in pairs]
    report.print_header("fit", "threads", "sgbt, s", *(f"{title} (loss ratio)" for title in titles))
    ratios = defaultdict(list)
    for split, *settings in survey_fit.generate_cases(options.seed):
        for n_threads in options.threads if data.is_selected(f"fit {split.name}", options) else ():
            results = report.benchmark_interleaved(
                make_fit_calls(split, settings, n_threads), options.repeats
            )
            seconds = {name: elapsed for name, (_, elapsed) in results.items()}
            loss = {
                name: split.compute_loss(predict(split.X_test))
                for name, (predict, _) in results.items()
            }
            table_entries = dict.fromkeys(titles, "")
            for title, (policy, peer) in zip(titles, pairs, strict=True):
                if peer in results:
                    ratio, loss_ratio = seconds[peer] / seconds[policy], loss[policy] / loss[peer]
                    ratios[title, n_threads].append((ratio, loss_ratio))
                    table_entries[title] = f"{ratio:.2f} ({loss_ratio:.3f})"
            report.print_row(
                split.name, n_threads, f"{seconds['symmetric']:.2f}", *table_entries.values()
            )
    report.print_header(
        "geometric mean", "threads", "all rows", f"rows with a loss ratio up to {MAX_LOSS_RATIO}"
    )
    for (title, n_threads), case_ratios in ratios.items():
        comparable_ratios = [
            ratio for ratio, loss_ratio in case_ratios if loss_ratio <= MAX_LOSS_RATIO
        ]
        mean_ratio = report.compute_geometric_mean([ratio for ratio, _ in case_ratios])
        report.print_row(
            title,
            n_threads,
            f"{mean_ratio:.2f}",
            f"{report.compute_geometric_mean(comparable_ratios):.2f}, "
            f"{len(comparable_ratios)} of {len(case_ratios)}"
            if comparable_ratios
            else "",
        )


def generate_other_jobs(options, directory):
    if data.is_selected("search", options):
        split = data.make_synthetic_split(15_000, 12, "regression", options.seed + 1)
        for n_threads in options.threads:
            yield (
                "GridSearchCV, 12 fits",
                n_threads,
                survey_fit.make_grid_search_calls(split, n_threads),
            )
    if data.is_selected("federated", options):
        yield from survey_fit.generate_federated_jobs(options.seed + 1)
    if data.is_selected("predict", options):
        yield from survey_predict.generate_prediction_jobs(options.seed, options.threads, directory)


def compare_threads(options):
    report.print_header("sgbt alone", "1 thread, s", "2 threads, s", "speed-up")
    plain_parameters = {"n_chains": 1, "early_stopping": False, "n_estimators": 100}
    for n_rows, name, settings in [
        (500, "default", {}),
        (5_000, "default", {}),
        (500, "plain", plain_parameters),
        (250_000, "plain", plain_parameters),
        (2_000_000, "plain", plain_parameters),
    ]:
        split = data.make_synthetic_split(n_rows, 20, "regression", options.seed + 1)
        fits = {
            n_jobs: partial(peers.fit_sgbt, split, **settings, n_jobs=n_jobs, random_state=0)
            for n_jobs in (1, 2)
        }
        serial_seconds, parallel_seconds = (
            seconds
            for _, seconds in report.benchmark_interleaved(fits, options.repeats + 1).values()
        )
        report.print_row(
            f"{split.name}, {name}",
            f"{serial_seconds:.2f}",
            f"{parallel_seconds:.2f}",
            f"**{serial_seconds / parallel_seconds:.2f}**",
        )


def run_benchmark(options):
    compare_fits(options)
    report.print_header(
        "job", "threads", "sgbt, ms", "the others' time over sgbt's", "over the fastest"
    )
    with tempfile.TemporaryDirectory() as directory:
        for name, n_threads, calls in generate_other_jobs(options, Path(directory)):
            results = report.benchmark_interleaved(calls, options.repeats, min_seconds=1.0)
            seconds = {peer: elapsed for peer, (_, elapsed) in results.items()}
            sgbt_seconds = seconds.pop("sgbt")
            peer_ratios = ", ".join(
                f"{peer} {elapsed / sgbt_seconds:.2f}" for peer, elapsed in seconds.items()
            )
            seconds.pop("own predict", None)
            report.print_row(
                name,
                n_threads,
                f"{1e3 * sgbt_seconds:,.1f}",
                peer_ratios,
                f"**{min(seconds.values()) / sgbt_seconds:.2f}**",
            )
    if data.is_selected("memory", options):
        survey_memory.compare_peak_memory(options.seed + 1)
    if data.is_selected("threads", options):
        compare_threads(options)
