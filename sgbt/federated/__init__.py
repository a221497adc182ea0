"""Boosting from the totals of clients' responses.

`messages` defines the queries. `client` holds rows and responds, `server` and `algorithms` see only
totals, and an `Aggregator` connects the two.
"""

from sgbt.federated.aggregator import Aggregator
from sgbt.federated.client.declarations import check_rows
from sgbt.federated.client.policy import SitePolicy
from sgbt.federated.client.site import Site
from sgbt.federated.secure_aggregation import SecureAggregator
from sgbt.federated.simulation import SimulatedAggregator
from sgbt.federated.transports import Transport

__all__ = [
    "Aggregator",
    "SecureAggregator",
    "SimulatedAggregator",
    "Site",
    "SitePolicy",
    "Transport",
    "check_rows",
]
