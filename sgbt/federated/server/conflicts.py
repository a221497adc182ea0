"""Stop a run whose sites disagree on a type or a spelling, and name those sites."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from sgbt.data.scalars import normalize_text
from sgbt.federated.aggregator import Aggregator
from sgbt.federated.messages import DatasetSchema
from sgbt.federated.protocol import Lookup


class SiteConflictError(ValueError):
    """A site must change its table, so the run's stored totals are of no further use."""


def _group_case_variants(labels: Iterable[Any]) -> list[list[str]]:
    """Return each group of texts that differ by case."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for label in labels:
        if isinstance(label, str):
            groups[normalize_text(label).casefold()][normalize_text(label)] = label
    return [sorted(group.values()) for group in groups.values() if len(group) > 1]


def _describe_holders(lookups: Sequence[Lookup], holders: Sequence[list[str]]) -> str:
    return ", ".join(
        f"{lookup.value!r} at {names}" if names else repr(lookup.value)
        for lookup, names in zip(lookups, holders, strict=True)
    )


def _raise_conflict(aggregator: Aggregator, lookups: list[Lookup], problem: str) -> None:
    holders = _describe_holders(lookups, aggregator.find_holders(lookups))
    raise SiteConflictError(f"{problem}: {holders}. Use the same at all sites, and run again.")


def check_column_kinds(
    aggregator: Aggregator, index: int, name: str | None, kinds: Sequence[str]
) -> None:
    if len(kinds) > 1:
        lookups = [Lookup("kind", index, kind) for kind in kinds]
        _raise_conflict(aggregator, lookups, f"Sites hold {name or index!r} as different types")


def check_class_labels(aggregator: Aggregator, labels: Sequence[Any]) -> None:
    examples = {isinstance(label, str): label for label in labels}
    if len(examples) > 1:
        lookups = [Lookup("class", 0, label) for label in examples.values()]
        _raise_conflict(aggregator, lookups, "Sites label y with different types")
    for variants in _group_case_variants(labels):
        lookups = [Lookup("class", 0, label) for label in variants]
        _raise_conflict(aggregator, lookups, "Sites spell a label of y differently")


def check_category_spellings(aggregator: Aggregator, schema: DatasetSchema) -> None:
    """Raise if categories differ only by case, unless one site has both and so tells them apart."""
    for index, column in enumerate(schema.columns):
        groups = _group_case_variants(column.levels)
        lookups = [Lookup("category", index, level) for group in groups for level in group]
        holders = dict(zip(lookups, aggregator.find_holders(lookups), strict=True))
        spellings = [[Lookup("category", index, level) for level in group] for group in groups]
        site_lists = [[name for item in group for name in holders[item]] for group in spellings]
        if any(len(set(names)) < len(names) for names in site_lists):
            continue
        for group in spellings:
            if sum(bool(holders[item]) for item in group) > 1:
                name = schema.names[index] if schema.names else index
                _raise_conflict(
                    aggregator, group, f"Sites spell a category of {name!r} differently"
                )
