"""Sub-agents and the root conversation, through the Python API on real Ray."""

import asyncio
import json

from support.provider import call, error, hang
from support.scripts import cast, echo, member, of_type, requests_of, steps, todo, wait_for

import mobula


def task(prompt, **more):
    return call("task", name=prompt, prompt=prompt, **{"agent_type": "general-purpose"} | more)


def test_a_child_starts_fresh_with_its_parents_taint(start, provider, tmp_path):
    (tmp_path / "a").write_text("text")
    session = start(cast(Root=steps(call("view", path="a"), task("child", agent_type="explore"), echo), child="Found."))
    assert session.send("Root job").output == "Found."
    (request,) = requests_of(provider, "child")
    assert len(request.messages) == 1 and "view" in request.tools and "create" not in request.tools
    mine = [event for event in session.events if event.type.startswith("subagent.")]
    assert [event.type[9:] for event in mine] == ["selected", "started", "completed", "deselected"]
    selected, started, completed, _ = mine
    assert selected.data.agent_name == "explore" and "view" in selected.data.tools
    assert (started.data.agent_display_name, started.data.model) == ("child", "openai:scripted")
    assert (
        started.data.tool_call_id == completed.data.tool_call_id == provider.requests[-1].messages[-1]["tool_call_id"]
    )
    assert (completed.data.total_tokens, completed.data.cancelled, completed.classification) == (110, False, "INTERNAL")


def test_sync_tasks_of_one_reply_run_together_and_failures_are_errors(start, provider):
    async def child(request):
        while len(provider.requests) < 4:
            await asyncio.sleep(0.01)
        return request.prompt

    root = steps([task("a"), call("subagent", task="b"), task("bad")], lambda request: json.dumps(request.results))
    a, b, bad = json.loads(start(cast(Root=root, a=child, b=child, bad=error(400, "broken"))).send("Root").output)
    assert (a, b) == ("a", "b") and "has failed" in bad and "broken" in bad
    assert set(requests_of(provider, "b")[0].tools) <= {"view", "grep", "glob", "bash"}


def test_a_background_child_wakes_its_parent_and_can_be_written_to(start, provider):
    async def slow(request):
        while len(requests_of(provider, "Root")) < 2:
            await asyncio.sleep(0.01)
        return f"answer {request.step}"

    root = steps(
        task("kid", mode="background"),
        "Waiting.",
        call("write_agent", agent_id="kid", message="Again."),
        [call("read_agent", agent_id="kid", wait=True, since_turn=1), call("list_agents")],
        lambda request: request.text,
    )
    output = start(cast(Root=root, kid=slow)).send("Root").output
    assert "Your background agent kid has completed:\nanswer 0" in output
    assert "[turn 1]\nanswer 1" in output and "[turn 0]" not in output and "status: idle" in output
    assert requests_of(provider, "kid")[1].last == "Message from root:\nAgain."


def test_repeated_names_are_made_distinct(start):
    root = steps(
        [task("writer", mode="background")] * 3 + [call("sessions_spawn", task="writer")],
        lambda r: json.dumps(r.results),
    )
    results = json.loads(start(cast(Root=root)).send("Root").output)
    assert [json.loads(result)["agent_id"] for result in results] == ["writer", "writer-2", "writer-3", "agent"]


def test_limits_on_depth_and_number_end_a_runaway(start):
    session = start(steps([task("x"), task("y")], echo), limits={"max_depth": 2, "max_subagents": 5})
    result = session.send("Root")
    assert result.status == "completed" and len(of_type(session.events, "subagent.started")) == 5
    assert "max_depth" in result.output and "max_subagents" in result.output


def test_a_child_and_grandchild_get_no_more_than_their_parent(start, provider, tmp_path):
    def script(request):
        if request.step:
            return "ok"
        write = call("create", path=request.prompt, file_text="x")
        higher = task("high", classification_ceiling="CONFIDENTIAL")
        return [write, higher, task(request.prompt + "x", tools=["create", "task"])][
            : 3 if len(request.prompt) < 3 else 2
        ]

    result = start(script).fleet.start(todos=[todo("a", tools=["task"], classification_ceiling="INTERNAL")]).wait()
    assert not list(tmp_path.iterdir()) and result.refusals == 6
    assert not any("create" in request.tools for request in provider.requests)


def test_a_model_picks_only_from_the_jobs_models(start):
    output = start(steps(task("a", model="openai:costly"), echo)).send("Root").output
    assert "not one of this job's models" in output


def test_stopping_a_parent_stops_its_children(start, provider):
    session = start(cast(a=steps(task("kid", mode="background"), "I am done."), kid=hang()))
    fleet = session.fleet.start(todos=[todo("a")])
    wait_for(lambda: len(provider.requests) == 3)
    assert fleet.result().todos[0].status == "in_progress"
    fleet.cancel()
    fleet.wait()
    assert [event.data.cancelled for event in of_type(session.events, "subagent.completed")] == [True, True]


def test_send_continues_with_the_results_of_earlier_work(start, provider):
    session = start(cast(a="FLEET-RESULT", lead="TEAM-RESULT", Look="TASK-RESULT"))
    session.send("First")
    session.fleet.start(todos=[todo("a")]).wait()
    session.team_create(name="t", task="x", members=[member("lead")]).wait()
    assert session.task("Look around", agent_type="explore").output == "TASK-RESULT"
    session.send("Second")
    session.send("Third")
    text = provider.requests[-1].text
    assert [text.count(word) for word in ("First", "FLEET-RESULT", "TEAM-RESULT", "TASK-RESULT", "Second")] == [1] * 5


def test_agent_types_come_from_python_plugins_and_the_workspace(start, provider, tmp_path, tmp_path_factory):
    plugin = tmp_path_factory.mktemp("kit")
    (plugin / "agents").mkdir()
    (plugin / "agents/porter.md").write_text(
        "---\ndescription: Ports.\ntools: Read\nmodel: opus\n---\nYou port packages."
    )
    (tmp_path / ".claude/agents").mkdir(parents=True)
    (tmp_path / ".claude/agents/local.md").write_text("---\ndescription: Local.\n---\nYou are local.")
    (tmp_path / "AGENTS.md").write_text("House rules.")
    leader = steps(
        call(
            "sql",
            query="INSERT INTO todos (id, title, agent_type) VALUES ('p', 'one', 'porter'), ('l', 'two', 'local')",
        ),
        [task("three", agent_type="porter"), task("four", agent_type="mine")],
        "ok",
    )
    session = start(cast(leader=leader), plugin_dirs=[plugin], agents=[mobula.Agent(id="mine", prompt="You are mine.")])
    assert session.fleet.start(prompt='Use task(agent_type="porter") for each package.').wait().status == "completed"
    one, two, three, four = (requests_of(provider, name)[0] for name in ("one", "two", "three", "four"))
    assert "You port packages." in one.system and three.tools == ["view"] and three.model == "scripted"
    assert "You are mine." in four.system and "You are local." in two.system
    assert "House rules." in two.system and "House rules." not in one.system  # only `two` starts at INTERNAL
    assert "- porter: Ports." in provider.requests[0].system and "Local." not in provider.requests[0].system
