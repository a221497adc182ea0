"""The current version of the model file, as msgspec structs.

These structs alone define the format, so the runtime classes can change without affecting it. Any
change here needs a new `FORMAT_VERSION` and a step in `migrations`. doc/model_files.md describes
the fields.
"""

from typing import Annotated, Any, Literal

import numpy as np
from msgspec import UNSET, Meta, Struct, UnsetType, field

FORMAT_VERSION = 2

type Count = Annotated[int, Meta(ge=0)]
type EstimatorName = Literal[
    "SGLBRegressor", "SGLBClassifier", "FederatedGBDTRegressor", "FederatedGBDTClassifier"
]


class Record(Struct, forbid_unknown_fields=True):
    """Base class of the structs. A field of type ``np.ndarray`` is stored as an `EncodedArray`."""


class EncodedArray(Record):
    dtype: Literal["float64", "int64", "bool"]
    shape: Annotated[list[Count], Meta(min_length=1)]
    data: bytes


class Trees(Record):
    """The arrays of all trees, concatenated in the order of the trees."""

    n_splits: np.ndarray
    is_symmetric: np.ndarray
    has_cover: np.ndarray
    position: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    missing_left: np.ndarray
    gain: np.ndarray
    value: np.ndarray
    cover: np.ndarray


class _Loss(Record, tag_field="type", tag=True):
    """The tag is the name of the class in `sgbt.losses`."""


class SquaredError(_Loss): ...


class Quantile(_Loss):
    level: float


class Huber(_Loss):
    delta: float


class Tweedie(_Loss):
    power: float


class Gaussian(_Loss): ...


class AFT(_Loss): ...


class MultiTargetLoss(_Loss):
    loss: SquaredError | Quantile | Huber | Tweedie | Gaussian
    count: Annotated[int, Meta(ge=2)]


class BinaryLogLoss(_Loss): ...


class MultinomialLogLoss(_Loss):
    n_classes: int


class SmoothZeroOne(_Loss):
    width: float


type Loss = (
    SquaredError
    | Quantile
    | Huber
    | Tweedie
    | Gaussian
    | AFT
    | MultiTargetLoss
    | BinaryLogLoss
    | MultinomialLogLoss
    | SmoothZeroOne
)


class Column(Record):
    kind: Literal["number", "instant", "duration", "category", "empty"]
    levels: tuple[str, ...]
    spellings: tuple[str, ...]
    integer_dtype: (
        Literal["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"] | None
    ) = None
    time_zone: str | None = None


class Scaling(Record):
    center: float | tuple[float, ...]
    spread: float | tuple[float, ...]
    offset: tuple[float, ...]
    factor: tuple[float, ...]
    resolution: Annotated[float, Meta(ge=0)] = 0.0


class Encoding(Record, omit_defaults=True):
    """The fields that are set tell the kind: those of one runtime class, under the same names."""

    column: int | None = None
    lookup_table: np.ndarray | None = None
    part: Literal["hour", "day_of_week", "day", "month", "day_of_year"] | None = None
    time_zone: str = "UTC"
    columns: tuple[int, ...] | None = None
    coefficients: np.ndarray | None = None
    is_logarithmic: np.ndarray | None = None
    shares: np.ndarray | None = None
    keys: np.ndarray | None = None


class Chain(Record):
    n_columns: int
    scaling: Scaling
    baseline_prediction: np.ndarray
    encodings: list[Encoding]
    trees: Trees
    shrinkage_factors: np.ndarray
    averaging_fraction: float
    features_with_missing_values: tuple[int, ...]
    weight: Annotated[float, Meta(gt=0, le=1e6)] = 1.0


class StageCalibration(Record):
    n_trees: np.ndarray
    slopes: np.ndarray
    shifts: np.ndarray


class OffsetTerm(Record):
    column: Count
    is_exposure: bool


class Offset(Record):
    terms: tuple[OffsetTerm, ...] = ()
    center: float = 0.0


class Model(Record):
    columns: list[Column]
    loss: Loss
    chains: list[Chain]
    seed: int
    stage_calibration: StageCalibration | None = None
    offset: Offset = field(default_factory=Offset)


class QuantileTable(Record):
    levels: np.ndarray
    values: np.ndarray
    effective_sample_size: float


class ScoreBin(Record):
    knot: float
    quantiles: QuantileTable
    rms: float | None = None


class ResidualModel(Record):
    scale_model: Model | None
    overall: QuantileTable
    bins: list[ScoreBin]
    is_monotone: bool = False
    bins_by_prediction: bool = False


class TargetMap(Record):
    latent: np.ndarray
    values: np.ndarray
    is_integer: bool
    is_non_negative: bool


class CosineLoss(_Loss): ...


class ShapeModel(Model):
    loss: CosineLoss  # type: ignore[assignment]


class Family(Record):
    name: Literal["normal", "durations", "counts", "amounts"]
    parameters: tuple[Annotated[float, Meta(gt=0)], ...]
    unit: Annotated[float, Meta(gt=0)]
    is_non_negative: bool
    resolution: Annotated[float, Meta(ge=0)] = 0.0


class DistributionModel(Record):
    residual_model: ResidualModel
    target_map: TargetMap
    shape_model: ShapeModel | None = None
    shape_scores: np.ndarray | None = None
    family: Family | None = None


class DriftTracker(Record):
    recent_scores: np.ndarray
    levels: np.ndarray


class ConformalModel(Record):
    tables: list[list[QuantileTable | None]]
    columns: list[Count]
    keys: np.ndarray
    trackers: list[DriftTracker]


class Shift(Record):
    column: Count
    last_time: float | None
    known_values: np.ndarray | None
    intercepts: tuple[float, float]
    slopes: tuple[float, float]
    min_scale: float
    class_tables: list[QuantileTable | None]


class DistanceModel(Record):
    columns: np.ndarray
    origin: np.ndarray
    weights: np.ndarray
    low: np.ndarray
    high: np.ndarray
    centers: np.ndarray
    radii: np.ndarray
    bandwidths: np.ndarray
    fractions: np.ndarray
    output_stddev: float
    relative_slope: float


class FeatureRanges(Record):
    features: np.ndarray
    low: np.ndarray
    high: np.ndarray
    per_unit_below: np.ndarray
    per_unit_above: np.ndarray
    if_missing: np.ndarray


class NoveltyModel(Record):
    density_model: Chain
    ranges: FeatureRanges
    ranks: QuantileTable
    distance_model: DistanceModel | None = None
    mixture_weight: float = 0.0


class Calibration(Record):
    novelty: NoveltyModel | None
    fold_digest: str
    dispersion: float
    distribution_model: DistributionModel | None
    class_weights: np.ndarray | None
    conformal: ConformalModel
    shifts: tuple[Shift, ...] = ()
    monotonic_cst: tuple[tuple[Count, Literal[-1, 1]], ...] = ()
    last_slope: Annotated[float, Meta(gt=0)] = 1.0
    last_shift: np.ndarray | None = None
    targets: tuple[Calibration, ...] = ()
    validation_fraction: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    output_unit: Annotated[float, Meta(gt=0)] = 1.0


class Release(Record):
    purpose: str
    sensitivity: float
    sigma: float
    exchange: int
    turn: int


class PrivacyReport(Record):
    epsilon: float
    delta: float
    unit: str
    mu: float
    releases: list[Release]
    is_guaranteed: bool
    units_are_rows: bool


class Classes(Record):
    dtype: str
    labels: list[Any]  # JSON scalars in a file, and any objects in a pickle.


class FittedState(Record):
    """The fitted attributes. A field is ``UNSET`` if the estimator lacks that attribute."""

    model: Model
    history: list[dict[str, Any]]
    calibration: Calibration | UnsetType = UNSET
    privacy_report: PrivacyReport | UnsetType | None = UNSET
    n_rounds: int | UnsetType = UNSET
    feature_names_in: list[str] | UnsetType = UNSET
    classes: Classes | UnsetType = UNSET


class ModelFile(Record):
    estimator: EstimatorName
    written_by: str
    parameters: dict[str, Any]
    state: FittedState
