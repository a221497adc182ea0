"""Sites that are connected to a coordinator within one process."""

import numpy as np

from sgbt import Feature
from sgbt.federated import SecureAggregator, Site
from sgbt.federated.protocol import Call, QueryDecoder, Reply, decode_message
from tests.helpers import make_mixed_frame

X, TARGET = make_mixed_frame(600)
LABELS = np.where(TARGET > 0.5, "high", "low")
# The first site has one class only, and no row from Kyiv.
SITE_INDICES = np.where(
    (LABELS == "low") & (X.city != "Kyiv") & (X.a < 0), 0, 1 + np.arange(600) % 2
)
PRIVATE = {
    "epsilon": 5.0,
    "privacy_unit": "row",
    "classes": ["high", "low"],
    "features": [Feature(name, (-3, 3)) for name in "abc"],
}


class SimulatedCrash(BaseException):
    pass


class InProcessTransport:
    """``before_call(transport, n_sent)`` runs before each call, and may inject failures.

    With a ``directory``, site i has the output directory ``directory / str(i)``.
    """

    def __init__(self, y=LABELS, before_call=lambda *_: None, n_sites=3, directory=None, **options):
        indices = SITE_INDICES if n_sites <= 3 else np.arange(len(X)) % n_sites
        self.tables = {
            index: (X[index == indices], y[index == indices]) for index in range(n_sites)
        }
        self.sites, self.log = {}, []
        self.before_call, self._directory, self._options = before_call, directory, options
        for index in self.tables:
            self.start_site(index, node=index)

    def start_site(self, index, node, **options):
        defaults = {
            "name": f"site {index}",
            "load": lambda: self.tables[index],
            "state": {},
            "output_directory": self._directory and self._directory / str(index),
        }
        self.sites[node] = Site(**defaults | self._options | options)

    def list_nodes(self):
        return list(self.sites)

    def send_message(self, nodes, message, timeout):
        self.before_call(self, len(self.log))
        replies = {
            node: self.sites[node].handle_message(message) for node in nodes if node in self.sites
        }
        self.log.append((message, replies))
        return replies

    def iterate_queries(self):
        """Yield each sent call that has a query, the query, and the response vectors."""
        decoder = QueryDecoder({})
        for message, replies in self.log:
            call, payload = decode_message(message, Call)
            if call.kind not in ("hello", "model"):
                vectors = [
                    np.frombuffer(decode_message(reply, Reply)[1], np.int64)
                    for reply in replies.values()
                ]
                yield call, decoder.decode_query(payload), vectors
                decoder.store_model()


def fit_on_sites(model, transport, output_directory, **options):
    aggregator = SecureAggregator(transport, **{"n_sites": 3, "timeout": 0.05} | options)
    return model.fit_federated(aggregator, output_directory)
