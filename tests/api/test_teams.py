"""Teams, through the Python API on real Ray. What time does to them is tested on a virtual clock, in supervision/."""

import asyncio
import json
import os
import signal

import psutil
import pytest
from support.provider import call, error, hang
from support.scripts import cast, echo, member, of_type, requests_of, role_of, steps, wait_for

import mobula


def send(to, text):
    return call("sessions_send", session_id=to, content=text)


def test_the_lead_hands_out_work_and_gets_the_closing_texts(start, provider):
    lead = steps(send("writer", "Write it."), "Waiting.", lambda request: f"Final: {request.new}")
    session = start(cast(lead=lead, writer="The draft."))
    own = provider.model | {"name": "openai:other"}
    members = [member("lead"), mobula.Member(role="writer", description="Writes well.", model=own, tools=["view"])]
    team = session.team_create(name="desk", task="Publish.", members=members)
    result = team.wait()
    assert result.status == "running" and "Message from writer:\nThe draft." in result.output
    assert [(m.role, m.status) for m in result.members] == [("lead", "idle"), ("writer", "idle")]
    first, (writer,) = requests_of(provider, "lead")[0], requests_of(provider, "writer")
    assert first.prompt == "Publish." and "Writes well." in first.system
    assert writer.model == "other" and "team_disband" not in writer.tools and "create" not in writer.tools
    actors = [psutil.Process(event.data.pid).cmdline()[0] for event in of_type(session.events, "subagent.started")]
    assert sorted(name.split(".")[0].strip() for name in actors) == ["ray::Leader", "ray::Member"]

    team.message("More.", role="Writer")
    team.wait()
    assert requests_of(provider, "writer")[-1].last == "Message from the user:\nMore."
    assert len([event for event in of_type(session.events, "mail.sent") if event.data.sender == "s2"]) == 2
    status = team.status()
    assert (status.name, status.status, status.members[1].last_output) == ("desk", "running", "The draft.")
    assert team.disband().status == "disbanded"
    with pytest.raises(mobula.InputError, match="disbanded"):
        team.message("Too late.")


@pytest.mark.parametrize(
    ("members", "complaint"),
    [
        ([member("a")], "exactly one lead"),
        ([member("lead"), member("b", is_lead=True)], "exactly one lead"),
        ([member("lead"), member("LEAD")], "taken"),
        ([member("lead", classification_ceiling="CONFIDENTIAL")], "above the team's INTERNAL"),
        ([member("lead", agent_type="explorer")], "Did you mean 'explore'"),
    ],
)
def test_creation_is_checked(start, home, members, complaint):
    with pytest.raises(mobula.InputError, match=complaint):
        start().team_create(name="t", task="x", members=members, classification_ceiling="INTERNAL")
    assert not (home / "runs").exists()


def test_mail_arrives_once_in_order_and_between_steps(start, provider):
    async def a(request):
        while request.step == 0 and len(requests_of(provider, "b")) < 2:
            await asyncio.sleep(0.01)
        return call("glob", pattern=f"{request.step}") if request.step < 5 else "A is done."

    session = start(cast(a=a, b=steps([send("a", f"note {n}") for n in range(3)], "R")))
    members = [member("lead"), member("a", initial_task="Loop."), member("b", initial_task="Tell a.")]
    session.team_create(name="t", task="x", members=members).wait()
    second, last = requests_of(provider, "a")[1], requests_of(provider, "a")[-1]
    assert [m["content"] for m in second.messages[-3:]] == [f"Message from b:\nnote {n}" for n in range(3)]
    assert last.text.count("Message from b") == 3
    assert "Message from b:\nR" in requests_of(provider, "lead")[-1].text


def test_mail_to_an_unknown_or_failed_member_lists_who_can_be_reached(start, provider):
    def lead(request):
        if request.results:
            return json.dumps(request.results)
        sends = [send("nobody", "hi"), send("broken", "hi"), call("team_message", role="broken", message="hi")]
        return sends if "broken has failed" in request.new else "Waiting."

    members = [member("lead"), member("broken", initial_task="Go."), member("fine")]
    result = start(cast(lead=lead, broken=error(400))).team_create(name="t", task="x", members=members).wait()
    assert [m.status for m in result.members] == ["idle", "failed", "idle"]
    assert all("You can reach:" in text and "fine" in text and "Sent" not in text for text in json.loads(result.output))


def test_a_ring_of_messages_ends_at_max_messages(start, provider):
    after = {"lead": "b", "b": "c", "c": "lead"}
    session = start(
        lambda r: "Passed." if r.messages[-1]["role"] == "tool" else send(after[role_of(r)], "on"),
        limits={"max_messages": 20},
    )
    result = session.team_create(name="t", task="x", members=[member(role) for role in after]).wait()
    assert result.status == "failed" and "max_messages" in result.reason and len(provider.requests) < 60


def test_members_see_each_others_status_and_history(start):
    looks = [
        call("team_status"),
        call("sessions_list"),
        call("session_status", session_id="b"),
        call("sessions_history", session_id="b"),
    ]

    def lead(request):
        return json.dumps(request.results) if request.results else looks if "B said" in request.text else "Waiting."

    members = [member("lead"), member("b", initial_task="Speak.")]
    result = start(cast(lead=lead, b="B said")).team_create(name="t", task="x", members=members).wait()
    team, listed, one, history = json.loads(result.output)
    assert [(m["role"], m["last_output"]) for m in json.loads(team)["members"]][1] == ("b", "B said")
    assert [s["role"] for s in json.loads(listed)["sessions"]] == ["lead", "b"]
    assert json.loads(one)["taint"] == "PUBLIC" and history == "user: Speak.\n\nassistant: B said"


def test_the_leads_disband_completes_the_team_with_its_closing_text(start):
    members = [member("lead"), member("b", initial_task="Go.")]
    session = start(cast(lead=steps(call("team_disband"), "All done."), b=hang()))
    result = session.team_create(name="t", task="x", members=members).wait()
    assert (result.status, result.output) == ("completed", "All done.")
    assert {m.status for m in result.members} == {"completed"}


def test_a_model_creates_a_team_and_is_woken_by_its_report(start, provider):
    create = call("team_create", name="t", task="Research.", members=json.dumps([member("lead"), member("b")]))

    def root(request):
        if request.step == 0:
            return create
        if "disbanded" in request.last:
            return f"Heard: {request.text}"
        team_id = json.loads(request.results[0])["team_id"]
        return call("team_disband", team_id=team_id) if "The report" in request.text else "Waiting."

    result = start(cast(Root=root, lead="The report")).send("Root question")
    assert result.status == "completed" and "Message from lead:\nThe report" in result.output


def test_several_teams_run_at_once(start, provider):
    async def script(request):
        while len(provider.requests) < 2:
            await asyncio.sleep(0.01)
        return request.prompt

    session = start(script)
    teams = [session.team_create(name=name, task=name, members=[member("lead")]) for name in "ab"]
    assert [team.wait().output for team in teams] == ["a", "b"]
    session.close()
    assert [team.result().status for team in teams] == ["completed", "completed"]


def test_an_idle_team_completes_by_itself(start, provider):
    session = start()
    team = session.team_create(name="t", task="x", members=[member("lead"), member("b")], idle_timeout_seconds=0.2)
    wait_for(lambda: team.status().status == "completed")
    assert "b was idle for too long" in requests_of(provider, "lead")[-1].text


def test_the_monitor_replaces_an_actor_that_stops_answering(start, provider):
    session = start(echo)
    team = session.team_create(name="t", task="first", members=[member("lead")], monitor_interval_seconds=0.2)
    team.wait()
    os.kill(of_type(session.events, "subagent.started")[0].data.pid, signal.SIGSTOP)
    team.message("second")
    assert team.wait().output.endswith("second") and provider.requests[-1].prompt == "first"
    assert [event.data.reason for event in of_type(session.events, "session.restarted")] == [
        "its actor stopped answering"
    ]
