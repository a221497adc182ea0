import pytest
from sklearn.base import clone

from tests.helpers import make_estimators


@pytest.fixture(params=make_estimators(), ids=lambda model: type(model).__name__)
def model(request):
    return clone(request.param)
