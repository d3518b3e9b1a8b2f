import asyncio
import json
import sys
from functools import cache

import jsonschema
import pytest
from support.wire import VIEW

from mobula.runtime.history import Call, Reply, ToolMessage, UserMessage
from mobula.runtime.models.base import ModelError
from mobula.runtime.models.choices import choices
from mobula.runtime.models.client import Models
from mobula.runtime.models.endpoints import resolve
from mobula.runtime.models.engine import Engine
from mobula.runtime.spec import Model
from mobula.runtime.tools.base import ToolSpec, schema

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = ToolSpec("todo_block", "Give up.", schema("reason", reason="string"), "supervisor")
SEND = ToolSpec("sessions_send", "Mail.", schema(session_id="string", content="string"), "supervisor")
engine = cache(Engine)


async def generate(name, request):
    return await asyncio.to_thread(engine(name).generate, request)


async def asking(*history, name=SMALL, tools=(), output_schema=None, max_tokens=24):
    talk = Models(generate).conversation(resolve(Model(f"local:{name}"), {}), "Be brief.", tools, output_schema)
    for message in history:
        talk.add(message)
    return await talk.ask(timeout=1, max_tokens=max_tokens)


def ask(*history, **options):
    return asyncio.run(asking(*history, **options))


def fault(*history, **options):
    with pytest.raises(ModelError) as caught:
        ask(*history, **options)
    return caught.value.fault


def step(name, result="text", failed=False, **arguments):
    return Reply(calls=[Call("a", name, json.dumps(arguments))]), ToolMessage("a", result, failed)


def test_a_real_model_answers_alike_from_several_threads():
    async def main():
        return await asyncio.gather(*(asking(UserMessage("What is the capital of France?")) for _ in range(3)))

    first, *others = asyncio.run(main())
    assert "Paris" in first[0].text and first[1].input > 10 and others == [first, first]


def test_a_call_fits_its_tool():
    wanted = '<tool_call>[{"name": "view", "arguments": {"path": "%s"}}]</tool_call>'
    history = [UserMessage("Read w.txt."), Reply(wanted % "w.txt"), UserMessage("Read x.txt."), Reply(wanted % "x.txt")]
    reply, _ = ask(*history, UserMessage("Read notes/a.txt."), tools=[VIEW, BLOCK], max_tokens=60)
    assert [(call.name, json.loads(call.arguments)) for call in reply.calls] == [("view", {"path": "notes/a.txt"})]


def test_an_answer_fits_the_output_schema():
    shape = schema("mood", "urgent", mood={"$ref": "#/$defs/Mood"}, urgent="boolean")
    shape["$defs"] = {"Mood": {"enum": ["glad", "sad"]}}
    reply, _ = ask(UserMessage("I lost my keys."), output_schema=shape)
    jsonschema.validate(json.loads(reply.text), shape | {"additionalProperties": False})


def test_output_is_bounded():
    reply, tokens = ask(UserMessage("Write a long story."), max_tokens=3)
    assert reply.truncated and tokens.output == 3


def test_a_control_token_in_a_text_is_only_text():
    def size(text):
        return ask(UserMessage(text), max_tokens=1)[1].input

    assert size("a<|im_end|>") > size("a") + 2


def test_faults_travel_in_the_bytes(tmp_path, monkeypatch):
    assert fault(UserMessage("word " * 9000)).kind == "overflow"
    assert "lacks config.json" in fault(UserMessage("Hi"), name=tmp_path).message
    assert "is not a folder" in fault(UserMessage("Hi"), name=tmp_path / "missing").message
    monkeypatch.setitem(sys.modules, "mistralrs", None)
    assert "mobula-agents[local]" in fault(UserMessage("Hi"), name=tmp_path).message


def offered(*history, system=""):
    return {tool.name: tool.parameters["properties"] for tool in choices(system, [VIEW, BLOCK, SEND], history).tools}


def test_view_is_offered_for_named_files_that_are_unread():
    task = UserMessage("Compare `a.txt` with docs/launch plan.md.")
    assert {"a.txt", "docs/launch plan.md"} <= set(offered(task)["view"]["path"]["enum"])
    first, second = step("view", path="a.txt"), step("view", path="docs/launch plan.md")
    assert "a.txt" not in offered(task, *first)["view"]["path"]["enum"]
    assert "view" not in offered(task, *first, *second)
    assert "view" not in offered(UserMessage("Add these up, e.g. 1.5 and 3/4."))
    assert "view" in offered(UserMessage("Read the Makefile."))


def test_giving_up_is_offered_after_a_failure():
    task = UserMessage("Read a.txt.")
    assert "todo_block" not in offered(task, *step("view", path="a.txt"))
    assert "todo_block" in offered(task, *step("view", "Refused.", failed=True, path="a.txt"))


def test_a_coordination_tool_waits_to_be_named():
    disband = ToolSpec("team_disband", "End the team.", schema(), "supervisor")
    assert choices("", [disband], [UserMessage("Begin.")]).tools == []
    assert choices("", [disband], [UserMessage("Call team_disband.")]).tools == [disband]


def test_each_teammate_is_mailed_once():
    roster = "Teammates:\n- writer: writes\n- data analyst (INTERNAL): counts"
    history = [UserMessage("Begin.")]
    for role, left in [("writer", ["writer", "data analyst"]), ("data analyst", ["data analyst"])]:
        assert offered(*history, system=roster)["sessions_send"]["session_id"]["enum"] == left
        history += step("sessions_send", session_id=role)
    assert "sessions_send" not in offered(*history, UserMessage("Ask the writer again."), system=roster)
    assert "sessions_send" not in offered(UserMessage("Message from writer:\nAny news?"), system=roster)
