"""Choose a run's columns from those that its sites offer."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence

from sgbt._utils.constraints import LIST
from sgbt.federated.protocol import Reply
from sgbt.federated.settings import FederatedSettings


def _get_column_references(settings: FederatedSettings) -> dict[str, list[object]]:
    """Return the names and indices, or the items of a mask, in each parameter about columns."""
    parameters = {
        "features": [feature.column for feature in settings.features or ()],
        "categorical_features": settings.categorical_features,
        "monotonic_cst": settings.monotonic_cst,
        "exposure_feature or offset_feature": settings.get_offset_columns(),
    }
    if LIST.is_satisfied_by(groups := settings.interaction_cst):
        parameters["interaction_cst"] = [column for group in groups for column in group]
    return {
        name: list(value)
        for name, value in parameters.items()
        if isinstance(value, Mapping) or LIST.is_satisfied_by(value)
    }


def _select_common_columns(
    tables: Sequence[tuple[str, ...]], settings: FederatedSettings
) -> tuple[str, ...]:
    named_columns = set()
    for parameter, columns in _get_column_references(settings).items():
        if len(set(tables)) > 1 and not all(isinstance(column, str) for column in columns):
            raise ValueError(
                f"{parameter} refers to columns by position, but the sites' columns differ in "
                "their names or order. Refer to them by name."
            )
        named_columns.update(columns)
    site_counts = Counter(name for table in tables for name in table)
    ordered = dict.fromkeys(name for table, _ in Counter(tables).most_common() for name in table)
    if absent := [name for name in named_columns if isinstance(name, str) and name not in ordered]:
        raise ValueError(f"No site has or allows the columns {sorted(absent)}.")
    return tuple(
        name for name in ordered if 2 * site_counts[name] > len(tables) or name in named_columns
    )


def choose_columns(
    sites: Sequence[Reply], settings: FederatedSettings, required: tuple[str, ...]
) -> tuple[str, ...]:
    """Return the names of the run's columns, which are empty if the tables have none.

    They are ``required`` if it is not empty. Otherwise they are those that more than half of the
    ``sites`` have, and those that ``settings`` names, in the sites' most common order.
    """
    if unnamed := [site.name for site in sites if not site.columns]:
        if len(unnamed) < len(sites):
            raise ValueError(
                f"The tables of the sites {unnamed} have no column names, and the others do. Load "
                "a data frame whose column names are text at every site."
            )
        if len(set((widths := {site.name: site.n_columns for site in sites}).values())) > 1:
            raise ValueError(
                f"Tables without column names need equal numbers of columns, got {widths}."
            )
        return ()
    columns = required or _select_common_columns([site.columns for site in sites], settings)
    used_columns = {feature.column for feature in settings.features or ()}
    for site in sites:
        absent = set(columns) - set(site.columns)
        if len(absent) == len(columns):
            raise ValueError(
                f"The site {site.name!r} has the columns {list(site.columns)}, and so none of the "
                f"run's columns {list(columns)}."
            )
        if absent := absent & used_columns if used_columns else absent:
            warnings.warn(
                f"The site {site.name!r} lacks or does not allow the columns {sorted(absent)}, so "
                "they count as missing in its rows.",
                stacklevel=2,
            )
    return columns
