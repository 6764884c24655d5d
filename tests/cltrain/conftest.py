import pytest

from tests.cltrain.experiments import patterns


@pytest.fixture
def arrays():
    return patterns()
