"""One server, one scripted model and one browser for each file of tests."""

import pytest
from support.browser import chromium, tab
from support.provider import Provider
from support.server import serving


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def model():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def server(browser, model, tmp_path_factory):
    workspace, home = tmp_path_factory.mktemp("workspace"), tmp_path_factory.mktemp("served")
    (workspace / "hr").mkdir()
    (workspace / "hr/pay.txt").write_text("The total is 48,200.")
    config = {
        "model": model.model | {"input_usd_per_million": 10, "output_usd_per_million": 100},
        "policy": {"paths": {"hr/**": "CONFIDENTIAL"}, "rules": [{"tool": "create", "action": "ask"}]},
    }
    with serving(workspace, config, home=home) as server:
        server.workspace, server.home = workspace, home
        yield server


@pytest.fixture
def page(browser):
    with tab(browser) as page:
        yield page


@pytest.fixture
def watch(server, model, page):
    """`watch(script, **job)` starts a run and opens it."""

    def start(script, **job):
        model.script = script
        run_id = server.start(**job)
        page.goto(f"{server.link}&run={run_id}")
        return run_id

    return start
