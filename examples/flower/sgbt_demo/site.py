"""The client app, built from a function that loads the site's data."""

import pandas as pd

from sgbt.flower import client_app


def load_data(context):
    table = pd.read_csv(context.node_config["table"])
    return table.drop(columns="target"), table["target"]


app = client_app(load_data)
