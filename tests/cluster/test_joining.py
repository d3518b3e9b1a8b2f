"""The ways into a cluster, and what may go where in it. The head has no CPUs, so agents belong on the other nodes."""

import json
from types import SimpleNamespace

import pytest
from support.nodes import Machine, Network, SharedProvider, events, finish, nodes_of, write
from support.provider import call
from support.scripts import echo, requests_of, steps, todo

KEY, PAY = "sk-not-a-real-key-0123456789", "the pay of everyone"
TOOLS = '''
import os
import mobula

@mobula.tool(read_only=True, classification="PUBLIC")
def where() -> str:
    """Say where this runs, and whether a key is lying about."""
    return f"{os.environ.get('MACHINE')} {any('sk-not' in value for value in os.environ.values())}"
'''


@pytest.fixture(scope="module")
def cluster():
    with Network() as network, SharedProvider(network) as provider:
        head, low, usual = (Machine(network, name) for name in ("head", "low", "usual"))
        address = head.start_head("--num-cpus=0")
        low.join(address, num_cpus=1, labels={"mobula/ceiling": "public"})
        usual.join(address, num_cpus=1)
        write(head, {"my_tools.py": TOOLS, "pay.txt": PAY})
        yield SimpleNamespace(head=head, low=low, usual=usual, address=address, provider=provider)


def job(cluster, *todos, **settings):
    cluster.provider.script = steps(call("where"), echo)
    model = cluster.provider.model | {"api_key_env": "MY_KEY", "ceiling": "RESTRICTED"}
    fleet = {"todos": [{"classification": "PUBLIC", "tools": ["where"]} | todo for todo in todos]}
    content = {"model": model, "tools": ["my_tools:where"], "classification_ceiling": "RESTRICTED", "fleet": fleet}
    return write(cluster.head, {"job.json": content | settings}) / "job.json"


def holders(machine, text):
    """The files on a machine's disk that hold a text. Ray's logs and its copies of working folders are there."""
    return [path for path in machine.disk.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_sessions_go_only_to_nodes_that_are_cleared_for_them(cluster):
    ceilings = {"a": "INTERNAL", "b": "CONFIDENTIAL", "c": "RESTRICTED", "d": "PUBLIC"}
    path = job(cluster, *(todo(name, classification_ceiling=level) for name, level in ceilings.items()))
    command = ["mobula", "run", path, "--json", "--run-id", "levels", "--address", cluster.address]
    result = json.loads(cluster.head.check(*command, MY_KEY=KEY, MACHINE="head"))
    machines = {"a": cluster.usual, "b": cluster.usual, "c": cluster.head, "d": cluster.low}
    assert nodes_of(cluster.head, "levels") == {name: machine.node_id for name, machine in machines.items()}
    assert [todo["output"] for todo in result["todos"]] == ["usual False", "usual False", "head False", "low False"]
    assert {request.headers["Authorization"] for request in cluster.provider.requests} == {f"Bearer {KEY}"}


def test_a_session_that_no_node_may_host_says_so(cluster):
    """Started from the PUBLIC node, the run has no node of its own that may take RESTRICTED."""
    job(cluster, todo("high"), todo("fine", classification_ceiling="PUBLIC"))
    files = {name: (cluster.head.disk / "work" / name).read_text() for name in ("job.json", "my_tools.py")}
    path = write(cluster.low, files) / "job.json"
    errors = finish(cluster.low.start("mobula", "run", path, RAY_ADDRESS=cluster.address, MY_KEY=KEY), status=1)
    assert "No node may host a session with the ceiling RESTRICTED" in errors
    assert requests_of(cluster.provider, "fine") and not requests_of(cluster.provider, "high")


def test_a_submitted_job_sends_neither_its_folder_nor_its_key_to_other_nodes(cluster):
    path = job(cluster, todo("too", classification_ceiling="INTERNAL"), todo("sent", classification_ceiling="PUBLIC"))
    cluster.head.check(
        "ray", "job", "submit", "--address", "http://127.0.0.1:8265", "--working-dir", path.parent,
        "--runtime-env-json", json.dumps({"env_vars": {"MY_KEY": KEY, "MACHINE": "job"}}),
        "--", "mobula", "run", "job.json", "--run-id", "submitted",
    )  # fmt: skip
    assert nodes_of(cluster.head, "submitted") == {"sent": cluster.low.node_id, "too": cluster.usual.node_id}
    assert [event.data.output for event in events(cluster.head, "submitted", "todo.done")] == ["job False"] * 2
    assert requests_of(cluster.provider, "sent")[0].headers["Authorization"] == f"Bearer {KEY}"
    assert holders(cluster.head, PAY)
    assert not [path for node in (cluster.low, cluster.usual) for text in (PAY, KEY) for path in holders(node, text)]


PROGRAM = """
import json, os, sys, urllib.request
import mobula, ray

ray.init(sys.argv[1], log_to_driver=False)
taken = ray.util.placement_group([{"CPU": 1}, {"CPU": 1}])
ray.get(taken.ready())

def get(path):
    headers = {"Authorization": "Bearer " + os.environ["RAY_AUTH_TOKEN"]}
    return urllib.request.urlopen(urllib.request.Request("http://127.0.0.1:8265" + path, headers=headers)).read()

@mobula.tool(read_only=True)
def where() -> str:
    "Say where this runs."
    return os.environ["MACHINE"]

with mobula.Session(model=json.loads(sys.argv[2]), tools=[where]) as session:
    open("msgspec.py", "w").write("raise SystemExit('An actor imported from the workspace.')")
    result = session.fleet.start(todos=[{"id": "a", "title": "a"}]).wait()
    pages = ("jobs/", "v0/actors?detail=1", "v0/tasks?detail=1", "v0/runtime_envs?detail=1", "v0/workers?detail=1")
    print(json.dumps([result.todos[0].output, b"".join(get("/api/" + page) for page in pages).decode()]))
"""


def test_a_program_with_its_own_connection_runs_agents_although_all_cpus_are_taken(cluster):
    cluster.provider.script = steps(call("where"), echo)
    model, key = cluster.provider.model | {"api_key_env": "MY_KEY"}, "sk-another-0123456789"
    folder = write(cluster.head, {"own/program.py": PROGRAM}) / "own"
    command = ["env", "-C", folder, "python", "program.py", cluster.address, json.dumps(model)]
    output, dashboard = json.loads(cluster.head.check(*command, MY_KEY=key).splitlines()[-1])
    assert output == "usual"
    assert "Supervisor" in dashboard and key not in dashboard
    assert not [path for machine in (cluster.head, cluster.low, cluster.usual) for path in holders(machine, key)]


def test_a_cluster_that_cannot_be_joined_is_one_line(cluster):
    head, stranger = cluster.head, Machine(cluster.head.network, "stranger")
    files = {"plain.json": {"model": cluster.provider.model, "prompt": "Hello."}}
    write(stranger, files)
    command = ["mobula", "run", write(head, files) / "plain.json", "--address"]
    attempts = {
        "does not answer": head.start(*command, f"{head.ip}:1"),
        "Write HOST:PORT": head.start(*command, head.ip),
        "token is missing or wrong": head.start(*command, cluster.address, RAY_AUTH_TOKEN="0" * 32),
        "none of its nodes": stranger.start(*command, cluster.address),
    }
    for cause, attempt in attempts.items():
        (line,) = finish(attempt, status=1).splitlines()
        assert "cannot be joined" in line and cause in line
