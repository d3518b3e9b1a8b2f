"""Work across machines of which only the head has the workspace, while nodes, links and the head itself are lost."""

import asyncio
import json
import threading

from support.nodes import Machine, events, finish, nodes_of, write
from support.provider import call
from support.scripts import cast, echo, member, requests_of, role_of, steps, todo, wait_for

TODOS, MEMBERS = ["t0", "t1", "t2", "t3"], ["lead", "ann", "bob"]
FILES = {"list.txt": "".join(f"{name}\n.\n.\n" for name in TODOS), "old.txt": "old\n"}
PROGRAM = """
import json, sys
import mobula

job = json.loads(sys.argv[1])
with mobula.Session(model=job["model"], workspace="work", run_id="run") as session:
    team, fleet = session.team_create(**job["team"]), session.fleet.start(**job["fleet"])
    team, fleet = team.wait(), fleet.wait()
    print(json.dumps([team.output, fleet.status, [(todo.id, todo.status, todo.output) for todo in fleet.todos]]))
"""


def worker(name):
    """Appending shows an effect that is lost or repeated."""
    return steps(
        call("bash", command=f"echo first >> {name}.log"),
        call("edit", path="list.txt", old_str=name, new_str=f"{name} is done"),
        call("bash", command=f"echo second >> {name}.log; chmod +x {name}.log; cat {name}.log"),
        echo,
    )


def helper(name):
    return steps(
        call("bash", command=f"echo first >> {name}.log"),
        call("create", path=f"notes/{name}.txt", file_text=name),
        call("view", path=f"{name}.log"),
        lambda request: f"{name} wrote: {request.last}",
    )


def lead(request):
    if request.step == 0:
        return [call("sessions_send", session_id=name, content="Begin.") for name in MEMBERS[1:]]
    return " ".join(f"{name}={f'{name} wrote' in request.text}" for name in MEMBERS[1:])


SCRIPT = cast(
    lead=lead,
    last=steps(call("bash", command="cat t?.log > all.txt; rm old.txt; wc -l < all.txt"), echo),
    **{name: worker(name) for name in TODOS},
    **{name: helper(name) for name in MEMBERS[1:]},
)


def begin(machine, provider, **variables):
    todos = [todo(name, check=f"grep -q second {name}.log") for name in TODOS] + [todo("last", depends_on=TODOS)]
    job = {
        "model": provider.model,
        "team": {"name": "desk", "task": "Go.", "members": list(map(member, MEMBERS))},
        "fleet": {"todos": todos, "isolation": "worktree"},
    }
    write(machine, FILES)
    return machine.start("python", "-c", PROGRAM, json.dumps(job), **variables)


def files_of(machine):
    paths = filter(lambda path: path.is_file(), (machine.disk / "work").rglob("*"))
    return {str(path.relative_to(machine.disk)): (path.read_text(), path.stat().st_mode) for path in paths}


def held_at_step(step, script, released):
    async def hold(request):
        while request.step == step and role_of(request) != "lead" and not released.is_set():
            await asyncio.sleep(0.02)
        return script(request)

    return hold


def test_a_team_and_a_worktree_fleet_outlast_a_dead_node_and_a_cut_link(network, provider):
    provider.script, alone = SCRIPT, Machine(network, "alone")
    expected = json.loads(finish(begin(alone, provider)))
    assert expected[:2] == ["ann=True bob=True", "completed"]
    assert files_of(alone)["work/all.txt"][0] == "first\nsecond\n" * 4 and "work/old.txt" not in files_of(alone)

    head, killed, cut = (Machine(network, name) for name in ("head", "killed", "cut"))
    address = head.start_head("--num-cpus=0", "--include-dashboard=false")
    killed.join(address, num_cpus=1)
    cut.join(address, num_cpus=1)
    released, agents = threading.Event(), [*TODOS, *MEMBERS[1:]]
    provider.script, provider.requests = held_at_step(2, SCRIPT, released), []
    program = begin(head, provider, RAY_ADDRESS=address)
    wait_for(lambda: program.poll() is not None or all(len(requests_of(provider, name)) == 3 for name in agents))

    assert set(nodes_of(head, "run").values()) == {killed.node_id, cut.node_id}
    assert (head.disk / "work/notes/ann.txt").exists()  # a member's tools ran where the workspace is
    assert not [path for node in (killed, cut) for path in node.disk.rglob("ann.*")]
    mirrored = {path.stem: node.node_id for node in (killed, cut) for path in node.disk.rglob("t?.log")}
    assert mirrored == {name: nodes_of(head, "run")[name] for name in TODOS}  # and a worker's shell on its own node

    cut.cut()
    killed.kill()
    released.set()
    assert json.loads(finish(program)) == expected
    assert files_of(head) == files_of(alone)
    assert len(events(head, "run", "session.restarted")) >= len(agents)
    for name in agents:  # only the model call that was in flight is made again
        assert [request.step for request in requests_of(provider, name)] == [0, 1, 2, 2, 3]


def test_resume_goes_on_in_a_new_cluster_after_the_head_is_lost(network, provider):
    def cluster():
        head, node = Machine(network, "head"), Machine(network, f"node{len(network.machines)}")
        address = head.start_head("--num-cpus=0", "--include-dashboard=false")
        node.join(address, num_cpus=1)
        return head, node, address

    released = threading.Event()
    provider.script = held_at_step(2, cast(t0="Done early.", t1=worker("t1")), released)
    fleet = {"todos": [todo("t0"), todo("t1", depends_on=["t0"])], "isolation": "worktree"}
    head, node, address = cluster()
    path = write(head, FILES | {"job.json": {"model": provider.model, "fleet": fleet}}) / "job.json"
    program = head.start("mobula", "run", path, "--run-id", "run", "--address", address)
    wait_for(lambda: program.poll() is not None or len(requests_of(provider, "t1")) == 3)
    head.kill()
    node.kill()
    program.communicate()

    released.set()
    head, node, address = cluster()
    result = json.loads(head.check("mobula", "resume", "run", "--json", "--address", address))
    assert [todo["status"] for todo in result["todos"]] == ["done", "done"]
    assert (head.disk / "work/t1.log").read_text() == "first\nsecond\n"
    assert [(role_of(r), r.step) for r in provider.requests] == [("t0", 0), *(("t1", n) for n in (0, 1, 2, 2, 3))]
