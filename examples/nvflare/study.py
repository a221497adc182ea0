"""The data and the printed results of the FLARE and Flower examples."""

import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

from sgbt import SGLBClassifier, load_model

SITES = ("north", "east", "west")
CSV_HELP = "a table with a two-class 'target' (default: breast cancer)"


def write_site_tables(table, directory):
    """Split the rows of ``table`` into one CSV file for each site, and return the paths by site."""
    paths = {name: directory / f"{name}.csv" for name in SITES}
    for index, path in enumerate(paths.values()):
        table[index :: len(SITES)].to_csv(path, index=False)
    return paths


def run_study(csv_path, train_model):
    """Call ``train_model(home, tables, output_directory)``, and print the model's test results."""
    table = pd.read_csv(csv_path) if csv_path else load_breast_cancer(as_frame=True).frame
    if "target" not in table or table["target"].nunique() != 2:
        sys.exit(f"{csv_path} must have a column named 'target' with two classes.")
    train, test = train_test_split(table, test_size=0.2, random_state=0)
    with tempfile.TemporaryDirectory() as temporary_directory:
        home, start_time = Path(temporary_directory), time.monotonic()
        try:
            train_model(home, write_site_tables(train, home), home / "result")
        except RuntimeError as error:
            sys.exit(str(error))
        except KeyboardInterrupt:
            sys.exit("Interrupted. All processes have been stopped.")
        seconds = time.monotonic() - start_time
        model = load_model(home / "result" / "model.json")
        recipients = [name for name in SITES if (home / name / "model.json").exists()]

    megabytes = sum(record["bytes_per_client"] for record in model.history_) / 1e6
    print(f"{model.n_rounds_} queries, {seconds:.0f} s in all, {megabytes:.1f} MB sent per site")
    print(f"Sites that received the model: {', '.join(recipients)}")
    pooled = SGLBClassifier(n_jobs=1).fit(train.drop(columns="target"), train["target"])
    for name, estimator in [("federated", model), ("pooled", pooled)]:
        probabilities = estimator.predict_proba(test.drop(columns="target"))[:, 1]
        print(f"Held-out AUC, {name}: {roc_auc_score(test['target'], probabilities):.4f}")
