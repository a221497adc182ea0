"""Check who takes part in a call, and how many of them a site trusts to add noise."""

from sgbt.federated.client.policy import SitePolicy
from sgbt.federated.protocol import Call, Participant
from sgbt.privacy.identity import is_valid_signature


class RejectionError(Exception):
    """Its message contains none of the site's data, so it is sent to the coordinator."""


def check_requirement(condition: object, reason: str) -> None:
    """Raise ``RejectionError(reason)`` if ``condition`` is false."""
    if not condition:
        raise RejectionError(reason)


def get_max_colluding_sites(policy: SitePolicy) -> int | None:
    """Return how many other sites' noise the site does not count on, or None for all."""
    if policy.max_epsilon is None:
        return 0
    # Without pinned keys, the coordinator could have invented every other participant.
    return None if policy.public_keys is None else policy.max_colluding_sites


def check_participants(call: Call, local: Participant, policy: SitePolicy) -> None:
    """Raise a RejectionError unless the site ``local`` may respond among the call's sites."""
    n_sites = len(call.participants)
    names, keys = ({getattr(item, name) for item in call.participants} for name in ("name", "key"))
    check_requirement(
        len(names) == len(keys) == n_sites and local in call.participants,
        f"The participants must have distinct names and keys, and include {local.name!r}.",
    )
    check_requirement(
        call.is_masked or policy.allow_unmasked,
        "It sends no unmasked response, unless it has allow_unmasked=True.",
    )
    check_requirement(
        n_sites >= (policy.min_sites or 1),
        f"It requires min_sites={policy.min_sites} participants or more, got {n_sites}.",
    )
    if policy.public_keys is not None:
        for participant in set(call.participants) - {local}:
            _check_signature(participant, policy.public_keys)
    n_colluding, max_honest_sites = get_max_colluding_sites(policy), 1
    if call.is_masked and n_colluding is not None:
        max_honest_sites = max(1, n_sites - n_colluding)
    check_requirement(
        1 <= call.honest_sites <= max_honest_sites,
        f"honest_sites must be in [1, {max_honest_sites}], got {call.honest_sites}, which makes "
        "its share of the noise too small.",
    )


def _check_signature(participant: Participant, public_keys: dict[str, str]) -> None:
    name = participant.name
    check_requirement(name in public_keys, f"Its policy's public_keys has no key for {name!r}.")
    public_key = bytes.fromhex(public_keys[name])
    check_requirement(
        is_valid_signature(public_key, participant.signature, name, participant.key),
        f"The session key of {name!r} is not signed by that site's key in its policy's "
        "public_keys.",
    )
