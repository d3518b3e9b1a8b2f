"""A fleet's leader, plan mode and questions, through the Python API on real Ray."""

import asyncio
import json

import pytest
from support.provider import call
from support.scripts import cast, echo, requests_of, role_of, steps, todo

PLAN = """
INSERT INTO todos (id, title, description) VALUES ('a', 'a', 'Do a.'), ('b', 'b', 'Do b.'), ('c', 'c', 'Do c.');
INSERT INTO todo_deps (todo_id, depends_on) VALUES ('c', 'a'), ('c', 'b');
"""
READY = """
SELECT t.id FROM todos t WHERE t.status = 'pending' AND NOT EXISTS (
    SELECT 1 FROM todo_deps d JOIN todos p ON d.depends_on = p.id WHERE d.todo_id = t.id AND p.status != 'done')
"""


def sql(query):
    return call("sql", query=query, description="a query")


def test_a_three_todo_plan_costs_three_leader_calls_at_most(start, provider):
    def leader(request):
        return request.new if "Nothing is left" in request.new else "Waiting." if request.step else sql(PLAN + READY)

    result = start(cast(leader=leader, a="A!", b="B!", c=echo)).fleet.start(prompt="Do it all.").wait()
    assert result.status == "completed" and [t.status for t in result.todos] == ["done"] * 3
    assert "A!" in result.todos[2].output and "B!" in result.output
    assert len(requests_of(provider, "leader")) <= 3
    assert requests_of(provider, "leader")[1].results[0].split()[:3] == ["id", "a", "b"]


def test_workers_start_while_the_leader_keeps_calling_tools(start, provider):
    async def leader(request):
        while request.step == 1 and not requests_of(provider, "c"):
            await asyncio.sleep(0.01)
        return [sql(PLAN), sql("SELECT 1"), "Done."][min(request.step, 2)]

    assert start(cast(leader=leader)).fleet.start(prompt="Go.").wait().status == "completed"


def test_the_leader_mends_a_blocked_todo_whose_worker_goes_on(start, provider):
    mend = sql("UPDATE todos SET status = 'pending', description = 'Use the key.' WHERE id = 'a'")

    def leader(request):
        return mend if "A todo is blocked" in request.new else "Verified."

    worker = steps(sql("UPDATE todos SET status = 'blocked' WHERE id = 'a'"), "It is locked.", echo)
    result = start(cast(leader=leader, a=worker)).fleet.start(prompt="Open it.", todos=[todo("a")]).wait()
    assert (result.status, result.output) == ("completed", "Verified.") and "Use the key." in result.todos[0].output
    assert "It is locked." in requests_of(provider, "leader")[0].text


@pytest.mark.parametrize(
    ("query", "complaint"),
    [
        (
            "INSERT INTO todos (id, title) VALUES ('x', 'x'), ('y', 'y');"
            "INSERT INTO todo_deps VALUES ('x', 'y'), ('y', 'x')",
            "cycle: ",
        ),
        ("INSERT INTO todos (id, title) VALUES ('x', 'x'); INSERT INTO todo_deps VALUES ('x', 'ghost')", "'ghost'"),
        ("INSERT INTO todos (id, title, status) VALUES ('x', 'x', 'done')", "Only the runtime"),
        ("INSERT INTO todos (id, title, agent_type) VALUES ('x', 'x', 'wizard')", "no agent type"),
        ("DELETE FROM todos", "cannot be deleted"),
    ],
)
def test_a_bad_plan_changes_nothing(start, query, complaint):
    result = start(cast(leader=steps(sql(query), echo))).fleet.start(prompt="Go.", todos=[todo("a")]).wait()
    assert complaint in result.output and [(t.id, t.status) for t in result.todos] == [("a", "done")]


def test_a_worker_changes_no_row_and_is_not_done_by_saying_so(start):
    tries = [
        sql("UPDATE todos SET status = 'done'"),
        sql("UPDATE todos SET status = 'done' WHERE id = 'a'"),
        sql("SELECT status FROM todos"),
    ]
    session = start(cast(a=steps(tries, lambda request: json.dumps(request.results))))
    a, _ = session.fleet.start(todos=[todo("a"), todo("b", depends_on=["a"])]).wait().todos
    others, own, statuses = json.loads(a.output)
    assert (
        "Nothing was changed" in others
        and "final answer" in own
        and statuses.split()[1:3] == ["in_progress", "pending"]
    )


def test_a_leader_with_no_todos_is_reminded_once(start, provider):
    result = start(steps("First.", "Just me.")).fleet.start(prompt="Easy.").wait()
    assert (result.status, result.output, result.todos, len(provider.requests)) == ("completed", "Just me.", [], 2)


def test_the_leaders_own_block_ends_the_fleet(start):
    result = start(lambda request: call("todo_block", reason="Impossible.")).fleet.start(prompt="Go.").wait()
    assert (result.status, result.reason) == ("blocked", "Impossible.")


def test_fleet_start_gives_the_model_the_fleets_result(start):
    script = cast(Root=steps(call("fleet_start", prompt="Split it."), echo), leader=steps(sql(PLAN), "Verified."))
    output = start(script).send("Root").output
    assert "is completed" in output and "Verified." in output and "3 done" in output


@pytest.mark.parametrize("action", ["exit_only", "interactive", "autopilot", "autopilot_fleet"])
def test_plan_mode_reads_only_until_it_is_left(start, provider, tmp_path, action):
    asked = []
    write = call("create", path="x", file_text="x")
    root = steps(write, call("exit_plan_mode", summary="The plan."), write, "Carried out.")
    session = start(
        cast(Root=root, leader=steps(sql(PLAN), "Verified.")),
        on_exit_plan_mode=lambda request: asked.append(request.summary) or {"approved": True, "selectedAction": action},
        on_user_input=lambda request: "yes",
    )
    result = session.send("Root", mode="plan")
    requests = requests_of(provider, "Root")
    assert asked == ["The plan."] and result.status == "completed" and result.refusals == 1
    assert {"view", "exit_plan_mode"} <= set(requests[0].tools) and not {"create", "bash", "task"} & set(
        requests[0].tools
    )
    assert (tmp_path / "x").exists() == (action != "exit_only")
    assert result.output == ("The plan." if action == "exit_only" else "Carried out.")
    assert ("ask_user" in requests[-1].tools) == (not action.startswith("autopilot"))
    assert ("c" in map(role_of, provider.requests)) == (action == "autopilot_fleet")


def test_a_rejected_plan_goes_back_with_the_feedback(start):
    session = start(
        steps(call("exit_plan_mode", summary="Plan."), lambda r: f"{r.last} {r.tools}"),
        on_exit_plan_mode=lambda request: "Too big.",
    )
    output = session.send("Root", mode="plan").output
    assert "Too big." in output and "'create'" not in output


def test_ask_user_reaches_the_callback(start):
    session = start(
        steps(call("ask_user", question="Which?", choices=["a", "b"]), echo), on_user_input=lambda q: q.choices[1]
    )
    assert session.send("Root").output == "The user answered: b"
