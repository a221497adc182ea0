"""The Flower apps of the coordinator and the sites. They need the extra ``sgbt[flower]``."""

import atexit
import gc
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from sgbt._utils import constraints
from sgbt._utils.imports import import_extra
from sgbt.federated import SecureAggregator, Site, SitePolicy
from sgbt.federated.protocol import Reply, encode_message
from sgbt.federated.transports import flower as flower_transport
from sgbt.serialization.files import PathLike

__all__ = ["client_app", "fit", "server_app"]

_logger = logging.getLogger(__name__)
# An exchange takes several seconds, so this keeps a fit with default parameters within minutes.
_MAX_EXCHANGES = 80
_RUN_CONFIG_KEYS = {"n-sites", "folder", "timeout", "honest-sites"}
# Flower's ErrorCode.CLIENT_APP_RAISED_EXCEPTION, which it does not export.
_CLIENT_APP_ERROR_CODE = 2


def fit(
    estimator: Any,
    grid: Any,
    *,
    n_sites: int,
    folder: PathLike,
    site_names: Sequence[str] | None = None,
    timeout: float = 600.0,
    honest_sites: int | None = None,
    secure_aggregation: bool = True,
    evaluation: Mapping[str, float] | None = None,
) -> Any:
    """Fit a federated estimator on real sites, from inside a ServerApp of your own.

    Parameters
    ----------
    estimator : FederatedGBDTRegressor or FederatedGBDTClassifier
        The model. With default parameters it takes at most 80 exchanges. Under client privacy,
        ``max_sites_per_client=1`` needs the least noise, if no client is at two sites.
    grid : flwr.serverapp.Grid
        The ServerApp's grid.
    n_sites : int
        The number of sites. All of them respond to every query.
    folder : str or path-like
        An absolute path on the SuperLink's machine. ``model.json`` is written there as trees are
        finished, and a training that the directory already holds is resumed.
    site_names : list of str, default=None
        The sites that take part. It is needed only if more than ``n_sites`` sites are online.
    timeout : float, default=600
        Seconds to wait for a response, and then for an absent site to return.
    honest_sites : int, default=None
        Under privacy, the guarantee holds while this many sites keep their share of the noise
        secret. By default all but one.
    secure_aggregation : bool, default=True
        Whether sites mask their responses. Without it the coordinator sees each site's sums.
    evaluation : dict, default=None
        If it is not None, the fitted ``estimator`` is evaluated and not trained. It holds any
        options of ``evaluate_federated``, such as ``{"epsilon": 0.5}``.

    Returns
    -------
    estimator
        The fitted estimator.
    """
    if not hasattr(estimator, "fit_federated"):
        raise TypeError(f"estimator must be federated, got {type(estimator).__name__}.")
    # The ServerApp's working directory is not one that the user chose.
    if not Path(folder).is_absolute():
        raise ValueError(f"folder must be an absolute path on the SuperLink, got {folder!r}.")
    transport = flower_transport.FlowerTransport(grid)
    aggregator = SecureAggregator(
        transport,
        n_sites=n_sites,
        timeout=timeout,
        honest_sites=honest_sites,
        is_masked=secure_aggregation,
        max_exchanges=_MAX_EXCHANGES,
        site_names=site_names,
    )
    try:
        if evaluation is not None:
            estimator.evaluate_federated(aggregator, folder, **evaluation)
            return estimator
        return estimator.fit_federated(aggregator, folder)
    except TimeoutError as error:
        # A run's status shows only the exception's message.
        raise TimeoutError(" ".join([str(error), *transport.errors.values()])) from None


def server_app(estimator: Any, **options: Any) -> Any:
    """Make a ServerApp that fits ``estimator``.

    Parameters
    ----------
    estimator : estimator or callable
        A federated estimator, or a function from Flower's ``Context`` to one.
    **options
        Those of `fit`. The run's config may give them instead, as ``n-sites``, ``folder``,
        ``timeout``, ``honest-sites`` and ``site-names``, whose names are separated by commas.

    Returns
    -------
    flwr.serverapp.ServerApp
        The app.
    """
    app = import_extra("flwr.serverapp", "flower").ServerApp()

    @app.main()
    def run_training(grid: Any, context: Any) -> None:
        keys = context.run_config.keys() & _RUN_CONFIG_KEYS
        configured = {key.replace("-", "_"): context.run_config[key] for key in keys}
        # A run's config cannot hold a list.
        if names := context.run_config.get("site-names"):
            configured["site_names"] = [name.strip() for name in names.split(",")]
        fit(estimator(context) if callable(estimator) else estimator, grid, **options | configured)

    return app


def _get_default_directory(site_name: str) -> Path:
    """A site must remember its roster across runs, and Flower keeps its state for only one."""
    flower_home = os.environ.get("FLWR_HOME") or Path.home() / ".flwr"
    return Path(flower_home, "sgbt", f"site-{quote(site_name, safe='')}")


def client_app(
    load: Callable[[Any], Any], *, min_sites: int = 3, allow_unmasked: bool = False
) -> Any:
    """Make the ClientApp of a site.

    The site's node config must give it a stable name, as ``site``. It may also give the path of a
    `~sgbt.federated.SitePolicy` file, as ``policy``, and the directory for the site's ledger, audit
    log and copy of the model, as ``output-directory``. By default that is in Flower's home
    directory.

    Parameters
    ----------
    load : callable
        Takes Flower's ``Context`` and returns ``(X, y)``, or a dict that may also hold
        ``sample_weight`` and ``client_ids``. It must give the same rows every time.
    min_sites : int, default=3
        The site rejects calls with fewer participants. Of two, each can derive the other's sums.
    allow_unmasked : bool, default=False
        Whether the site responds to a coordinator that has secure aggregation off.

    Returns
    -------
    flwr.clientapp.ClientApp
        The app.
    """
    constraints.make_integer_range(1).check_value("min_sites", min_sites)
    app = import_extra("flwr.clientapp", "flower").ClientApp()
    flower = import_extra("flwr.app", "flower")
    # Flower starts a process for each message. Its final garbage collection is a fifth of its time.
    atexit.register(gc.freeze)

    @app.query()
    def handle_message(message: Any, context: Any) -> Any:
        config = context.node_config
        if not (name := str(config.get("site", config.get("partition-id", "")))):
            error = flower.Error(_CLIENT_APP_ERROR_CODE, "Its node config has no 'site' name.")
            return flower.Message(error, reply_to=message)
        try:
            site = Site(
                name=name,
                load=lambda: load(context),
                state=context.state.setdefault(flower_transport.RECORD_NAME, flower.ConfigRecord()),
                policy=SitePolicy.from_file(config["policy"]) if "policy" in config else None,
                output_directory=config.get("output-directory") or _get_default_directory(name),
                min_sites=min_sites,
                allow_unmasked=allow_unmasked,
            )
        # Flower would send the text of an exception to the coordinator.
        except Exception:
            _logger.exception("Could not set up the site %r.", name)
            reason = "Its node config or its policy is invalid. See its own log."
            reply = encode_message(Reply(status="refused", name=name, reason=reason))
        else:
            reply = site.handle_message(flower_transport.get_payload(message))
        return flower_transport.create_message(reply, reply_to=message)

    return app
