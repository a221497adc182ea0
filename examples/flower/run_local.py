"""Train on three sites through a real Flower deployment on this machine, and print test results."""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

# The examples import each other from the repository's root.
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from examples.flower.deployment import Deployment
from examples.nvflare.study import CSV_HELP, run_study


def train_model(options, home, tables, output_directory):
    parameters = json.dumps({"n_estimators": options.trees, "max_depth": options.depth})
    print("Training. Each exchange takes several seconds.", flush=True)
    with Deployment(home, tables) as deployment:
        run_id = deployment.submit_run(folder=output_directory, parameters=parameters)
        deployment.wait_for_run(run_id)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv", help=CSV_HELP)
    parser.add_argument("--trees", type=int, default=10)
    parser.add_argument("--depth", type=int, default=3)
    options = parser.parse_args()
    run_study(options.csv, partial(train_model, options))
