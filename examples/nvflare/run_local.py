"""Train on three sites through a real FLARE deployment on this machine, and print test results."""

import argparse
import sys
from pathlib import Path

# The examples import each other from the repository's root.
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from examples.nvflare.deployment import Deployment
from examples.nvflare.namespace import enter_network_namespace
from examples.nvflare.study import CSV_HELP, run_study
from sgbt import FederatedGBDTClassifier


def train_model(home, tables, output_directory):
    print("Provisioning, and starting a server and three sites.", flush=True)
    with Deployment(home, tables) as deployment:
        job_id = deployment.submit_estimator(FederatedGBDTClassifier(), output_directory)
        print("Training.", flush=True)
        deployment.wait_for_job(job_id)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv", help=CSV_HELP)
    options = parser.parse_args()
    enter_network_namespace()
    run_study(options.csv, train_model)
