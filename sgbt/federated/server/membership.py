"""Find a run's sites among the nodes that are online."""

import logging
import time
from collections.abc import Sequence

from sgbt.federated.protocol import Call, Reply, decode_message, encode_message
from sgbt.federated.transports import Transport

_logger = logging.getLogger(__name__)
# A refusal is text from another party, so only its start is shown.
_MAX_REASON_LENGTH = 1000


def describe_refusal(site_name: str, reply: Reply) -> str:
    return f"The site {site_name!r} refused. {reply.reason[:_MAX_REASON_LENGTH]}"


class SiteSearch:
    """Has ``n_sites`` sites generate new keys. Unless ``names`` is empty, only those count."""

    def __init__(self, transport: Transport, n_sites: int, names: Sequence[str]) -> None:
        self._transport, self._n_sites, self._names = transport, n_sites, names
        self._replies: dict[int, Reply] = {}
        self._unusable_replies: dict[int, str] = {}

    def wait_for_sites(self, timeout: float) -> dict[int, Reply]:
        """Return the sites' replies by node, sorted by name. After ``timeout``, some may lack."""
        deadline, poll_interval = time.monotonic() + timeout, min(1.0, timeout / 10)
        # An unrelated node may never reply, so the first attempts wait only briefly.
        reply_timeout = timeout / 10
        while True:
            is_last_attempt = time.monotonic() >= deadline
            nodes = self._transport.list_nodes()
            if len(nodes) >= self._n_sites or is_last_attempt:
                started = time.monotonic()
                self._send_handshake(nodes, timeout / 10 if is_last_attempt else reply_timeout)
                if time.monotonic() - started >= reply_timeout:
                    reply_timeout *= 2
            sites = self._select_sites()
            if len(sites) == self._n_sites or is_last_attempt:
                return sites
            time.sleep(poll_interval)
            reply_timeout = max(timeout / 10, min(reply_timeout, deadline - time.monotonic()))

    def create_timeout_error(self, timeout: float) -> TimeoutError:
        online = [reply.name for reply in self._select_sites().values()]
        absent = [name for name in self._names if name not in online]
        return TimeoutError(
            f"After {timeout:g} seconds, {len(online)} of the {self._n_sites} sites are online: "
            f"{online}. Start {absent or 'the others'}, and run again with the same output "
            f"directory to resume. {' '.join(self._unusable_replies.values())}".rstrip()
        )

    def _send_handshake(self, nodes: Sequence[int], timeout: float) -> None:
        self._replies = {node: self._replies[node] for node in self._replies.keys() & set(nodes)}
        if not (new_nodes := [node for node in nodes if node not in self._replies]):
            return
        message, old_replies = encode_message(Call(kind="hello")), dict(self._replies)
        for node, content in self._transport.send_message(new_nodes, message, timeout).items():
            try:
                self._replies[node] = decode_message(content, Reply)[0]
            except ValueError as error:
                if node not in self._unusable_replies:
                    _logger.warning("Ignoring the node %s. %s", node, error)
                self._unusable_replies[node] = f"The node {node} sent an unusable reply. {error}"
        # A site may have restarted as another node, while its old node still appears online.
        new_names = {reply.name for node, reply in self._replies.items() if node in new_nodes}
        for node, reply in old_replies.items():
            if reply.name in new_names:
                del self._replies[node]

    def _select_sites(self) -> dict[int, Reply]:
        """Return the sites that are ready. Raise a ValueError if waiting for more cannot help."""
        replies = sorted(self._replies.items(), key=lambda item: item[1].name)
        replies = [item for item in replies if not self._names or item[1].name in self._names]
        sites = {node: reply for node, reply in replies if reply.status == "ok"}
        names = [reply.name for reply in sites.values()]
        if len(set(names)) < len(names):
            raise ValueError(f"Each site needs a name of its own, got {names}.")
        if len(sites) > self._n_sites:
            raise ValueError(
                f"n_sites={self._n_sites}, but the sites {names} are online. Raise n_sites, or "
                "choose among them with site_names."
            )
        refusals = [reply for _, reply in replies if reply.status == "refused"]
        if refusals and len(sites) < self._n_sites <= len(replies):
            raise ValueError(describe_refusal(refusals[0].name, refusals[0]))
        return sites
