"""The interface of a transport."""

from collections.abc import Mapping, Sequence
from typing import Protocol


class Transport(Protocol):
    """Delivers messages to nodes, each of which runs one site. It must authenticate them."""

    def list_nodes(self) -> Sequence[int]:
        """Return the ids of the nodes that appear to be online."""

    def send_message(
        self, node_ids: Sequence[int], payload: bytes, timeout: float
    ) -> Mapping[int, bytes]:
        """Send ``payload`` to each node, and return the replies within ``timeout`` seconds."""
