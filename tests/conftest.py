"""All tests in a process share one cluster, which the first `Session` that needs it starts."""

import os

import pytest
from support.provider import Provider

import mobula


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    for name in (
        "MOBULA_MODEL",
        "RAY_ADDRESS",
        *(n for n in os.environ if n.startswith(("OPENAI_", "ANTHROPIC_", "OTEL_"))),
    ):
        monkeypatch.delenv(name, raising=False)
    path = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("MOBULA_HOME", str(path))
    return path


@pytest.fixture
def provider():
    with Provider() as server:
        yield server


@pytest.fixture
def start(provider, tmp_path):
    """`start(script, **settings)` gives a `Session` in `tmp_path`, whose `events` holds all that it has emitted."""
    sessions = []

    def make(script=None, **settings):
        provider.script = script or provider.script
        session = mobula.Session(**{"model": provider.model, "workspace": tmp_path} | settings)
        session.events = []
        session.on(session.events.append)
        sessions.append(session)
        return session

    yield make
    for session in sessions:
        session.close()
