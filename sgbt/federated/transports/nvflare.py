"""Bytes over the auxiliary channel of an NVIDIA FLARE job.

A FLARE task takes 0.2 s or more, so there is only one, the handshake. It shows that the sites' job
processes are running, and every later message is an auxiliary request.
"""

import hmac
import logging
import math
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from nvflare.apis.controller_spec import Task
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.shareable import Shareable, make_reply

# The name of the handshake task, and the topic of the auxiliary requests.
TOPIC = "sgbt"

_logger = logging.getLogger(__name__)


def _sign_payload(key: bytes, payload: bytes) -> bytes:
    return hmac.digest(key, payload, "sha256")


def serve_messages(handle_message: Callable[[bytes], bytes], fl_ctx: Any) -> Any:
    """Pass the server's messages to ``handle_message``, and return the handshake's result."""
    # Other sites can send auxiliary requests too, and a handler cannot verify the sender's name.
    # So the server signs them with this key, which goes only to the server, as the task's result.
    key, name = secrets.token_bytes(), fl_ctx.get_identity_name()

    def handle_request(topic: str, request: Any, fl_ctx: Any) -> Any:
        payload, signature = request["payload"], request["signatures"].get(name, b"")
        if not hmac.compare_digest(signature, _sign_payload(key, payload)):
            return make_reply(ReturnCode.BAD_REQUEST_DATA)
        return Shareable({"payload": handle_message(payload)})

    fl_ctx.get_engine().register_aux_message_handler(TOPIC, handle_request)
    return Shareable({"key": key})


def refuse_handshake(reason: str) -> Any:
    """Return the handshake's result for a site that cannot take part. The server sees it."""
    return Shareable({"refusal": reason})


class FlareTransport:
    """A `Transport` in the server process of a job. A node's id is its index in ``sites``."""

    def __init__(self, sites: Sequence[str], fl_ctx: Any, abort_signal: Any) -> None:
        self._sites, self._context, self._abort_signal = list(sites), fl_ctx, abort_signal
        self._keys: dict[str, bytes] = {}

    def connect_sites(self, controller: Any, timeout: float) -> None:
        """Run the handshake, and raise an error that names any site that does not complete it."""
        task = Task(TOPIC, Shareable(), timeout=math.ceil(timeout))
        controller.broadcast_and_wait(
            task,
            self._context,
            targets=self._sites,
            min_responses=len(self._sites),
            abort_signal=self._abort_signal,
        )
        self._check_not_aborted()
        results = {item.client.name: item.result for item in task.client_tasks}
        for site in self._sites:
            if (result := results.get(site)) is None:
                raise TimeoutError(f"The site {site!r} did not start in {timeout:g} seconds.")
            if "key" not in result:
                reason = result.get("refusal", result.get_return_code())
                raise ValueError(f"The site {site!r} refused. {reason}")
            self._keys[site] = result["key"]

    def list_nodes(self) -> range:
        self._check_not_aborted()
        return range(len(self._sites))

    def send_message(
        self, node_ids: Sequence[int], payload: bytes, timeout: float
    ) -> dict[int, bytes]:
        sites = [self._sites[node_id] for node_id in node_ids]
        signatures = {site: _sign_payload(self._keys[site], payload) for site in sites}
        request = Shareable({"payload": payload, "signatures": signatures})
        engine = self._context.get_engine()
        replies = engine.send_aux_request(sites, TOPIC, request, timeout, self._context)
        payloads = {}
        for site, reply in replies.items():
            if isinstance(content := reply.get("payload"), bytes):
                payloads[self._sites.index(site)] = content
            else:
                _logger.warning("The request to %r failed: %s.", site, reply.get_return_code())
        if len(payloads) < len(sites):
            self._check_not_aborted()
        return payloads

    def _check_not_aborted(self) -> None:
        if self._abort_signal.triggered:
            raise RuntimeError(
                "The FLARE job was aborted. Submit it again with the same output_directory to "
                "resume."
            )
