"""Charge a site's noisy responses to its own ledger, within its policy's ``max_epsilon``."""

import math

from sgbt.federated.client.admission import RejectionError, check_requirement
from sgbt.federated.client.policy import SitePolicy
from sgbt.federated.client.query_checks import compute_query_cost
from sgbt.federated.client.records import LedgerEntry, SiteRecords, compute_ledger_total
from sgbt.federated.messages import Query
from sgbt.federated.protocol import Call
from sgbt.privacy.ledger import compute_epsilon, compute_gdp_mu

# A run may plan to spend exactly the limit, and its plan is a rounded sum.
_PLAN_TOLERANCE = 1e-9
# A larger mu² is beyond any max_epsilon, and beyond the solver's range.
_MAX_MU_SQUARED = 1e10


def _compute_sensitivity_factor(
    call: Call, query: Query, policy: SitePolicy, protects_clients: bool
) -> int:
    """Return how far one protected unit can move a total, in multiples of the clipping bound."""
    hides_row_count, config = query.loading_config.hides_row_count, query.config
    clips_rows = not hides_row_count if config is None else config.rows_are_units
    if not protects_clients:
        # Without one row, a clipped client can be anywhere else in the ball.
        return 1 if clips_rows else 2
    check_requirement(
        hides_row_count and not clips_rows,
        "Its policy has privacy_unit='client', but the query protects only single rows.",
    )
    n_sites = len(call.participants)
    return min(policy.max_sites_per_client or n_sites, n_sites)


def charge_query(
    call: Call, query: Query, policy: SitePolicy, records: SiteRecords, has_client_ids: bool
) -> float:
    """Add a checked private query to the ledger, and return the epsilon of all entries.

    Raise a RejectionError if the query, or the rest of its run, would exceed ``max_epsilon``.
    """
    assert policy.max_epsilon is not None
    unit = policy.privacy_unit if has_client_ids else "row"
    factor = _compute_sensitivity_factor(call, query, policy, unit == "client") ** 2
    cost = factor * compute_query_cost(query, call.honest_sites)
    planned_cost = max(cost, factor * call.planned_budget * (1 - _PLAN_TOLERANCE))

    def convert_to_epsilon(mu_squared: float) -> float:
        is_in_range = mu_squared < _MAX_MU_SQUARED
        return compute_epsilon(math.sqrt(mu_squared), policy.delta) if is_in_range else math.inf

    with records.lock_files():
        entries = records.read_ledger()
        check_requirement(
            all(entry.unit == unit for entry in entries),
            f"Its ledger was kept for another privacy unit than {unit!r}.",
        )
        spent = compute_ledger_total(entries)
        if not spent + planned_cost <= compute_gdp_mu(policy.max_epsilon, policy.delta) ** 2:
            raise RejectionError(
                f"Its policy allows max_epsilon={policy.max_epsilon:g} for each {unit} at "
                f"delta={policy.delta:g}, and it has spent epsilon={convert_to_epsilon(spent):.4g}."
                " The run has too little noise for the rest: the total would be "
                f"epsilon={convert_to_epsilon(spent + planned_cost):.4g}."
            )
        if cost:
            records.append_to_ledger(LedgerEntry(unit, cost), call.run_id)
    return convert_to_epsilon(spent + cost)
