"""Plans that change while they run, and loops that must end."""

import asyncio

import pytest
from support.provider import call, hang
from support.scripts import cast, echo, requests_of, steps, todo
from support.simulation import Simulation, simulate

from mobula import InputError, Todo
from mobula.runtime import protocol as p
from mobula.runtime.first import keep_first_request
from mobula.runtime.owner.remote import tell
from mobula.runtime.views.result import read_result

BLOCK = call("todo_block", reason="stuck")


def sql(query):
    return call("sql", query=query)


@simulate
async def test_a_todo_that_cannot_start_does_not_strand_those_behind_it(tmp_path):
    for name in ("a.txt", "b.txt", "c.txt"):
        (tmp_path / name).touch()
    async with Simulation(tmp_path, cast(), policy={"paths": {"b.txt": "RESTRICTED"}}) as run:
        result = await run.run(fleet={"todos": [todo("t", for_each="*.txt", files=["report.md"])]})
        assert [t.status for t in result.todos] == ["done", "blocked", "done"]


@simulate
async def test_retry_replaces_the_text_of_a_todo_in_flight_and_refuses_a_cycle(tmp_path):
    async with Simulation(tmp_path, cast(a=hang(), mended="found")) as run:
        await run.start(fleet={"todos": [todo("a"), todo("z", depends_on=["a"])]})
        await asyncio.sleep(1)
        with pytest.raises(InputError, match="cycle"):
            await run.tell(p.Retry(run.work, [Todo("a", "a", depends_on=["z"])], {}))
        await run.tell(p.Retry(run.work, [Todo("a", "mended")], {}))
        assert [t.output for t in (await run.wait()).todos] == ["found", "ok"]


@simulate
async def test_a_leader_cannot_reopen_a_todo_for_ever(tmp_path):
    def leader(request):
        return sql("UPDATE todos SET status = 'pending'") if "A todo is blocked" in request.new else "Tried."

    async with Simulation(tmp_path, cast(leader=leader, a=BLOCK)) as run:
        assert (await run.run(fleet={"prompt": "Go.", "todos": [todo("a")]})).status == "blocked"
        assert len(requests_of(run, "a")) == 6


@simulate
async def test_sub_agents_cannot_write_to_each_other_for_ever(tmp_path):
    def sibling(request):
        return (
            "Passed." if request.messages[-1]["role"] == "tool" else call("write_agent", scope="siblings", message="on")
        )

    root = steps([call("task", prompt="kid", mode="background")] * 2, "Waiting.")
    async with Simulation(tmp_path, cast(Root=root, kid=sibling), limits={"max_messages": 20}) as run:
        result = await run.run(prompt="Root")
        assert result.status == "completed" and result.refusals


@pytest.mark.parametrize("agent_type", ["explore", "general-purpose"])
@simulate
async def test_a_reopened_todo_gets_its_new_dependencies_and_agent_type(tmp_path, agent_type):
    mend = sql(f"""
        INSERT INTO todos (id, title) VALUES ('fix', 'fix'); INSERT INTO todo_deps VALUES ('a', 'fix');
        UPDATE todos SET status = 'pending', agent_type = '{agent_type}' WHERE id = 'a'
    """)
    script = cast(leader=steps(mend, "ok"), fix="FIXED", a=lambda request: "ok" if "FIXED" in request.new else BLOCK)
    async with Simulation(tmp_path, script) as run:
        result = await run.run(fleet={"prompt": "Go.", "todos": [todo("a", agent_type="explore")]})
        last = requests_of(run, "a")[-1]
        assert result.status == "completed"
        assert ("create" in last.tools, last.step) == ((False, 1) if agent_type == "explore" else (True, 0))


@pytest.mark.parametrize(
    ("query", "told"),
    [
        ("UPDATE todos SET status = 'blocked' WHERE id = 'a'", "Only a pending todo"),
        ("INSERT INTO todos (id, title, status) VALUES ('x', 'x', 'blocked')", "Only a pending todo"),
        ("UPDATE todos SET status = 'pending' WHERE id = 'a'", "reopen them if need be: b."),
    ],
)
@simulate
async def test_a_leader_is_told_what_its_write_really_does(tmp_path, query, told):
    async with Simulation(tmp_path, cast(leader=steps(sql(query), "ok"))) as run:
        await run.run(fleet={"prompt": "Go.", "todos": [todo("a"), todo("b", depends_on=["a"])]})
        assert told in requests_of(run, "leader")[1].results[0]


@simulate
async def test_a_worker_can_take_back_its_request_to_block(tmp_path):
    script = steps(*(sql(f"UPDATE todos SET status = '{status}'") for status in ("blocked", "done")), "All done.")
    async with Simulation(tmp_path, script) as run:
        assert (await run.run(fleet={"todos": [todo("a")]})).status == "completed"


@simulate
async def test_a_number_too_large_to_send_is_a_tool_error(tmp_path):
    async with Simulation(tmp_path, steps(call("view", path="a", view_range=[1, 10**30]), echo)) as run:
        assert (await run.run(prompt="Go")).output == "view_range is too large a number."


@simulate
async def test_the_turn_after_a_cancelled_one_is_told_so(tmp_path):
    async with Simulation(tmp_path, lambda request: request.text if "Hello" in request.last else hang()) as run:
        await run.start(prompt="Delete it all.")
        await run.tell(p.End("cancelled"))
        assert "cancelled the request above" in (await run.run(prompt="Hello")).output


@simulate
async def test_a_run_that_never_had_a_supervisor_can_be_cancelled(tmp_path):
    run = Simulation(tmp_path, echo)
    run.folder.create().close()
    keep_first_request(run.folder, run.setup.settings, p.Start("work", {}, prompt="Go"))
    with pytest.raises(InputError, match="nothing in it is waiting"):
        await tell(run.folder, p.Answer(None, True))
    await tell(run.folder, p.End("cancelled"))
    assert read_result(run.folder).status == "cancelled"
