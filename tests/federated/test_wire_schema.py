"""The schema of the queries, pinned to its version."""

import msgspec

from sgbt.federated import messages, protocol

# A change to this table needs a new PROTOCOL_VERSION, because sites upgrade independently.
EXPECTED_VERSION = 3
EXPECTED_REQUEST_TYPES = {
    "SchemaRequest",
    "NonzeroCountRequest",
    "ScreeningRequest",
    "CategorySketchRequest",
    "CategoryTagsRequest",
    "CategoryNamesRequest",
    "RangeCountRequest",
    "TargetStatisticsRequest",
    "CategoryStatisticsRequest",
    "ColumnStatisticsRequest",
    "PredictionTotalsRequest",
    "HistogramRequest",
    "LeafStatisticsRequest",
    "MetricsRequest",
    "RowStatisticRequest",
}
EXPECTED_FIELDS = {
    "AFT": "",
    "AnomalyHistogram": "trees leaf_values ranges edges",
    "BinaryLogLoss": "",
    "CategoryNamesRequest": "capacity n_bytes column rule tags",
    "CategorySketchRequest": "column rule n_buckets",
    "CategoryStatisticsRequest": "column codes n_outputs",
    "CategoryTagsRequest": "capacity column rule n_bytes n_buckets buckets",
    "Chain": (
        "n_columns scaling baseline_prediction encodings trees shrinkage_factors "
        "averaging_fraction features_with_missing_values weight"
    ),
    "ClassHistogram": "n_classes edges slope has_other_rows",
    "Column": "kind levels spellings integer_dtype time_zone",
    "ColumnStatisticsRequest": (
        "statistic feature edges n_outputs row_bound max_rows_per_unit clipping_bound "
        "noise_stddev target scales_rows"
    ),
    "DataLoadingConfig": (
        "is_classifier is_censored exposure_feature offset_feature categorical used_columns "
        "classes weight_bound hides_row_count"
    ),
    "DatasetSchema": "names columns classes n_targets",
    "EncodedConfig": (
        "schema loss chain features bins target_ranges offset class_weights max_row_value "
        "validation_fraction rows_are_units report support_rule indexes_duplicates "
        "category_dropout"
    ),
    "EncodedQuery": "loading_config requests n_stored_trees config new_trees",
    "Encoding": (
        "column lookup_table part time_zone columns coefficients is_logarithmic shares keys"
    ),
    "Evaluation": "calibration confidence_level limits edges n_classes",
    "Family": "name parameters unit is_non_negative resolution",
    "FeatureBins": "edges missing_bin is_discrete",
    "FeatureRanges": "features low high per_unit_below per_unit_above if_missing",
    "Gaussian": "",
    "HistogramRequest": (
        "iteration structure candidate_indices nodes shape outputs open_nodes clipping_bound "
        "noise_stddev thresholds row_fraction n_count_bins n_excess_candidates"
    ),
    "Huber": "delta",
    "LeafCounts": "splits",
    "LeafStatisticsRequest": (
        "iteration structure candidate_indices nodes n_outputs clipping_bound noise_stddev "
        "has_support residual_edges"
    ),
    "LogLikelihoods": "family candidates fraction",
    "MetricsRequest": "",
    "MultiTargetLoss": "loss count",
    "MultinomialLogLoss": "n_classes",
    "NonzeroCountRequest": "n_columns rule",
    "Offset": "terms center",
    "OffsetTerm": "column is_exposure",
    "PredictionTotalsRequest": "n_stages target_units prediction_units clipping_bound noise_stddev",
    "Quantile": "level",
    "RangeCountRequest": "column rule lower upper prefix_ranges target",
    "ReportFormat": "second_order both_sides node_sum per_feature_difference per_node_difference",
    "ResidualHistogram": "edges",
    "ResidualSummary": "family magnitude_edges center_edges",
    "RowStatisticRequest": (
        "clipping_bound noise_stddev residual_summary residual_histogram log_likelihoods "
        "score_histogram class_histogram slope_likelihoods leaf_counts anomaly_histogram "
        "evaluation target uses_all_rows row_fraction max_rows_per_unit"
    ),
    "Scaling": "center spread offset factor resolution",
    "SchemaRequest": "capacity n_bytes names_only",
    "ScoreHistogram": "family center_edges score_edges separates_censored",
    "ScreeningRequest": "columns outputs",
    "SlopeLikelihoods": "slopes max_norm",
    "SmoothZeroOne": "width",
    "SplitConditions": "feature threshold missing_left",
    "SquaredError": "",
    "SupportRule": "min_support max_per_client",
    "TargetStatisticsRequest": "n_classes target target_range center scale",
    "TreeStructure": "splits positions",
    "Trees": (
        "n_splits is_symmetric has_cover position feature threshold missing_left gain value cover"
    ),
    "Tweedie": "power",
}


def collect_field_names(type_info, field_names):
    """Add the field names of every struct and dataclass that ``type_info`` contains."""
    if isinstance(type_info, tuple):
        for item in type_info:
            collect_field_names(item, field_names)
    elif isinstance(type_info, msgspec.Struct):
        if hasattr(type_info, "fields"):
            names = " ".join(field.encode_name for field in type_info.fields)
            assert field_names.setdefault(type_info.cls.__name__, names) == names
        collect_field_names(msgspec.structs.astuple(type_info), field_names)


def get_wire_fields():
    root_types = [protocol.EncodedQuery, *messages.REQUEST_TYPES]
    field_names = {}
    collect_field_names(msgspec.inspect.multi_type_info(root_types), field_names)
    return field_names


def test_wire_schema_matches_protocol_version():
    assert protocol.PROTOCOL_VERSION == EXPECTED_VERSION
    assert {item.__name__ for item in messages.REQUEST_TYPES} == EXPECTED_REQUEST_TYPES
    assert get_wire_fields() == EXPECTED_FIELDS
