"""The rules that a site enforces, whatever the coordinator requests."""

import re
from pathlib import Path
from typing import Literal, Self

import msgspec

from sgbt._utils import constraints
from sgbt._utils.constraints import BOOLEAN, NONE
from sgbt.serialization.files import PathLike

_PUBLIC_KEY = re.compile(r"[0-9a-fA-F]{64}")
_NAMES = constraints.make_list_constraint(constraints.make_instance_constraint(str, "names"))
_CONSTRAINTS = {
    "max_epsilon": NONE | constraints.make_interval("[1e-4, 1e9]"),
    "delta": constraints.make_interval("[1e-30, 0.5]"),
    "privacy_unit": constraints.make_options("client", "row"),
    "max_sites_per_client": NONE | constraints.make_integer_range(1),
    "max_colluding_sites": constraints.make_integer_range(0),
    "min_sites": NONE | constraints.make_integer_range(1),
    "min_cell_size": constraints.make_integer_range(1),
    "allowed_columns": NONE | _NAMES,
    "allow_unmasked": NONE | BOOLEAN,
    "allow_roster_change": BOOLEAN,
}


class SitePolicy(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The rules that a `Site` enforces, whatever the coordinator requests.

    Parameters
    ----------
    max_epsilon : float, default=None
        If set, the site requires differential privacy, and limits the epsilon of all runs together.
    delta : float, default=1e-6
        The delta at which ``max_epsilon`` holds.
    privacy_unit : {"client", "row"}, default="client"
        What ``max_epsilon`` protects. If the loader returns no ``client_ids``, it protects rows.
    max_sites_per_client : int, default=None
        The number of sites at which one client may have rows. By default all of them.
    max_colluding_sites : int, default=1
        The number of other sites that may disclose their share of the noise. Without
        ``public_keys``, the site assumes that all others do.
    min_sites : int, default=None
        The site rejects a call that lists fewer sites. None leaves it to `Site`, which requires 3.
    min_cell_size : int, default=1
        The smallest ``min_samples_leaf`` that a run without differential privacy may use.
    allowed_columns : list of str, default=None
        The only columns that the site names or reads. By default all of them.
    public_keys : dict, default=None
        The public identity key of each other site, by name. The site rejects any other participant.
    allow_unmasked : bool, default=None
        Whether the site responds without secure aggregation. None leaves it to `Site`, which does
        not.
    allow_roster_change : bool, default=False
        Whether the site responds among other sites than those with which it has sent exact sums.
    """

    max_epsilon: float | None = None
    delta: float = 1e-6
    privacy_unit: Literal["client", "row"] = "client"
    max_sites_per_client: int | None = None
    max_colluding_sites: int = 1
    min_sites: int | None = None
    min_cell_size: int = 1
    allowed_columns: tuple[str, ...] | None = None
    public_keys: dict[str, str] | None = None
    allow_unmasked: bool | None = None
    allow_roster_change: bool = False

    def __post_init__(self) -> None:
        for name, constraint in _CONSTRAINTS.items():
            constraint.check_value(name, getattr(self, name))
        for name, key in (self.public_keys or {}).items():
            if not _PUBLIC_KEY.fullmatch(key):
                raise ValueError(f"public_keys[{name!r}] must be 64 hex digits, got {key!r}.")

    @classmethod
    def from_file(cls, path: PathLike) -> Self:
        """Read a policy whose keys are the parameters' names. An unknown key is an error.

        Parameters
        ----------
        path : str or path-like
            A file whose name ends in ``.toml`` or ``.json``.

        Returns
        -------
        SitePolicy
            The policy.
        """
        path = Path(path)
        if path.suffix not in (".toml", ".json"):
            raise ValueError(f"The name of a policy file must end in .toml or .json, got {path}.")
        decode = msgspec.toml.decode if path.suffix == ".toml" else msgspec.json.decode
        try:
            # Editors on Windows may start the file with a byte order mark.
            return decode(path.read_text("utf-8-sig"), type=cls)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise ValueError(f"The policy {path} is invalid: {error}") from None
