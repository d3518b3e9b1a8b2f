import pytest
from support.nodes import Network, SharedProvider


@pytest.fixture
def network():
    with Network() as made:
        yield made


@pytest.fixture
def provider(network):
    with SharedProvider(network) as server:
        yield server
