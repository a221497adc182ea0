"""A site's policy, against a mock coordinator that composes its own calls."""

import json
import math
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from scipy.stats import norm

from sgbt.data.offsets import Offset, OffsetTerm
from sgbt.data.table import Column
from sgbt.federated import Site, SitePolicy, messages
from sgbt.federated.protocol import (
    Call,
    Participant,
    QueryEncoder,
    Reply,
    decode_message,
    encode_message,
)
from sgbt.losses.classification import BinaryLogLoss
from sgbt.model.ensemble import Chain
from sgbt.preprocessing.binning import FeatureBins
from sgbt.privacy import masking
from sgbt.privacy.identity import create_identity_key
from sgbt.privacy.ledger import compute_gdp_mu
from sgbt.tree.structure import NO_SPLITS, SplitConditions, TreeStructure
from sgbt.uncertainty.class_statistics import SlopeLikelihoods

NAMES = ("north", "south", "west")
TABLE = {"X": np.arange(20.0)[:, None], "y": np.arange(20) % 2}
EXACT = messages.DataLoadingConfig(is_classifier=True)
PRIVATE = replace(EXACT, used_columns=((0, Column()),), classes=(0, 1), weight_bound=1.0)
LOSS = BinaryLogLoss()
CONFIG = messages.TrainingConfig(
    schema=messages.DatasetSchema(names=(), columns=(Column(),), classes=(0, 1)),
    loss=LOSS,
    chain=Chain(n_columns=1, scaling=LOSS.scaling(1.0, 1.0), baseline_prediction=np.zeros(1)),
    features=(0,),
    bins=(FeatureBins(np.array([9.5]), 0),),
    max_row_value=1e3,
    rows_are_units=True,
)
MU = compute_gdp_mu(1.0, 1e-6)
# Each of these requests consumes 0.4 of the budget of max_epsilon=1.
NOISE = {"clipping_bound": 1.0, "noise_stddev": 1 / (MU * math.sqrt(0.4))}
LEAVES = messages.LeafStatisticsRequest(
    iteration=0,
    structure=TreeStructure(NO_SPLITS, None),
    candidate_indices=None,
    nodes=np.array([0]),
    n_outputs=1,
    **NOISE,
)
COUNTS = messages.ColumnStatisticsRequest(
    statistic="count",
    feature=0,
    edges=np.array([5.0, 15.0]),
    n_outputs=1,
    row_bound=1.0,
    max_rows_per_unit=1.0,
    **NOISE,
)
# These would make a response, or an error, depend on the number of usable rows or on one category.
SLOPES_PER_ROW = messages.RowStatisticRequest(
    slope_likelihoods=SlopeLikelihoods(slopes=np.ones((1, 20)), max_norm=1.0), **NOISE
)
CENTER_PER_ROW = replace(CONFIG.chain, scaling=replace(CONFIG.chain.scaling, center=(0.0,) * 20))
CATEGORY = Column("category", ("1", "2"))
CATEGORICAL_OFFSET = {
    "loading": replace(PRIVATE, used_columns=((0, CATEGORY),), exposure_feature=0),
    "config": replace(
        CONFIG,
        schema=replace(CONFIG.schema, columns=(CATEGORY,)),
        offset=Offset((OffsetTerm(0, is_exposure=True),)),
    ),
}


class MockCoordinator:
    """Starts three sites in ``directory``, and sends its calls to the first of them."""

    def __init__(self, directory, table=TABLE, pins_keys=True, **policy):
        self.directory, self.n_calls = directory / NAMES[0], 0
        keys = {}
        for name in NAMES:
            (directory / name).mkdir(exist_ok=True)
            keys[name] = create_identity_key(directory / name / "identity.key")
        policy = SitePolicy(public_keys=keys if pins_keys else None, **policy)
        options = {"load": lambda: table, "policy": policy}
        self.sites = [
            Site(name=name, state={}, output_directory=directory / name, **options)
            for name in NAMES
        ]
        hello = encode_message(Call(kind="hello"))
        replies = [decode_message(site.handle_message(hello), Reply)[0] for site in self.sites]
        self.participants = [Participant(item.name, item.key, item.signature) for item in replies]

    def create_message(self, *requests, loading=PRIVATE, config=CONFIG, **fields):
        self.n_calls += 1
        defaults = {"kind": "query", "participants": tuple(self.participants)}
        call = Call(sequence_number=self.n_calls, **defaults | fields)
        query = messages.Query(loading, requests, config)
        return encode_message(call, QueryEncoder().encode_query(query))

    def send_query(self, *requests, **options):
        """Return the reason for the refusal, or None if the site responds."""
        message = self.create_message(*requests, **options)
        reply, payload = decode_message(self.sites[0].handle_message(message), Reply)
        assert reply.status == ("ok" if payload else "refused")
        return reply.reason or None

    def read_lines(self, name):
        path = self.directory / name
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


@pytest.mark.parametrize(
    ("request_", "options", "expected_reason"),
    [
        (LEAVES, {"loading": EXACT}, "nothing without noise"),
        (messages.MetricsRequest(), {}, "has no noise"),
        (messages.SchemaRequest(capacity=1, n_bytes=9), {}, "has no noise"),
        *(
            (replace(LEAVES, **{field: value}), {}, "has no noise")
            for field in NOISE
            for value in (None, 0.0, -1.0, math.inf)
        ),
        (replace(LEAVES, noise_stddev=math.nan), {}, "NaN"),
        (replace(LEAVES, noise_stddev=1.0), {}, "too little noise"),
        (replace(LEAVES, clipping_bound=1e300), {}, "too little noise"),
        (replace(LEAVES, clipping_bound=1e-12, noise_stddev=1e-9), {}, "too little noise"),
        (LEAVES, {"planned_budget": 1.01 * MU**2}, "too little noise"),
        (LEAVES, {"honest_sites": 3}, r"honest_sites must be in [1, 2]"),
        (LEAVES, {"is_masked": False}, "allow_unmasked"),
        (LEAVES, {"kind": "count"}, "needs requests"),
        (LEAVES, {"config": None}, "needs a config"),
        (replace(LEAVES, nodes=np.array([0, 0])), {}, "distinct"),
        (replace(LEAVES, nodes=np.array([0, -1])), {}, "distinct"),
        (replace(LEAVES, has_support=True), {}, "has_support"),
        (replace(COUNTS, edges=np.array([15.0, 5.0])), {}, "sorted"),
        (replace(COUNTS, row_bound=-1e300), {}, "row_bound"),
        (LEAVES, {"loading": replace(PRIVATE, used_columns=None)}, "declare each column"),
        (LEAVES, {"loading": replace(PRIVATE, classes=None)}, "declare its classes"),
        (LEAVES, {"loading": replace(PRIVATE, classes=(0, 1, 2))}, "declared classes"),
        (LEAVES, {"loading": replace(PRIVATE, weight_bound=1e30)}, "overflow"),
        (LEAVES, {"config": replace(CONFIG, indexes_duplicates=True)}, "indexes_duplicates"),
        (LEAVES, {"config": replace(CONFIG, class_weights=np.array([1, np.nan]))}, "class_weights"),
        (replace(COUNTS, edges=np.array([[5.0, 15.0]])), {}, "ndim=1"),
        (SLOPES_PER_ROW, {}, "slope_likelihoods.slopes must have ndim=1"),
        (LEAVES, {"config": replace(CONFIG, target_ranges=((0.0, 1.0),) * 20)}, "target_ranges"),
        (LEAVES, {"config": replace(CONFIG, chain=CENTER_PER_ROW)}, "scaling must have one"),
        (LEAVES, CATEGORICAL_OFFSET, "columns of numbers"),
    ],
)
@pytest.mark.filterwarnings("ignore:Weights far below", "ignore:.*lack a usable")
def test_site_refuses_unsafe_query_without_charge(request_, options, expected_reason, tmp_path):
    coordinator = MockCoordinator(tmp_path, max_epsilon=1.0)
    assert expected_reason in coordinator.send_query(request_, **options)
    assert coordinator.read_lines("ledger.jsonl") == []
    assert expected_reason in coordinator.read_lines("audit.jsonl")[-1]["reason"]


@pytest.mark.parametrize("kind", ["secret", "lookup"])
def test_site_refuses_other_calls_without_noise_under_privacy(kind, tmp_path):
    assert "has no noise" in MockCoordinator(tmp_path).send_query(kind=kind, config=None)


def test_budget_is_composed_across_restarts(tmp_path):
    for run_id in "ab":
        coordinator = MockCoordinator(tmp_path, max_epsilon=1.0)
        assert coordinator.send_query(LEAVES, run_id=run_id, honest_sites=2) is None
    coordinator = MockCoordinator(tmp_path, max_epsilon=1.0)
    assert "max_epsilon=1" in coordinator.send_query(COUNTS, run_id="c")
    entries = coordinator.read_lines("ledger.jsonl")
    assert [entry["mu_squared"] for entry in entries] == pytest.approx([0.4 * MU**2] * 2)
    audit_log = coordinator.read_lines("audit.jsonl")
    assert [entry["status"] for entry in audit_log] == ["ok"] * 5 + ["refused"]
    mu, epsilon = MU * math.sqrt(0.8), audit_log[3]["total_epsilon"]
    delta = norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)
    assert delta == pytest.approx(1e-6)


def test_site_refuses_if_its_ledger_is_unreadable_or_unwritable(tmp_path, monkeypatch):
    coordinator = MockCoordinator(tmp_path, max_epsilon=1.0)
    (coordinator.directory / "ledger.jsonl").write_text('{"unit": "row", "mu_sq')
    assert "its own log" in coordinator.send_query(LEAVES)
    (coordinator.directory / "ledger.jsonl").unlink()

    def raise_disk_error(descriptor):
        raise OSError

    monkeypatch.setattr("os.fsync", raise_disk_error)
    assert "its own log" in coordinator.send_query(LEAVES)


def test_site_without_pinned_keys_counts_only_on_its_own_noise(tmp_path):
    coordinator = MockCoordinator(tmp_path, pins_keys=False, max_epsilon=1.0)
    assert "in [1, 1], got 2" in coordinator.send_query(LEAVES, honest_sites=2)
    assert coordinator.send_query(LEAVES, honest_sites=1) is None


@pytest.mark.parametrize(
    ("policy", "expected_factor"),
    [({}, 3), ({"max_sites_per_client": 1}, 1), ({"privacy_unit": "row"}, 2)],
)
def test_cost_of_client_level_query_follows_policy(policy, expected_factor, tmp_path):
    table = TABLE | {"client_ids": np.arange(20) // 4}
    coordinator = MockCoordinator(tmp_path, table, max_epsilon=10.0, **policy)
    loading, config = replace(PRIVATE, hides_row_count=True), replace(CONFIG, rows_are_units=False)
    assert coordinator.send_query(LEAVES, loading=loading, config=config) is None
    [entry] = coordinator.read_lines("ledger.jsonl")
    assert entry["mu_squared"] == pytest.approx(expected_factor**2 * 0.4 * MU**2)


@pytest.mark.parametrize(
    ("hides_row_count", "expected_reason"),
    [(False, "only single rows"), (True, "clients must be clipped")],
)
def test_site_that_protects_clients_refuses_row_level_query(
    hides_row_count, expected_reason, tmp_path
):
    coordinator = MockCoordinator(tmp_path, TABLE | {"client_ids": [0] * 20}, max_epsilon=1.0)
    loading = replace(PRIVATE, hides_row_count=hides_row_count)
    assert expected_reason in coordinator.send_query(LEAVES, loading=loading)


def test_site_refuses_exact_query_in_private_run(tmp_path):
    coordinator = MockCoordinator(tmp_path)
    assert coordinator.send_query(LEAVES) is None
    assert "settings have changed" in coordinator.send_query(LEAVES, loading=EXACT)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("classes", [(0, 1), (7, 8)], ids=["all rows", "no rows"])
def test_refusal_of_inconsistent_size_does_not_depend_on_rows(classes, tmp_path):
    config = replace(CONFIG, schema=replace(CONFIG.schema, classes=classes))
    options = {"loading": replace(PRIVATE, classes=classes), "config": config}
    coordinator = MockCoordinator(tmp_path)
    assert coordinator.send_query(LEAVES, **options) is None
    assert "its own log" in coordinator.send_query(replace(LEAVES, n_outputs=2), **options)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_refusal_of_changed_rows_does_not_reveal_which_changed(tmp_path):
    # The change is in rows that these classes leave out.
    options = {"kind": "count", "loading": replace(PRIVATE, classes=(0, 7)), "config": None}
    assert MockCoordinator(tmp_path).send_query(**options) is None
    reordered = {name: values[::-1] for name, values in TABLE.items()}
    assert MockCoordinator(tmp_path, reordered).send_query(**options) is None
    changed = TABLE | {"y": 2 * TABLE["y"]}
    assert "rows have changed" in MockCoordinator(tmp_path, changed).send_query(**options)


def test_shallower_request_for_same_tree_does_not_fail_on_stored_paths(tmp_path):
    splits = SplitConditions(np.array([0]), np.array([9.5]), np.array([True]))
    root = replace(LEAVES, candidate_indices=np.empty(0, int))
    child = replace(LEAVES, structure=TreeStructure(splits, None), candidate_indices=np.array([0]))
    assert MockCoordinator(tmp_path).send_query(child, root) is None


@pytest.mark.parametrize(
    ("change", "expected_reason"),
    [
        ({"key": masking.derive_public_key(bytes(32))}, "'south' is not signed"),
        ({"signature": b""}, "'south' is not signed"),
        ({"name": "east"}, "no key for 'east'"),
        ({"name": "west"}, "distinct names"),
    ],
)
def test_site_refuses_swapped_key(change, expected_reason, tmp_path):
    coordinator = MockCoordinator(tmp_path)
    assert coordinator.send_query(LEAVES) is None
    coordinator.participants[1] = coordinator.participants[1]._replace(**change)
    assert expected_reason in coordinator.send_query(LEAVES)


@pytest.mark.parametrize("loading", [EXACT, PRIVATE], ids=["exact", "private"])
@pytest.mark.parametrize("allow_roster_change", [False, True])
def test_site_refuses_changed_roster_after_restart(loading, allow_roster_change, tmp_path):
    assert MockCoordinator(tmp_path).send_query(LEAVES, loading=EXACT) is None
    coordinator = MockCoordinator(tmp_path, min_sites=2, allow_roster_change=allow_roster_change)
    del coordinator.participants[2]
    reason = coordinator.send_query(LEAVES, loading=loading, run_id="new")
    assert reason is None if allow_roster_change else "exact sums among" in reason


def test_masks_cancel_only_among_sites_that_got_the_same_calls(tmp_path):
    coordinator, options = MockCoordinator(tmp_path), {"kind": "count", "config": None}

    def count_rows():
        message = coordinator.create_message(**options)
        replies = [
            decode_message(site.handle_message(message), Reply) for site in coordinator.sites
        ]
        return sum(np.frombuffer(payload, np.int64) for _, payload in replies)[0]

    assert count_rows() == 60
    assert coordinator.send_query(**options) is None
    assert abs(count_rows()) > 10**6


def test_site_refuses_small_cells(tmp_path):
    coordinator, rule = MockCoordinator(tmp_path, min_cell_size=5), messages.SupportRule()
    bounds = {"column": 0, "lower": np.array([0.0]), "upper": np.array([3.0])}
    ranges = messages.RangeCountRequest(rule=rule, **bounds)
    assert "min_cell_size=5" in coordinator.send_query(ranges, loading=EXACT, config=None)
    assert "min_cell_size=5" in coordinator.send_query(LEAVES, loading=EXACT)
    assert "only with max_epsilon" in coordinator.send_query(LEAVES)
    config = replace(CONFIG, support_rule=messages.SupportRule(min_support=5))
    assert coordinator.send_query(LEAVES, loading=EXACT, config=config) is None


@pytest.mark.parametrize("policy", [{"max_epsilon": 1.0}, {"public_keys": {}}])
def test_policy_that_needs_files_raises_without_output_directory(policy):
    with pytest.raises(ValueError, match="needs the site's output_directory"):
        Site(name="north", load=lambda: TABLE, state={}, policy=SitePolicy(**policy))


def test_message_headers_have_expected_fields():
    # A change needs a new PROTOCOL_VERSION, because sites upgrade independently.
    call, reply = ([field.name for field in msgspec.structs.fields(cls)] for cls in (Call, Reply))
    assert " ".join(call) == (
        "kind run_id sequence_number participants columns is_masked honest_sites planned_budget "
        "padded_secret lookups"
    )
    assert " ".join(reply) == (
        "status name reason key signature columns n_columns min_sites max_colluding_sites"
    )
