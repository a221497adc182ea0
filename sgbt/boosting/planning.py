"""Bin a job's rows, and resolve the parameters that depend on them."""

from dataclasses import replace

from sgbt._utils.arrays import Array
from sgbt._utils.parallel import ThreadPool
from sgbt.backends.sharded import BackendOptions
from sgbt.backends.stacking import StackedLayout
from sgbt.boosting.initialization import TrainingRows, bin_training_rows
from sgbt.boosting.jobs import ChainJob
from sgbt.boosting.settings import (
    DataSize,
    choose_max_bins,
    resolve_boosting_params,
    resolve_sampling,
)
from sgbt.boosting.temperature import estimate_posterior_temperature
from sgbt.boosting.trainer import BoostingParams
from sgbt.tree.grower import check_histogram_size


def bin_job(job: ChainJob, sparse_columns: Array, thread_pool: ThreadPool) -> TrainingRows:
    settings = job.settings
    binned = bin_training_rows(
        job.training,
        job.columns,
        job.loss,
        max_bins=choose_max_bins(job.training, settings),
        keep_discrete=settings.max_bins == "auto",
        monotonic_cst=settings.tree_params.monotonic_cst,
        streams=settings.streams,
        initial_chain=job.initial_chain,
        derived_features=job.derived_features,
        thread_pool=thread_pool,
        sparse_columns=sparse_columns,
    )
    chain = binned.chain.record_missing_values(binned.layout.bins)
    return binned._replace(chain=replace(chain, averaging_fraction=settings.averaging_fraction))


def plan_training(
    job: ChainJob, binned: TrainingRows, stack: StackedLayout, size: DataSize
) -> tuple[BoostingParams, BackendOptions]:
    """Return the parameters of the batch ``stack``, whose first job has the rows ``binned``."""
    settings, loss = job.settings, job.loss
    if settings.langevin and settings.inverse_temperature == "posterior":
        inverse_temperature = estimate_posterior_temperature(
            binned.rows, binned.layout, loss, binned.chain, settings.streams
        )
        settings = replace(settings, inverse_temperature=inverse_temperature)
    params = resolve_boosting_params(settings, size, stack.feature_columns, loss)
    sampling = resolve_sampling(settings, size.n_rows, loss.n_outputs)
    n_searched = sampling.count_outputs(loss)
    check_histogram_size(params.tree_params, stack.layout.n_total_bins, n_searched, size.n_rows)
    compute_noise_scale = params.langevin.compute_noise_scale if params.langevin else None
    options = BackendOptions(
        loss, sampling, settings.streams, compute_noise_scale, settings.min_samples_leaf
    )
    return replace(params, n_chains=stack.n_chains), options
