import pytest

from tests.cltrain.experiments import patterns
from tests.cltrain.tiny_texts import save_encoder


@pytest.fixture
def arrays():
    return patterns()


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """The folder of a tiny sentence encoder."""
    return save_encoder(tmp_path_factory.mktemp("encoder"))
