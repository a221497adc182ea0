"""pfl's federated GBDT on a table with a client id for each row."""

import asyncio
import itertools
import warnings

import numpy as np

from sgbt.privacy.ledger import compute_gdp_mu


def fit_pfl(
    X,
    y,
    client_ids,
    bounds,
    *,
    is_binary,
    n_trees,
    depth,
    n_questions,
    cohort_size,
    learning_rate,
    clip=None,
    privacy=None,
    **algorithm_parameters,
):
    """Return pfl's model. ``depth`` counts layers of splits; ``privacy`` is (epsilon, delta)."""
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.data import FederatedDataset
    from pfl.data.dataset import TabularDataset
    from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism, NormClippingOnly
    from pfl.tree import federated_gbdt, gbdt_model, tree_utils

    clients = [
        (X[client_ids == client], 1.0 * y[client_ids == client]) for client in np.unique(client_ids)
    ]
    client_cycle = itertools.cycle(range(len(clients)))
    population = FederatedDataset(
        lambda client: TabularDataset(*clients[client]), client_cycle.__next__
    )
    mechanisms = []
    if privacy is not None:
        # The maximum number of rounds in which round-robin sampling selects one client.
        max_participations = -(-n_trees * (depth + 1) * cohort_size // len(clients))
        mechanisms = [GaussianMechanism(clip, max_participations**0.5 / compute_gdp_mu(*privacy))]
    elif clip is not None:
        mechanisms = [NormClippingOnly(2, clip)]
    backend = SimulatedBackend(
        population, None, postprocessors=list(map(CentrallyAppliedPrivacyMechanism, mechanisms))
    )

    model_class = gbdt_model.GBDTModelClassifier if is_binary else gbdt_model.GBDTModelRegressor
    model = model_class(X.shape[1], max_depth=depth + 1, learning_rate=learning_rate)
    features = [
        tree_utils.Feature(j, tuple(map(float, pair)), float, n_questions, "equidistant")
        for j, pair in enumerate(bounds)
    ]
    algorithm_hyperparameters = federated_gbdt.GBDTAlgorithmHyperParams(
        cohort_size, 0, n_trees, cohort_size_per_layer_modifier_fn="none", **algorithm_parameters
    )
    model_hyperparameters = gbdt_model.GBDTModelHyperParams()
    # pfl calls asyncio.get_event_loop(), and the runner sets the loop that it returns.
    with asyncio.Runner(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        federated_gbdt.FederatedGBDT(features).run(
            algorithm_hyperparameters,
            backend,
            model,
            model_hyperparameters,
            model_hyperparameters,
            send_metrics_to_platform=False,
        )
    return model
