"""The server's queries. A response is one int64 vector, with a section for each request.

A query holds everything that a client needs besides its rows, so a client may be stateless.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.data.offsets import Offset
from sgbt.data.table import Column
from sgbt.federated.evaluation import Evaluation
from sgbt.federated.fixed_point import FIXED_POINT_SCALE
from sgbt.federated.options import ReportFormat
from sgbt.federated.report_layout import ReportLayout
from sgbt.federated.sketches import N_HASHES, TAG_BYTES, InvertibleBloomLookupTable
from sgbt.losses import Loss
from sgbt.model.ensemble import Chain, Model
from sgbt.preprocessing.binning import FeatureBins
from sgbt.preprocessing.screening import N_SCREENING_SUMS
from sgbt.tree.layout import HistogramLayout
from sgbt.tree.structure import Tree, TreeStructure
from sgbt.uncertainty import class_statistics, novelty_statistics, statistics

ColumnStatisticName = Literal["count", "gradient", "hessian", "client_sizes", "gradient_norms"]
# The bits of a range that one exchange resolves. More would locate a rare value more precisely.
PREFIX_BITS = 8


@dataclass(frozen=True, kw_only=True)
class SupportRule:
    """The minimum size of a set of rows that the model may describe.

    The *support* of a set is its number of rows, whatever their weights. Copies of a row count
    once, and one client adds at most ``max_per_client``.
    """

    min_support: int = 1
    max_per_client: int | None = None

    @property
    def is_active(self) -> bool:
        return self.min_support > 1


@dataclass(frozen=True, kw_only=True)
class DataLoadingConfig:
    """How a client reads its table. Columns are given by index or name."""

    is_classifier: bool
    is_censored: bool = False
    exposure_feature: int | str | None = None
    offset_feature: int | str | None = None
    categorical: tuple[Any, ...] = ()
    # The only columns to use, each with its declared type if it has one. None uses them all.
    used_columns: tuple[tuple[int | str, Column | None], ...] | None = None
    classes: tuple[Any, ...] | None = None
    # Not None under privacy, where an invalid value or row is skipped without an error.
    weight_bound: float | None = None
    hides_row_count: bool = False  # Under client privacy, only the number of clients is public.

    @property
    def is_private(self) -> bool:
        return self.weight_bound is not None


@dataclass(frozen=True, kw_only=True, eq=False)
class DatasetSchema:
    """The columns with their categories, and the classes, of one client or of all."""

    names: tuple[str, ...]  # Empty if the columns have none.
    columns: tuple[Column, ...]
    classes: tuple[Any, ...] = ()
    n_targets: int = 1


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainingConfig:
    """The part of a query that is constant during training."""

    schema: DatasetSchema
    loss: Loss
    chain: Chain  # The model before this training.
    features: tuple[int, ...]
    bins: tuple[FeatureBins, ...]
    target_ranges: tuple[
        tuple[float, float], ...
    ] = ()  # Each target is clipped to its own, if any.
    offset: Offset = field(default_factory=Offset)
    class_weights: Array | None = None
    max_row_value: float
    validation_fraction: float = 0.0
    rows_are_units: bool = False  # Whether clipping bounds each row rather than each client.
    report: ReportFormat | None = None
    support_rule: SupportRule = field(default_factory=SupportRule)
    indexes_duplicates: bool = False  # Whether equal rows are sampled independently.
    # For each column, the fraction of the rows whose category counts as unseen.
    category_dropout: tuple[tuple[int, float], ...] = ()

    def clip_targets(self, y: Array) -> Array:
        return y.clip(*np.transpose(self.target_ranges)) if self.target_ranges else y

    def create_model(self) -> Model:
        columns, chains = self.schema.columns, (self.chain,)
        return Model(columns=columns, loss=self.loss, chains=chains, offset=self.offset)

    @cached_property
    def layout(self) -> HistogramLayout:
        return HistogramLayout(dict(zip(self.features, self.bins, strict=True)))

    @cached_property
    def report_layout(self) -> ReportLayout:
        return ReportLayout(self.layout, self.report)

    @property
    def is_second_order(self) -> bool:
        return self.report is None or self.report.second_order


# The fields of a config whose requests need no bins. A layout needs one feature.
NO_BINS: dict[str, Any] = {"features": (0,), "bins": (FeatureBins(np.empty(0), 0),)}


class Request:
    @property
    def is_public(self) -> bool:
        """Whether the response is independent of the rows' values."""
        return False

    @property
    def size(self) -> int:
        """The length of the response."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True, eq=False)
class _StringTableRequest(Request):
    capacity: int
    n_bytes: int

    @property
    def table(self) -> InvertibleBloomLookupTable:
        return InvertibleBloomLookupTable(self.capacity, self.n_bytes)

    @property
    def size(self) -> int:
        return self.table.size


@dataclass(frozen=True, kw_only=True, eq=False)
class SchemaRequest(_StringTableRequest):
    """A string table of each client's columns and, unless ``names_only``, its types and classes."""

    names_only: bool = False

    @property
    def is_public(self) -> bool:
        return self.names_only


@dataclass(frozen=True, kw_only=True, eq=False)
class CategoryRequest(Request):
    """A request about a column's categories, which needs the clients' tag key."""

    column: int
    rule: SupportRule


@dataclass(frozen=True, kw_only=True, eq=False)
class CategorySketchRequest(CategoryRequest):
    """A count-min sketch of the categories' tags, by support."""

    n_buckets: int

    @property
    def size(self) -> int:
        return N_HASHES * self.n_buckets


@dataclass(frozen=True, kw_only=True, eq=False)
class CategoryTagsRequest(CategoryRequest, _StringTableRequest):
    """A string table of the categories' tags, by support.

    Unless ``buckets`` is None, it holds only the tags whose buckets, in a count-min sketch of
    ``n_buckets``, are all among them.
    """

    n_bytes: int = TAG_BYTES
    n_buckets: int = 1
    buckets: Array | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class CategoryNamesRequest(CategoryRequest, _StringTableRequest):
    """A string table of the categories whose tags, in hexadecimal, are among ``tags``."""

    tags: tuple[str, ...]


class RangeTotals(NamedTuple):
    """The parts of a response to `RangeCountRequest`."""

    mass: Array
    row_counts: Array  # The support without a limit for each client.
    support: Array
    missing_support: int
    bit_counts: Array


@dataclass(frozen=True, kw_only=True, eq=False)
class RangeCountRequest(Request):
    """The weight and counts of a column, or of a target if it is None, in closed ranges.

    The ranges are sorted and disjoint. ``prefix_ranges`` (2, n) gives further ranges by their first
    float key and the log2 of their width. For those, ``bit_counts`` (PREFIX_BITS + 2, n) counts all
    rows, the rows that have each leading bit of their offset set, and those with any later bit set.
    """

    column: int | None
    rule: SupportRule
    lower: Array
    upper: Array
    prefix_ranges: Array = field(default_factory=lambda: np.empty((2, 0), dtype=np.int64))
    target: int = 0  # An index into `Loss.summarize_target`, as in the following requests.

    @property
    def size(self) -> int:
        return 3 * len(self.lower) + 1 + (PREFIX_BITS + 2) * (self.prefix_ranges.size // 2)

    def unpack_total(self, total: Array) -> RangeTotals:
        mass, row_counts, support, rest = np.split(total, len(self.lower) * np.arange(1, 4))
        bit_counts = rest[1:].reshape(PREFIX_BITS + 2, -1)
        return RangeTotals(mass, row_counts, support, int(rest[0]), bit_counts)


@dataclass(frozen=True, kw_only=True, eq=False)
class TargetStatisticsRequest(Request):
    """Sums over all rows.

    A classifier gets each class's weight. A regressor gets the weighted sums of 1, t and t², where
    t is the ``target``, clipped to ``target_range``, minus ``center`` and divided by ``width``.
    """

    n_classes: int
    target: int
    target_range: tuple[float, float]
    center: float
    scale: float  # The integer that represents 1.

    @property
    def width(self) -> float:
        # A constant target gets a width at which other targets, as in validation, stay finite.
        low, high = self.target_range
        return max(high - low or 1e-6 * abs(low), 1e-290)

    @property
    def size(self) -> int:
        return self.n_classes or 3


@dataclass(frozen=True, kw_only=True, eq=False)
class CategoryStatisticsRequest(Request):
    """The sums of the weight, each gradient and their squares, in the shape (n_outputs + 2, n).

    The first of the n entries is for the rows whose category is missing or not among ``codes``.
    """

    column: int
    codes: Array
    n_outputs: int

    @property
    def size(self) -> int:
        return (self.n_outputs + 2) * (len(self.codes) + 1)


@dataclass(frozen=True, kw_only=True, eq=False)
class NonzeroCountRequest(Request):
    """Each column's number of values other than 0, their support, and last the number of rows."""

    n_columns: int
    rule: SupportRule

    @property
    def size(self) -> int:
        return 2 * self.n_columns + 1


@dataclass(frozen=True, kw_only=True, eq=False)
class ScreeningRequest(Request):
    """`ScreeningTerms.compute_sums` of the numeric ``columns``, for the ``outputs``."""

    columns: Array
    outputs: Array

    @property
    def size(self) -> int:
        return N_SCREENING_SUMS * len(self.outputs) * len(self.columns)


@dataclass(frozen=True, kw_only=True, eq=False)
class ClippedRequest(Request):
    """A request whose response can be clipped and noised, both in the units of a gradient."""

    clipping_bound: float | None = None  # The largest L2 norm of one privacy unit's response.
    noise_stddev: float | None = None  # For each entry of the total.

    @property
    def purpose(self) -> str:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True, eq=False)
class ColumnStatisticsRequest(ClippedRequest):
    """One statistic in each bin of a feature, or of the target, and last in its missing values.

    "client_sizes" and "gradient_norms" instead count the clients in bins of their number of rows
    and of the norm of their summed gradients.
    """

    statistic: ColumnStatisticName
    feature: int | None
    edges: Array
    n_outputs: int
    row_bound: float  # The largest L2 norm of one row's statistic.
    max_rows_per_unit: float  # The rows of a larger unit are weighted to count as this many.
    target: int = 0
    # For the binary log loss: divide a row's derivatives by max(p, 1 - p), the larger of its two
    # possible gradients. Every row then uses the whole bound, and the factor, which does not depend
    # on the label, leaves the probabilities unbiased.
    scales_rows: bool = False

    @property
    def size(self) -> int:
        return self.n_outputs * (len(self.edges) + 2)

    @property
    def purpose(self) -> str:
        if self.statistic in ("client_sizes", "gradient_norms"):
            return f"clients by {'size' if self.statistic == 'client_sizes' else 'gradient'}"
        column = "target" if self.feature is None else f"feature {self.feature}"
        return f"{self.statistic} by {column}"


@dataclass(frozen=True, kw_only=True, eq=False)
class PredictionTotalsRequest(ClippedRequest):
    """The weighted total of each target, and those of its predictions at the last ``n_stages``.

    Each is in multiples of its unit. With a ``clipping_bound``, a row's value is at most 1 unit.
    """

    n_stages: int
    target_units: Array
    prediction_units: Array

    @property
    def size(self) -> int:
        return (1 + self.n_stages) * len(self.target_units)

    @property
    def purpose(self) -> str:
        return "totals of the target and the predictions"


@dataclass(frozen=True, kw_only=True, eq=False)
class TreeRequest(ClippedRequest):
    """Gradient and Hessian sums in the ``nodes`` of an unfinished tree."""

    iteration: int
    structure: TreeStructure
    candidate_indices: Array | None  # Each split's candidate, without per-node thresholds.
    nodes: Array  # Paths, as long as the tree is deep.

    @property
    def purpose(self) -> str:
        name = "histograms" if isinstance(self, HistogramRequest) else "leaves"
        return f"{name} of tree {self.iteration} at depth {self.structure.depth}"


@dataclass(frozen=True, kw_only=True, eq=False)
class HistogramRequest(TreeRequest):
    """A report in the config's layout for each channel and node: all gradients, then Hessians.

    Under a support rule, the row counts of `count_shape` follow, and then the rows in excess of
    the rule's ``max_per_client`` on each side of each candidate, of `excess_shape`.
    """

    shape: tuple[int, int, int]
    outputs: Array
    thresholds: Array | None = None  # (n_nodes, n_total_bins), replacing the bin edges.
    row_fraction: float = 1.0
    n_count_bins: int = 0
    n_excess_candidates: int = 0
    # Excess counts cannot be subtracted from a parent's, so they cover all open nodes.
    open_nodes: Array

    @property
    def count_shape(self) -> tuple[int, int, int]:
        return 1, len(self.nodes), self.n_count_bins

    @property
    def excess_shape(self) -> tuple[int, int, int]:
        return 2, len(self.open_nodes), self.n_excess_candidates

    @property
    def size(self) -> int:
        return sum(map(math.prod, (self.shape, self.count_shape, self.excess_shape)))

    def unpack_total(self, total: Array) -> tuple[Array, Array, Array]:
        """Return the reports, the row counts and the excess counts."""
        reports, rest = np.split(total, [math.prod(self.shape)])
        counts, excess = np.split(rest, [math.prod(self.count_shape)])
        reports, counts = reports.reshape(self.shape), counts.reshape(self.count_shape)
        return reports, counts, excess.reshape(self.excess_shape)


@dataclass(frozen=True, kw_only=True, eq=False)
class LeafStatisticsRequest(TreeRequest):
    """For each leaf: gradients, Hessians, the weight unless clipped, and any support.

    Before the weight come the weights between ``residual_edges``, if any, for each output.
    """

    n_outputs: int
    has_support: bool = False
    residual_edges: Array | None = None

    @property
    def size(self) -> int:
        n_channels = 2 * self.n_outputs + (self.clipping_bound is None) + self.has_support
        if self.residual_edges is not None:
            n_channels += self.n_outputs * (len(self.residual_edges) + 1)
        return n_channels * len(self.nodes)


@dataclass(frozen=True, kw_only=True, eq=False)
class MetricsRequest(Request):
    """Sums of the weight, the loss and two metrics over held-out rows, then over client means."""

    @property
    def size(self) -> int:
        return 8


@dataclass(frozen=True, kw_only=True, eq=False)
class RowStatisticRequest(ClippedRequest):
    """The total of the one statistic that is set, over the held-out rows or over all.

    The rows of a unit that has more than ``max_rows_per_unit`` are weighted to count as that many.
    """

    residual_summary: statistics.ResidualSummary | None = None
    residual_histogram: statistics.ResidualHistogram | None = None
    log_likelihoods: statistics.LogLikelihoods | None = None
    score_histogram: statistics.ScoreHistogram | None = None
    class_histogram: class_statistics.ClassHistogram | None = None
    slope_likelihoods: class_statistics.SlopeLikelihoods | None = None
    leaf_counts: novelty_statistics.LeafCounts | None = None
    anomaly_histogram: novelty_statistics.AnomalyHistogram | None = None
    evaluation: Evaluation | None = None
    target: int = 0
    uses_all_rows: bool = False
    row_fraction: float = 1.0
    max_rows_per_unit: float | None = None

    @classmethod
    def from_statistic(cls, statistic: statistics.Statistic, **fields: Any) -> RowStatisticRequest:
        fields[_STATISTIC_FIELDS[type(statistic)]] = statistic
        return cls(**fields)

    @property
    def statistic(self) -> statistics.Statistic:
        [statistic] = filter(None, (getattr(self, name) for name in _STATISTIC_FIELDS.values()))
        return statistic

    @property
    def size(self) -> int:
        return self.statistic.size

    @property
    def purpose(self) -> str:
        return _STATISTIC_FIELDS[type(self.statistic)].replace("_", " ")


# msgspec cannot decode a union of dataclasses, so each type has its own field.
_STATISTIC_FIELDS: dict[type, str] = {
    statistics.ResidualSummary: "residual_summary",
    statistics.ResidualHistogram: "residual_histogram",
    statistics.LogLikelihoods: "log_likelihoods",
    statistics.ScoreHistogram: "score_histogram",
    class_statistics.ClassHistogram: "class_histogram",
    class_statistics.SlopeLikelihoods: "slope_likelihoods",
    novelty_statistics.LeafCounts: "leaf_counts",
    novelty_statistics.AnomalyHistogram: "anomaly_histogram",
    Evaluation: "evaluation",
}


@dataclass(frozen=True, eq=False)
class Query:
    loading_config: DataLoadingConfig
    requests: tuple[Request, ...]
    config: TrainingConfig | None = None
    trees: tuple[Tree, ...] = ()  # Those finished since the config's chain.

    @property
    def size(self) -> int:
        return sum(request.size for request in self.requests)

    @property
    def needs_tag_key(self) -> bool:
        return any(isinstance(request, CategoryRequest) for request in self.requests)

    def split_total(self, total: Array) -> list[Array]:
        """Return each request's section of the last axis of ``total``."""
        return np.split(total, np.cumsum([request.size for request in self.requests])[:-1], axis=-1)

    def compute_noise_stddevs(self) -> Array | None:
        """Return the noise's standard deviation for each entry, or None if there is no noise."""
        stddevs = [getattr(request, "noise_stddev", None) or 0.0 for request in self.requests]
        sizes = [request.size for request in self.requests]
        return np.repeat(stddevs, sizes) * FIXED_POINT_SCALE if any(stddevs) else None


# A site decodes only these types.
REQUEST_TYPES: list[type] = [
    SchemaRequest,
    CategorySketchRequest,
    CategoryTagsRequest,
    CategoryNamesRequest,
    RangeCountRequest,
    TargetStatisticsRequest,
    CategoryStatisticsRequest,
    NonzeroCountRequest,
    ScreeningRequest,
    ColumnStatisticsRequest,
    PredictionTotalsRequest,
    HistogramRequest,
    LeafStatisticsRequest,
    MetricsRequest,
    RowStatisticRequest,
]
