import pytest
from support.cli import mobula


@pytest.fixture(scope="module")
def standing(tmp_path_factory):
    """A cluster from `mobula up`, so that each command need not start its own."""
    home = tmp_path_factory.mktemp("standing")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOBULA_HOME", str(home))
        assert mobula("up").returncode == 0
        yield home
        assert mobula("down").stderr == "The cluster is down.\n"


@pytest.fixture
def up(standing, home, monkeypatch):
    monkeypatch.setenv("MOBULA_HOME", str(standing))
