"""The documentation of the estimators' parameters and attributes, each written once."""

import re
from collections.abc import Callable
from dataclasses import fields
from textwrap import indent
from typing import Any

_PARAMETERS = """
n_estimators : int or "auto"
    The number of boosting iterations, including those before a warm start. With early stopping, the
    maximum number.
learning_rate : float or "auto"
    The factor that multiplies the leaf values of each tree.
max_depth : int or "auto"
    The maximum depth of a tree, up to 16.
grow_policy : {"auto", "symmetric", "depthwise"}
    A symmetric tree has one split for all nodes of a depth, and a depthwise tree one for each node.
max_bins : int or "auto"
    The maximum number of bins of a feature, up to 256.
l2_regularization : float or "auto"
    Added to the Hessian sum of every leaf. Like the next four, it acts on the standardised target.
l1_regularization : float
    Subtracted from the absolute value of every leaf's gradient sum.
min_child_weight : float
    The Hessian sum below which a leaf is 0, and a depthwise split is not made.
max_delta_step : float
    The maximum absolute leaf value before the learning rate is applied. 0 is no limit.
min_split_gain : float
    The gain that a split must exceed, as XGBoost's ``gamma``.
subsample : float or "auto"
    The fraction of rows that the split search samples. Leaf values always use all rows. "auto" also
    subsamples the classes and the thresholds if there are many.
max_features : float or "auto"
    The fraction of features that is sampled for each split.
random_strength : float or "auto"
    The scale of the noise on the square roots of the split gains, relative to the gain of an
    uninformative split.
categorical_features : "auto" or list
    Text, category and enum columns are always categorical. Names, indices or a mask add others.
monotonic_cst : list or dict
    For each column, 1 if the prediction must be non-decreasing in it, -1 if it must be
    non-increasing, and 0 for no constraint.
interaction_cst : {"pairwise", "no_interactions"}, list of lists or None
    The sets of columns that one branch of a tree may combine, by name or index. The columns that
    are in no set form one more. The two names allow any two columns, or only one.
min_samples_leaf : int
    The minimum number of training rows in a leaf, whatever their weights. In a federated fit it
    counts distinct rows, also applies to bins and category names, and is unused under ``epsilon``.
    1 switches the minimum off.
exposure_feature : int, str or None
    A positive column that multiplies the prediction under a log link, or the odds of the second of
    two classes. Trees do not split on it.
offset_feature : int, str or None
    A column that is added to the raw prediction. Trees do not split on it.
scoring : str, callable or None
    What early stopping optimises: "loss", a scikit-learn scorer or its name, or None for ``score``.
    A federated fit takes only the names of metrics that are computed from sums.
early_stopping : bool or "auto"
    Whether to keep the number of iterations with the lowest validation loss. "auto" does so if
    there are held-out rows.
n_iter_no_change : int
    The number of iterations without a lower validation loss after which training stops early.
warm_start : bool
    Whether ``fit`` adds iterations to the fitted model.
n_jobs : int or None
    The number of cores to use. -1 uses all. So does None, unless ``joblib.parallel_config``,
    ``OMP_NUM_THREADS`` or an enclosing parallel job sets a limit. Results do not depend on it.
random_state : int, RandomState or None
    The seed of all random streams, except the privacy noise.
verbose : int
    1 prints progress about once a second, and 2 after every iteration.
quantile : float
    The quantile level that ``loss="quantile"`` predicts.
class_weight : dict, "balanced" or None
    A factor on the weight of each class's rows.
langevin : bool
    False is ordinary boosting: no noise, and no shrinkage unless a rate is given.
diffusion_temperature : float, "auto" or "posterior"
    The inverse temperature: larger values give less noise. "posterior" samples the Bayesian
    posterior.
model_shrink_rate : float or "auto"
    The rate at which the whole model is shrunk toward zero.
model_shrink_mode : {"constant", "decreasing"}
    Iteration i multiplies the model by ``1 - rate * learning_rate``, or by ``1 - rate / i``.
posterior_sampling : bool
    Whether to use CatBoost's settings for N rows: the temperature N and the rate 1 / (2N).
n_chains : int or "auto"
    How many independent chains to average. With ``early_stopping=False``, a single chain trains on
    all rows, and has no intervals or sets until ``calibrate`` is called.
cv : int, splitter or list of splits
    Which rows each chain holds out, for grouped or time-ordered data. If every split holds out
    later rows, the splits choose the number of iterations and calibrate, and the model trains on
    all rows.
time_feature : "auto", int, str or None
    The column of time. Rows after its training range get intervals and sets that are calibrated on
    forecasts. "auto" takes a date column, or a numeric column by which the rows are sorted.
calibration_features : list of int or str, or None
    Columns within whose values the coverage is calibrated separately. Values with fewer than 19
    held-out rows are pooled.
derived_features : bool
    Whether trees may also split on projections of numeric columns and on pairs of categories,
    where that lowers the held-out loss. The fit takes about three times as long.
features : list of Feature or dict
    The only columns to use, and what is publicly known about them.
epsilon : float or None
    The privacy budget of this fit. None is no differential privacy.
delta : float or None
    The delta of the (epsilon, delta) guarantee. None is the minimum of 1e-6 and 0.01 divided by the
    number of privacy units.
privacy_unit : {"client", "row"}
    The unit of data that differential privacy protects.
max_sites_per_client : int or None
    Under client privacy on real sites, the largest number of sites that hold rows of one client.
    The noise is proportional to it. None is all sites, and 1 declares that their ids are disjoint.
weight_bound : float
    Under privacy, sample weights are clipped to this value.
public_validation : bool
    Under privacy, declares that ``X_val`` and ``y_val`` are public.
public_model : bool
    Under privacy, declares that the model which a warm start continues is public.
noise_seed : int or None
    Makes the privacy noise repeatable for experiments, which voids the guarantee.
cohort_size : int or None
    The number of clients that each communication round queries. None is all.
val_cohort_size : int or None
    The number of validation clients that score each tree. None is all, and 0 is no validation.
cohort_size_per_layer : {"none", "linear", "power"}
    At depth d, the cohort is 1, d + 1 or 2 ** d times as large.
leaf_nodes_reduction_factor : int
    The divisor of the cohort size in the rounds that compute leaf values.
report : ReportFormat or None
    The layout of a client's sums. None is plain histograms, which have the least clipping error.
clipping_bound : float, ClippingBound or None
    The largest L2 norm of a client's report, in standardised gradients.
alpha : float
    The fraction of a leaf's value that comes from its estimate in the communication round that
    split its parent.
base_prediction : float, list or "auto"
    The raw prediction before the first tree: in the target's units, or a log-odds or logarithm.
pipelined : bool or "auto"
    Whether to grow several trees concurrently, each one depth behind the previous one, so that each
    communication round finishes a tree. "auto" does so on a slow transport, such as Flower.
algorithm : {"auto", "additive", "greedy"}
    The private algorithm: a shape function for each feature followed by trees, or only pfl's greedy
    trees. "auto" is "additive", unless ``clipping_bound``, ``report``, ``n_questions`` or a cohort
    smaller than the population needs "greedy". Without ``epsilon``, trees are always greedy.
target_bounds : (low, high), list of them or None
    The public range of the target, or of each of several, to which it is clipped. Privacy needs it.
classes : list or None
    The public labels. Privacy needs them.
"""
_REGRESSION_PARAMETERS = """
loss : str or Loss
    "squared_error", "absolute_error", "huber", "quantile", "poisson", "gamma", "tweedie",
    "gaussian", "aft" for censored durations, or a `sgbt.losses.Loss`.
"""
_CLASSIFICATION_PARAMETERS = """
loss : str or Loss
    "log_loss", for two classes also "smooth_zero_one", or a `sgbt.losses.Loss`.
"""
_ATTRIBUTES = """\
n_features_in_ : int
    The number of columns.
feature_names_in_ : ndarray
    The column names, if all are strings.
"""
_CLASSIFIER_ATTRIBUTES = """\
classes_ : ndarray
    The labels, in the order of the probabilities.
"""
_SGLB_ATTRIBUTES = """\
history_ : list of dict
    For each ``chain`` and ``round`` of the latest fit, on the standardised target: the
    ``train_loss`` of up to 2,048 rows, and any ``validation_loss`` and ``validation_score``.
"""
_FEDERATED_ATTRIBUTES = """\
n_rounds_ : int
    The number of communication rounds in the latest fit, including initialization.
history_ : list of dict
    For each communication round: its ``stage``, ``cohort_size``, ``clipping_bound`` and
    ``bytes_per_client``, and any validation metrics of the first ``validation_trees`` trees.
privacy_report_ : PrivacyReport or None
    The differential privacy guarantee, and every noisy release.
"""


def _format_default(value: Any) -> str:
    return f'"{value}"' if isinstance(value, str) else repr(value)


def add_docstring_sections[Class: type](
    *, is_classifier: bool, is_federated: bool
) -> Callable[[Class], Class]:
    """Return a decorator that adds the Parameters and Attributes sections to a docstring."""
    text = _PARAMETERS + (_CLASSIFICATION_PARAMETERS if is_classifier else _REGRESSION_PARAMETERS)
    entries = {name: rest for name, *rest in re.findall(r"^(\w+) : (.*)\n((?: .*\n)+)", text, re.M)}
    attributes = _ATTRIBUTES + _CLASSIFIER_ATTRIBUTES * is_classifier
    attributes += _FEDERATED_ATTRIBUTES if is_federated else _SGLB_ATTRIBUTES

    def add_sections(cls: Any) -> Any:
        parameters = "".join(
            f"{field.name} : {entries[field.name][0]}, default={_format_default(field.default)}\n"
            f"{entries[field.name][1]}"
            for field in fields(cls)
        )
        sections = f"Parameters\n----------\n{parameters}\nAttributes\n----------\n{attributes}"
        cls.__doc__ = f"{cls.__doc__}\n\n{indent(sections, '    ')}"
        return cls

    return add_sections
