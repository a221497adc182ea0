"""Bytes over Flower's Message API."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from sgbt._utils.imports import import_extra

RECORD_NAME = "sgbt"

_logger = logging.getLogger(__name__)
# In seconds. Flower's own send_and_receive polls every 3 s.
_POLL_INTERVAL = 0.2
# An exchange takes up to this many seconds on a busy machine, so no message expires sooner.
_MIN_TIMEOUT = 30.0
# A reason is text from another party, so only its start is shown.
_MAX_REASON_LENGTH = 1000


def create_message(payload: bytes, **options: Any) -> Any:
    """Return a Flower ``Message`` that holds ``payload``. ``options`` are its other arguments."""
    flower = import_extra("flwr.app", "flower")
    content = flower.RecordDict({RECORD_NAME: flower.ConfigRecord({"bytes": payload})})
    return flower.Message(content, **options)


def get_payload(message: Any) -> bytes:
    payload = message.content.config_records.get(RECORD_NAME, {}).get("bytes")
    return payload if isinstance(payload, bytes) else b""


class FlowerTransport:
    """A `Transport` over the ``Grid`` of a ServerApp.

    ``errors`` has a description for each node whose last reply was an error.
    """

    def __init__(self, grid: Any) -> None:
        self._grid = grid
        self.errors: dict[int, str] = {}

    def list_nodes(self) -> list[int]:
        return list(self._grid.get_node_ids())

    def send_message(
        self, node_ids: Sequence[int], payload: bytes, timeout: float
    ) -> dict[int, bytes]:
        # A total needs every node, so nothing is sent while one is offline.
        if not set(node_ids) <= set(self.list_nodes()):
            return {}
        timeout = max(timeout, _MIN_TIMEOUT)
        messages = [
            create_message(payload, dst_node_id=node_id, message_type="query", ttl=timeout)
            for node_id in node_ids
        ]
        # The SuperLink's own error replies lack the node's id, so replies are matched by message.
        pending = dict(zip(self._grid.push_messages(messages), node_ids, strict=False))
        # Flower logs a message that it rejects, and gives it an empty id.
        pending.pop("", None)
        deadline, payloads = time.monotonic() + timeout, dict[int, bytes]()
        while pending and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL)
            for reply in self._grid.pull_messages(list(pending)):
                if (node_id := pending.pop(reply.metadata.reply_to_message_id, None)) is None:
                    continue
                if reply.has_error():
                    self._record_error(node_id, reply.error)
                else:
                    self.errors.pop(node_id, None)
                    payloads[node_id] = get_payload(reply)
        return payloads

    def _record_error(self, node_id: int, error: Any) -> None:
        reason = str(error.reason)[:_MAX_REASON_LENGTH]
        description = f"The node {node_id} replied with the error {error.code}: {reason}"
        if self.errors.get(node_id) != description:
            _logger.warning(description)
        self.errors[node_id] = description
