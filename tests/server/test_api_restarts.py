"""A server's life: what it leaves behind however it ends, and which runs go on when it is back."""

import contextlib
import json
import signal
import subprocess
import sys
import tempfile

import pytest
from support.cli import alive, family, kill, launched, mobula, titled
from support.provider import hang
from support.scripts import todo, wait_for
from support.server import serving

HEAD = """
import json, os, sys
from mobula.actors import keeper
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
keeper.start_cluster(sys.argv[1])
import ray
variables = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
print(json.dumps([ray.get_runtime_context().gcs_address, variables]), flush=True)
sys.stdin.read()
keeper.end(sys.argv[1])
"""


@contextlib.contextmanager
def cluster():
    """Gives its process, its address, and the variables with which to join it."""
    command = [sys.executable, "-c", HEAD, tempfile.mkdtemp(dir="/tmp")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as head:
        yield head, *json.loads(head.stdout.readline())


def end(server, number):
    processes = family(server.process.pid)
    server.process.send_signal(number)
    status = server.process.wait()
    wait_for(lambda: not alive(processes))
    return status


def test_runs_go_on_after_a_kill_and_after_an_interrupt(tmp_path, provider, home):
    def asked(title):
        return sum(title in request.prompt for request in provider.requests)

    def chain(name):
        return {"todos": [todo(f"{name}-first"), todo(f"{name}-second", depends_on=[f"{name}-first"])]}

    config = {"model": provider.model}
    provider.script = lambda request: hang() if "-second" in request.prompt else "ok"
    with serving(tmp_path, config, home=home, token=None) as server:
        assert len(server.token) > 40 and server.printed == server.link
        server.start(run_id="cut", fleet=chain("cut"))
        server.start(run_id="taken", fleet=chain("taken"), limits={"max_model_calls": 1})
        server.start(run_id="spent", fleet=chain("spent"), limits={"max_model_calls": 1})
        assert server.wait("taken")["status"] == server.wait("spent")["status"] == "paused"
        with launched("resume", "taken", "--limit", "max_model_calls=9"):
            wait_for(lambda: asked("cut-second") and asked("taken-second"))
        end(server, signal.SIGKILL)

    with serving(tmp_path, config, home=home, port=server.port) as server:
        wait_for(lambda: asked("cut-second") == 2)
        assert end(server, signal.SIGINT) == 130 and "Traceback" not in server.stderr
    assert "The server stopped" in mobula("status", "cut").stdout

    provider.script = lambda request: "ok"
    with cluster() as (head, address, variables):
        with serving(tmp_path, config, home=home, options=["--address", address], env=variables) as server:
            assert server.until("cut", "completed")["usage"]["model_calls"] == 1 + asked("cut-second") == 4
            assert [server.result(run_id)["status"] for run_id in ("taken", "spent")] == ["paused", "paused"]
            assert (asked("taken-second"), asked("spent-second")) == (1, 0)
            (replica,) = titled(family(head.pid), "ray::ServeReplica")
            kill([replica])
            wait_for(lambda: server.get("/runs/cut").status == 200)
            assert end(server, signal.SIGTERM) == 0
        wait_for(lambda: not alive(titled(family(head.pid), "ray::Serve", "ray::Proxy", "ray::Supervisor")))


@pytest.mark.parametrize(
    ("config", "token", "complaint"),
    [
        ("modle: x", "", "line 1"),
        ("model: anthropic:claude-sonnet-4-5", "", "ANTHROPIC_API_KEY"),
        ("workspace: .", "two words", "MOBULA_TOKEN"),
    ],
)
def test_a_bad_configuration_starts_nothing(tmp_path, monkeypatch, config, token, complaint):
    monkeypatch.setenv("MOBULA_TOKEN", token)
    (tmp_path / "server.yaml").write_text(config)
    refused = mobula("serve", "--config", tmp_path / "server.yaml")
    assert refused.returncode == 2 and complaint in refused.stderr and "Starting" not in refused.stderr
