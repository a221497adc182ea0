import pytest
from numpy.testing import assert_array_equal

from sgbt import Feature, ReportFormat
from tests.helpers import make_classification_data, make_federated_classifier

X, Y = make_classification_data()
PRIVATE = {
    "epsilon": 3.0,
    "features": [Feature(index, (-4, 4)) for index in range(4)],
    "classes": [0, 1],
    "noise_seed": 0,
    "n_estimators": 2,
}


def fit_model(**parameters):
    return make_federated_classifier(**PRIVATE | parameters).fit(X, Y)


def is_additive(model):
    return any(record["stage"] == "effects" for record in model.history_)


@pytest.mark.parametrize(
    "parameters",
    [{}, {"algorithm": "additive"}, {"algorithm": "greedy"}, {"epsilon": None}],
    ids=str,
)
def test_cohort_of_whole_population_equals_none(parameters):
    model, expected = (fit_model(**parameters, cohort_size=size) for size in (len(X), None))
    assert_array_equal(model.predict_proba(X), expected.predict_proba(X))
    assert model.privacy_report_ == expected.privacy_report_
    assert is_additive(model) == (parameters in ({}, {"algorithm": "additive"}))


@pytest.mark.parametrize(
    ("parameters", "expected_message"),
    [
        ({"clipping_bound": 1.0}, "clipping_bound"),
        ({"report": ReportFormat()}, "report"),
        ({"features": [Feature(0, (-4, 4), n_questions=2)]}, "n_questions"),
        ({"cohort_size": len(X) - 1}, "cohort_size"),
        ({"leaf_nodes_reduction_factor": 2}, "leaf_nodes_reduction_factor"),
        ({"epsilon": None}, "epsilon=None"),
    ],
)
def test_greedy_setting_selects_greedy_and_conflicts_with_additive(parameters, expected_message):
    assert not is_additive(fit_model(**parameters))
    with pytest.raises(ValueError, match=f"algorithm='additive'.*{expected_message}"):
        fit_model(**parameters, algorithm="additive")
