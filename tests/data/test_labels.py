"""Normalization and validation of class labels."""

import datetime
import unicodedata
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone

from sgbt.data.labels import encode_labels
from tests.helpers import (
    make_classification_data,
    make_federated_classifier,
    make_single_chain_classifier,
)

X, CLASS_INDICES = make_classification_data(200, noise=0)
NORMALIZED_LABELS = np.array(["no", "sí"])[CLASS_INDICES]
VARIANTS = [str, " {}".format, "{}\xa0".format, lambda text: unicodedata.normalize("NFD", text)]
VARIANT_LABELS = [VARIANTS[row % 4](str(label)) for row, label in enumerate(NORMALIZED_LABELS)]
OBJECT_LABELS = [
    [pd.Interval(5, 10), pd.Interval(10, 20)],
    [Decimal("9.5"), Decimal("10")],
    [datetime.date(2024, 1, 1), datetime.date(2024, 2, 1)],
    [(1, "a"), (2, "b")],
]


@pytest.fixture(params=[make_single_chain_classifier, make_federated_classifier])
def classifier(request):
    return request.param(n_estimators=5)


@pytest.mark.parametrize("container", [list, np.array, pd.Series, pd.Categorical])
def test_space_and_unicode_variants_are_one_class(classifier, container):
    expected = clone(classifier).fit(X, NORMALIZED_LABELS).predict_proba(X)
    classifier.fit(X, container(VARIANT_LABELS))
    assert classifier.classes_.tolist() == ["no", "sí"]
    assert_array_equal(classifier.predict_proba(X), expected)
    assert classifier.score(X, container(VARIANT_LABELS)) == np.mean(
        classifier.predict(X) == NORMALIZED_LABELS
    )


def test_variants_match_in_validation_labels_and_class_weight(classifier):
    padded = np.strings.add(NORMALIZED_LABELS, " ")
    expected = clone(classifier).set_params(class_weight={"sí": 3})
    expected.fit(X, NORMALIZED_LABELS, X_val=X, y_val=NORMALIZED_LABELS)
    classifier.set_params(class_weight={"si\u0301 ": 3}).fit(
        X, NORMALIZED_LABELS, X_val=X, y_val=padded
    )
    assert_array_equal(classifier.predict_proba(X), expected.predict_proba(X))


def test_variants_match_declared_classes():
    model = make_federated_classifier(classes=["no ", "sí", " sí"]).fit(X, VARIANT_LABELS)
    assert model.classes_.tolist() == ["no ", "sí"]
    assert_array_equal(
        model.predict_proba(X),
        make_federated_classifier().fit(X, NORMALIZED_LABELS).predict_proba(X),
    )


def test_consistently_padded_labels_are_returned_as_given(classifier):
    assert classifier.fit(X, np.strings.add(" ", NORMALIZED_LABELS)).classes_.tolist() == [
        " no",
        " sí",
    ]


def test_conflicting_class_weight_variants_raise(classifier):
    with pytest.raises(ValueError, match="'no' and 'no '"):
        classifier.set_params(class_weight={"no": 1, "no ": 2}).fit(X, NORMALIZED_LABELS)


@pytest.mark.parametrize("container", [list, np.array, pd.Series])
@pytest.mark.parametrize(
    ("label", "message"), [("", "missing.*row 0"), (" ", "missing.*row 0"), ("No", "'No' and 'no'")]
)
def test_blank_label_or_case_variant_raises(classifier, container, label, message):
    y = container([label, *NORMALIZED_LABELS[1:].tolist()])
    with pytest.raises(ValueError, match=message):
        classifier.fit(X, y)
    with pytest.raises(ValueError, match=message):
        classifier.fit(X, NORMALIZED_LABELS).score(X, y)


def test_score_counts_unknown_label_as_wrong_and_rejects_other_types(classifier):
    y = classifier.fit(X, NORMALIZED_LABELS).predict(X).astype(object)
    y[:50] = "other"
    assert classifier.score(X, y) == 0.75
    with pytest.raises(ValueError, match="mixes label types"):
        classifier.score(X, CLASS_INDICES)


def test_stored_variant_classes_stay_distinct():
    classes = np.array(["yes", "yes "])
    assert encode_labels(classes, classes).tolist() == [0, 1]


@pytest.mark.parametrize("labels", OBJECT_LABELS, ids=lambda labels: type(labels[0]).__name__)
def test_object_labels_are_returned_as_given_or_rejected_by_federated_training(labels):
    y = pd.Series(labels)[CLASS_INDICES]
    model, reference_model = (
        make_single_chain_classifier().fit(X, y),
        make_single_chain_classifier().fit(X, CLASS_INDICES),
    )
    assert model.predict(X).tolist() == [labels[index] for index in reference_model.predict(X)]
    assert model.score(X, y) == reference_model.score(X, CLASS_INDICES)
    with pytest.raises(ValueError, match=f"{type(labels[0]).__name__}. Convert the labels to text"):
        make_federated_classifier().fit(X, y)
