"""The wire format of a `TrainingConfig`."""

from dataclasses import fields

import msgspec
import numpy as np

from sgbt.data.offsets import Offset
from sgbt.federated import messages
from sgbt.federated.messages import DatasetSchema, TrainingConfig
from sgbt.federated.options import ReportFormat
from sgbt.preprocessing.binning import FeatureBins
from sgbt.serialization import conversion, model_schema
from sgbt.serialization.model_schema import Record


class EncodedConfig(Record):
    """A `TrainingConfig`, with the model in the structs of the model file."""

    schema: DatasetSchema
    loss: model_schema.Loss
    chain: model_schema.Chain
    features: tuple[int, ...]
    bins: tuple[FeatureBins, ...]
    target_ranges: tuple[tuple[float, float], ...]
    offset: Offset
    class_weights: np.ndarray | None
    max_row_value: float
    validation_fraction: float
    rows_are_units: bool
    report: ReportFormat | None
    support_rule: messages.SupportRule
    indexes_duplicates: bool
    category_dropout: tuple[tuple[int, float], ...]


def pack_config(config: TrainingConfig) -> EncodedConfig:
    values = {field.name: getattr(config, field.name) for field in fields(config)}
    values["loss"] = conversion.pack_record(config.loss)
    values["chain"] = conversion.pack_record(config.chain)
    return EncodedConfig(**values)


def unpack_config(struct: EncodedConfig) -> TrainingConfig:
    values = msgspec.structs.asdict(struct)
    values["loss"] = conversion.unpack_record(struct.loss)
    values["chain"] = conversion.unpack_record(struct.chain, "chain")
    return TrainingConfig(**values)
