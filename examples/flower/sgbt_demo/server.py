"""The server app, built from a function that returns the estimator."""

import json

from sgbt import FederatedGBDTClassifier
from sgbt.flower import server_app


def make_estimator(context):
    parameters = json.loads(context.run_config["parameters"])
    return FederatedGBDTClassifier(pipelined=True, verbose=1, **parameters)


app = server_app(make_estimator)
