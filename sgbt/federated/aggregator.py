"""The interface between the coordinator and the clients."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from sgbt._utils.arrays import Array
from sgbt._utils.parallel import ThreadPool
from sgbt.data.input_data import InputData
from sgbt.data.table import Column
from sgbt.federated.messages import DataLoadingConfig, Query
from sgbt.federated.protocol import Lookup
from sgbt.federated.settings import FederatedSettings


class Aggregator(ABC):
    """Returns the total of the clients' responses to a query.

    ``fit_federated`` takes a `SimulatedAggregator` or a `SecureAggregator`. To reach sites in
    another way, write a `Transport` for the second.
    """

    # Set by `connect_clients`.
    n_clients: int
    n_rows: int  # 0 on real sites under client privacy, where it is not public.
    site_names: tuple[str, ...] = ()

    # For real sites. The coordinator sets these before `connect_clients`, which chooses the
    # columns if there are none.
    run_id = ""
    column_names: tuple[str, ...] = ()
    # What the run may still spend, as in `Call`, so that a site can refuse before it spends any.
    planned_budget = 0.0

    n_sites = 1
    rows_are_clients = False
    # The number of exchanges that a fit with default parameters may take. None is no limit.
    max_exchanges: int | None = None
    # Clients that report metrics and never train.
    validation: Aggregator | None = None
    # Only a simulation has these, for scikit-learn's checks of the columns and for its callbacks.
    local_inputs: Sequence[InputData] = ()
    fit_arguments: Mapping[str, Any] = MappingProxyType({})

    @abstractmethod
    def check_settings(self, settings: FederatedSettings, output_directory: Path | None) -> None:
        """Raise a ValueError if these clients cannot train with the arguments."""

    @abstractmethod
    def connect_clients(
        self,
        settings: FederatedSettings,
        loading_config: DataLoadingConfig,
        thread_pool: ThreadPool,
        site_names: Sequence[str] = (),
    ) -> None:
        """Have the clients load their rows. A resumed fit gives its previous ``site_names``."""

    @abstractmethod
    def aggregate_query(self, query: Query, cohort: Array | None) -> Array:
        """Return the total, with its noise, of the clients indexed by ``cohort``, or of all."""

    def aggregate_with_retries(self, prepare_query: Callable[[], Query]) -> Array:
        """Return the total of all clients. ``prepare_query`` is called before each attempt."""
        return self.aggregate_query(prepare_query(), None)

    def find_holders(self, lookups: Sequence[Lookup]) -> list[list[str]]:
        """Return the names of the sites that hold each value."""
        return [[] for _ in lookups]

    def deliver_model(self, content: bytes) -> None:  # noqa: B027
        """Send the final model file to the sites. Only a fit with an output directory calls it."""

    def restore_spellings(self, columns: tuple[Column, ...]) -> tuple[Column, ...]:
        """Return ``columns`` with the spellings and dtypes of the input, if they are known."""
        return columns
