"""The wire format between the coordinator and the sites. Nothing in it is unpickled or executed.

A message is one line of JSON, a `Call` or a `Reply`, followed by a payload. A call's payload is an
`EncodedQuery` in JSON, and a reply's is a vector of little-endian int64.
"""

import json
from collections.abc import MutableMapping
from dataclasses import replace
from functools import reduce
from typing import Any, Literal, NamedTuple

import msgspec

from sgbt.federated import messages
from sgbt.federated.config_schema import EncodedConfig, pack_config, unpack_config
from sgbt.federated.messages import DataLoadingConfig, Query, TrainingConfig
from sgbt.serialization import conversion, model_schema
from sgbt.serialization.consistency import check_chain
from sgbt.serialization.encoding import (
    check_condition,
    decode_struct,
    encode_struct,
    translate_decoding_errors,
)
from sgbt.serialization.model_schema import Count, Record
from sgbt.tree.grower import MAX_DEPTH
from sgbt.tree.structure import Tree

# Any change to the messages, or to how responses are computed, needs a new version.
PROTOCOL_VERSION = 3
MAX_MESSAGE_BYTES = 2**29

_REQUEST_TYPES = {request_type.__name__: request_type for request_type in messages.REQUEST_TYPES}


class Participant(NamedTuple):
    name: str
    key: bytes  # The session's public key.
    signature: bytes  # Of the name and key, by the site's identity key. Empty if it has none.


class Lookup(NamedTuple):
    """Asks whether a site has ``value`` as a class, or as the kind or a category of ``column``."""

    field: Literal["class", "kind", "category"]
    column: int
    value: bool | int | float | str


class Call(Record, kw_only=True):
    """A "hello" requests a new key, and a "count" the numbers of rows and clients.

    A "secret" requests shares of the key for category tags, whose total is ``padded_secret``. A
    "lookup" requests unmasked answers to ``lookups``, so that an error can name the sites that
    disagree. The payload of a "model" is the final model file.
    """

    kind: Literal["hello", "count", "secret", "lookup", "query", "model"]
    run_id: str = ""  # A resumed run keeps it.
    sequence_number: int = 0  # Increases with every call, so that no mask is used twice.
    participants: tuple[Participant, ...] = ()
    columns: tuple[str, ...] = ()  # The run's columns. Empty if the tables have no names.
    is_masked: bool = True
    honest_sites: int = 1  # This many sites' shares of the noise must add up to all of it.
    # The sum of (clipping_bound / noise_stddev)² over this query and the rest of the run.
    planned_budget: float = 0.0
    padded_secret: bytes = b""  # Only the sites can remove the pads.
    lookups: tuple[Lookup, ...] = ()


class Reply(Record, kw_only=True):
    """A "restarted" site has lost its state. The fields from ``key`` on answer a "hello"."""

    status: Literal["ok", "restarted", "refused"]
    name: str = ""
    reason: str = ""
    key: bytes = b""
    signature: bytes = b""
    columns: tuple[str, ...] = ()
    n_columns: int = 0
    min_sites: int = 1
    max_colluding_sites: int | None = 0  # The site counts on no noise of these. None is all.


class EncodedQuery(Record):
    """A `Query` without the parts of the model that the previous queries contained."""

    loading_config: DataLoadingConfig
    requests: list[tuple[str, dict[str, Any]]]  # A class name in `messages`, and its fields.
    # None replaces the stored config and trees, and a number keeps them and must equal their count.
    n_stored_trees: Count | None
    config: EncodedConfig | None
    new_trees: model_schema.Trees | None


def _check_length(n_bytes: int, name: str) -> None:
    if n_bytes > MAX_MESSAGE_BYTES:
        raise ValueError(f"{name} has {n_bytes:,} bytes, over the limit {MAX_MESSAGE_BYTES:,}.")


# The standard library's JSON keeps infinities and lone surrogates, which msgspec's does not.
def _dump_json(value: Any) -> bytes:
    return json.dumps(encode_struct(value)).encode()


def _parse_constant(name: str) -> float:
    check_condition(name != "NaN", "a number is NaN")
    return float(name)


def _load_json(content: bytes, struct_type: Any) -> Any:
    return decode_struct(json.loads(content, parse_constant=_parse_constant), struct_type)


def encode_message(header: Call | Reply, payload: bytes = b"") -> bytes:
    line = json.dumps({"protocol": PROTOCOL_VERSION} | encode_struct(header))
    return line.encode() + b"\n" + payload


def decode_message[Header: (Call, Reply)](
    message: bytes, header_type: type[Header]
) -> tuple[Header, bytes]:
    _check_length(len(message), "The message")
    with translate_decoding_errors("The message"):
        line, _, payload = message.partition(b"\n")
        document = json.loads(line)
        version = document.pop("protocol")
    if version != PROTOCOL_VERSION:
        raise ValueError(
            f"The message has the protocol version {version!r}, and its receiver has version "
            f"{PROTOCOL_VERSION}. Install the same sgbt everywhere."
        )
    with translate_decoding_errors("The message"):
        return decode_struct(document, header_type), payload


class QueryEncoder:
    """Encodes a sequence of queries, so that each config and each tree is sent once."""

    def __init__(self) -> None:
        self._config: TrainingConfig | None = None
        self._n_trees = 0

    def encode_query(self, query: Query) -> bytes:
        config = query.config
        is_stored = config is not None and config is self._config
        new_trees = query.trees[self._n_trees if is_stored else 0 :]
        encoded = EncodedQuery(
            loading_config=query.loading_config,
            requests=[(type(item).__name__, encode_struct(item)) for item in query.requests],
            n_stored_trees=self._n_trees if is_stored else None,
            config=None if config is None or is_stored else pack_config(config),
            new_trees=conversion.pack_trees(new_trees) if new_trees else None,
        )
        payload = _dump_json(encoded)
        _check_length(len(payload), "The query")
        self._config, self._n_trees = config, len(query.trees)
        return payload


class _ReceivedModel(NamedTuple):
    updates: tuple[bytes, ...] = ()  # Each an `EncodedQuery` that had a config or trees.
    config: TrainingConfig | None = None
    trees: tuple[Tree, ...] = ()


def _update_model(model: _ReceivedModel, encoded: EncodedQuery) -> _ReceivedModel:
    if encoded.n_stored_trees is None:
        config = None if encoded.config is None else unpack_config(encoded.config)
        model = _ReceivedModel(config=config)
    else:
        check_condition(
            model.config is not None and len(model.trees) == encoded.n_stored_trees,
            f"it follows {encoded.n_stored_trees} trees, but {len(model.trees)} were received",
        )
        if encoded.new_trees is None:
            return model
    if (config := model.config) is None:
        return model
    new_trees = [] if encoded.new_trees is None else conversion.unpack_trees(encoded.new_trees)
    chain = config.chain
    if model.updates:
        # The chain's own trees were checked with the first update.
        chain = replace(chain, trees=(), shrinkage_factors=chain.shrinkage_factors[:0])
    check_chain(chain.append_trees(new_trees), config.schema.columns, config.loss.n_outputs)
    update = _dump_json(msgspec.structs.replace(encoded, requests=[]))
    return _ReceivedModel((*model.updates, update), config, (*model.trees, *new_trees))


class QueryDecoder:
    """Decodes the queries of a `QueryEncoder`. ``state`` holds their model, as bytes."""

    def __init__(self, state: MutableMapping[str, Any]) -> None:
        self._state, self._model = state, _ReceivedModel()

    def decode_query(self, payload: bytes) -> Query:
        """Return the query. Later queries build on its model only after `store_model`."""
        with translate_decoding_errors("The query"):
            encoded: EncodedQuery = _load_json(payload, EncodedQuery)
            requests = tuple(_decode_request(*item) for item in encoded.requests)
            model, updates = self._model, tuple(self._state.get("model", ()))
            if encoded.n_stored_trees is not None and model.updates != updates:
                stored_queries = (_load_json(update, EncodedQuery) for update in updates)
                model = reduce(_update_model, stored_queries, _ReceivedModel())
            self._model = model = _update_model(model, encoded)
        query = Query(encoded.loading_config, requests, model.config, model.trees)
        _check_length(8 * query.size, "The response")
        return query

    def store_model(self) -> None:
        self._state["model"] = list(self._model.updates)

    def discard_model(self) -> None:
        self._model = _ReceivedModel()
        self.store_model()


def _decode_request(type_name: str, fields: dict[str, Any]) -> messages.Request:
    request = decode_struct(fields, _REQUEST_TYPES[type_name])
    check_condition(request.size >= 0, "a request has a negative size")
    if isinstance(request, messages.TreeRequest):
        check_condition(request.structure.depth <= MAX_DEPTH, "a tree is too deep")
        if request.structure.positions is not None:
            conversion.check_positions(request.structure.positions)
    return request


def decode_query(payload: bytes, state: MutableMapping[str, Any]) -> Query:
    """Return the query, and store its model in ``state`` for the next one."""
    decoder = QueryDecoder(state)
    query = decoder.decode_query(payload)
    decoder.store_model()
    return query
