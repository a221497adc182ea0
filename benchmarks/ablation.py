"""What Langevin noise changes: the test loss, and how well the members' spread ranks the errors."""

import numpy as np
import pandas as pd

from benchmarks import data, peers, report

NOISE_LEVELS = {
    "none": {"langevin": False},
    "default": {},
    "posterior": {"diffusion_temperature": "posterior"},
}
MODES = {"default chains": {}, "one chain": {"n_chains": 1}}


def compute_rejection_ratio(errors, uncertainty):
    """Return the prediction-rejection ratio: 1 if ``uncertainty`` sorts the errors, 0 at random."""

    def compute_area(keys):
        return errors[np.argsort(keys)].cumsum().mean() - errors.sum() * (1 + 1 / len(errors)) / 2

    return compute_area(uncertainty) / compute_area(errors)


def score_fit(split, seed, parameters):
    model = peers.make_sglb_estimator(split, random_state=seed, **parameters).fit(split.X, split.y)
    members, predictions = model.predict_members(split.X_test), model.predict(split.X_test)
    if split.task == "regression":
        errors, spread = (predictions - split.y_test) ** 2, members.var(axis=0)
    else:
        errors, spread = 1.0 * (predictions != split.y_test), members.var(axis=0).sum(axis=1)
    return split.compute_loss(split.predict_test(model)), compute_rejection_ratio(errors, spread)


def run_benchmark(options):
    rows = []
    for name in data.list_datasets(options.data):
        if data.is_selected(name, options):
            for seed, split in data.load_seeded_splits(options.data, name, options):
                rows += [
                    (mode, noise, name, *score_fit(split, seed, MODES[mode] | parameters))
                    for mode in MODES
                    for noise, parameters in NOISE_LEVELS.items()
                ]
    keys = ["mode", "noise", "set"]
    table = pd.DataFrame(rows, columns=[*keys, "loss", "rejection ratio"]).groupby(keys).mean()
    table["loss"] = np.log(table["loss"] / table.xs("default", level="noise")["loss"])
    table = table.groupby(keys[:2]).mean()
    report.print_frame(table.assign(loss=np.exp(table["loss"])))
