"""The definition of a FLARE job, and the coordinator's component in it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from nvflare.apis.impl.controller import Controller
from nvflare.job_config.api import FedJob

import sgbt
from sgbt._utils import constraints
from sgbt.federated import SecureAggregator
from sgbt.federated.transports.nvflare import TOPIC, FlareTransport
from sgbt.nvflare.executor import SiteExecutor
from sgbt.serialization.encoding import translate_decoding_errors
from sgbt.serialization.files import PathLike, read_json

_ESTIMATOR_NAMES = ("FederatedGBDTClassifier", "FederatedGBDTRegressor")
# These are files, because FLARE substitutes variables in the strings of a component's arguments.
_PARAMETERS_FILE, _MODEL_FILE = "sgbt_parameters.json", "sgbt_model.json"


def _write_estimator(estimator: Any, directory: Path) -> Path:
    """Write the estimator as JSON, with its model if it is fitted, and return the file's path."""
    # Imported lazily, so that sites never import scikit-learn.
    from sgbt.estimators.persistence import encode_parameter

    name = type(estimator).__name__
    if name not in _ESTIMATOR_NAMES:
        raise TypeError(f"estimator must be a {' or a '.join(_ESTIMATOR_NAMES)}, got {name}.")
    constraints.check_parameters(estimator)
    if hasattr(estimator, "model_"):
        estimator.save_model(path := directory / _MODEL_FILE)
        return path
    parameters = {key: encode_parameter(item) for key, item in estimator.get_params(False).items()}
    path = directory / _PARAMETERS_FILE
    path.write_text(json.dumps({"estimator": name, "parameters": parameters}, indent=2))
    return path


def _read_estimator(directory: Path) -> Any:
    from sgbt.estimators.persistence import decode_parameter, load_model

    if (directory / _MODEL_FILE).exists():
        return load_model(directory / _MODEL_FILE)
    document = read_json(directory / _PARAMETERS_FILE)
    with translate_decoding_errors(_PARAMETERS_FILE):
        name, parameters = document["estimator"], document["parameters"]
        constraints.make_options(*_ESTIMATOR_NAMES).check_value("estimator", name)
        return getattr(sgbt, name)(**{key: decode_parameter(parameters[key]) for key in parameters})


class CoordinatorController(Controller):
    """The component that runs the coordinator on the server. `export_job` creates it.

    Parameters
    ----------
    sites : list of str
        The names of the sites.
    output_directory : str
        An absolute path on the server.
    timeout : float
        Seconds to wait for a response.
    honest_sites : int, default=None
        The number of sites that keep their share of the noise secret.
    evaluation : dict, default=None
        If it is not None, the options of an evaluation that replaces the fit.
    """

    def __init__(
        self,
        sites: list[str],
        output_directory: str,
        timeout: float,
        honest_sites: int | None = None,
        evaluation: dict[str, float] | None = None,
    ) -> None:
        super().__init__()
        # FLARE exports the attributes that have the names of the arguments.
        self.sites, self.output_directory = sites, output_directory
        self.timeout, self.honest_sites, self.evaluation = timeout, honest_sites, evaluation

    def start_controller(self, fl_ctx: Any) -> None:
        app_directory = fl_ctx.get_engine().get_workspace().get_app_dir(fl_ctx.get_job_id())
        self._estimator = _read_estimator(Path(app_directory, "config"))

    def control_flow(self, abort_signal: Any, fl_ctx: Any) -> None:
        transport = FlareTransport(self.sites, fl_ctx, abort_signal)
        aggregator = self._create_aggregator(transport)
        transport.connect_sites(self, self.timeout)
        if self.evaluation is None:
            self._estimator.fit_federated(aggregator, self.output_directory)
        else:
            self._estimator.evaluate_federated(aggregator, self.output_directory, **self.evaluation)

    def stop_controller(self, fl_ctx: Any) -> None:
        """Do nothing, because `control_flow` leaves no resource open."""

    def _create_aggregator(self, transport: FlareTransport) -> SecureAggregator:
        return SecureAggregator(
            transport,
            n_sites=len(self.sites),
            timeout=self.timeout,
            honest_sites=self.honest_sites,
            site_names=self.sites,
        )


def export_job(
    estimator: Any,
    job_directory: PathLike,
    *,
    sites: Sequence[str],
    output_directory: PathLike,
    timeout: float = 600.0,
    honest_sites: int | None = None,
    evaluation: Mapping[str, float] | None = None,
) -> Path:
    """Write a FLARE job that fits ``estimator``. The job consists of JSON files, and has no code.

    Parameters
    ----------
    estimator : FederatedGBDTRegressor or FederatedGBDTClassifier
        The model. A fitted one with ``warm_start=True`` is continued.
    job_directory : str or path-like
        Where to write the job. Its last component is the job's name.
    sites : list of str
        The sites' names in the FLARE project. The job is deployed to no other site.
    output_directory : str or path-like
        An absolute path on the server. ``model.json`` is written there as trees are finished, and
        a training that the directory already holds is resumed.
    timeout : float, default=600
        Seconds to wait for a response.
    honest_sites : int, default=None
        Under privacy, the guarantee holds while this many sites keep their share of the noise
        secret. By default all but one.
    evaluation : dict, default=None
        If it is not None, the fitted ``estimator`` is evaluated and not trained. It holds any
        options of ``evaluate_federated``, such as ``{"epsilon": 0.5}``.

    Returns
    -------
    pathlib.Path
        The absolute ``job_directory``, which FLARE's ``submit_job`` takes.
    """
    names = constraints.make_list_constraint(constraints.make_instance_constraint(str, "names"))
    names.check_value("sites", sites)
    sites = list(sites)
    if not sites or len(set(sites)) < len(sites):
        raise ValueError(f"sites must be one or more different names, got {sites}.")
    # The server process's working directory is not one that the user chose.
    if not Path(output_directory).is_absolute():
        raise ValueError(
            f"output_directory must be an absolute path on the server, got {output_directory!r}."
        )
    if evaluation is not None:
        if not hasattr(estimator, "model_"):
            raise ValueError("evaluation needs a fitted estimator. Pass one from sgbt.load_model.")
        evaluation = {"confidence_level": 0.9} | dict(evaluation)
    controller = CoordinatorController(
        sites, str(output_directory), timeout, honest_sites, evaluation
    )
    # This checks timeout and honest_sites now, instead of in the server's log.
    controller._create_aggregator(FlareTransport(sites, None, None))

    job_path = Path(job_directory).absolute()
    job = FedJob(job_path.name, min_clients=len(sites), mandatory_clients=sites)
    # FLARE would otherwise copy the components' source into the job.
    job.set_app_packages(["sgbt"])
    job.to_server(controller)
    for site in sites:
        job.to(SiteExecutor(), site, tasks=[TOPIC])
    with TemporaryDirectory() as directory:
        path = _write_estimator(estimator, Path(directory))
        job.add_file_to_server(str(path), app_folder_type="config")
        job.export_job(str(job_path.parent))
    return job_path
