"""What a small model may do next.

Left free, it calls whatever tool it is shown, invents paths and names, and repeats itself. So each step offers only
the calls that the conversation gives it grounds for.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from mobula.runtime.history import Call, Message, Reply, ToolMessage, UserMessage
from mobula.runtime.tools.base import ToolSpec

_MOST_PATHS = 200
_LONGEST_PATH = 255
_MOST_WORDS_IN_A_PATH = 4
_LONGEST_REMINDER = 400
_PATH = re.compile(r"[^\W\d]/|/[^\W\d]|\w\w\.[A-Za-z]|\w\.[A-Za-z]\w|^\.[A-Za-z]")
_SPEAKS_OF_FILES = re.compile(r"\b(read|view|open|look|list|file|folder|director)", re.I)
_ROSTER = re.compile(r"^[-*] `?([^\n:(,`]*[^\s:(,`])", re.M)
_SENDER = re.compile(r"\A\W*(message|mail)?\W*from\W+[\w-]+", re.I)
_RELATIVE = {"type": "string", "pattern": "^[^/~]"}


class Choices(Struct):
    listed: list[ToolSpec]  # those once used stay, so that the prompt only grows and its start stays in the cache
    tools: list[ToolSpec]  # those that may be called, with their parameters narrowed
    cue: str  # said after the last message
    made: list[Call]  # the calls since the user last spoke


def essentials(tool: ToolSpec) -> ToolSpec:
    """A tool with one sentence of description and, if it is built in, without the parameters that it can spare."""
    properties, required = tool.parameters.get("properties", {}), tool.parameters.get("required")
    if required and tool.kind not in ("python", "mcp"):
        properties = {name: properties[name] for name in required}
    return replace(
        tool,
        description=tool.description.strip().partition(". ")[0].partition("\n")[0],
        parameters=tool.parameters | {"properties": properties},
    )


def choices(system: str, tools: Sequence[ToolSpec], history: Sequence[Message]) -> Choices:
    asked = [(at, message.text) for at, message in enumerate(history) if isinstance(message, UserMessage)] or [(0, "")]
    start, task = asked[-1]
    made, ever = _calls(history[start:]), _calls(history)
    read = {word for path in _values(made, "view", "path") for word in path.split()}
    mailed = _values(ever, "sessions_send", "session_id")
    offered, unread, unasked, own_files = [], [], [], []
    for tool in tools:
        properties = tool.parameters["properties"]
        if tool.name == "todo_block":
            if any(isinstance(message, ToolMessage) and message.failed for message in history):
                offered.append(tool)
        elif tool.name == "view":
            unread = _paths([task], read)
            own_files = [] if ever else _paths(system.splitlines()[:1], read)  # named where its role is described
            if paths := _paths([*(m.text for m in reversed(history) if not isinstance(m, Reply)), system], read):
                offered.append(_narrow(tool, "path", {"enum": paths}))
            elif not made and _SPEAKS_OF_FILES.search(task):
                offered.append(_narrow(tool, "path", _RELATIVE))
        elif tool.name == "sessions_send" and (
            roles := properties["session_id"].get("enum") or _ROSTER.findall(system)
        ):
            # One message to each teammate, or two small models thank each other until the mail runs out.
            roles = [role for role in roles if role not in mailed]
            request = _SENDER.sub("", task)
            unasked = [role for role in roles if _mentions(request, role)]
            if unasked or (roles and request == task):  # mail is answered by the closing text
                offered.append(_narrow(tool, "session_id", {"enum": unasked or roles}))
        elif tool.kind == "supervisor" and tool.name != "sessions_send":
            # These start or end work, so they wait to be named. In a system prompt, `task` is only a word.
            if _mentions(task, tool.name) or (tool.name != "task" and _mentions(system, tool.name)):
                offered.append(tool)
        elif tool.kind == "workspace" and "path" in properties:
            offered.append(_narrow(tool, "path", _RELATIVE))
        else:
            offered.append(tool)

    last = history[-1] if history else None
    if unread:
        cue = ""
    elif own_files:
        cue = f"First call view to read {min(own_files, key=len)}."
    elif unasked:
        cue = f"Call sessions_send to ask {unasked[0]} a question."
    elif isinstance(last, ToolMessage) and last.failed:
        cue = "Say what went wrong."
    elif made and made[-1].name == "sessions_send":
        cue = "Say in one short sentence whom you wrote to."
    elif made:
        cue = f"Using this result, answer in plain text: {task[:_LONGEST_REMINDER]}"
    elif mailed and _SENDER.match(task):
        cue = "Report in plain text what each teammate has told you."
    elif not offered and "\n\n" in task:  # after long material, it tends to copy that and forget the request
        cue = "Now do this, in your own words: " + task.partition("\n\n")[0][:_LONGEST_REMINDER]
    else:
        cue = ""
    shown = {tool.name for tool in offered} | {call.name for call in ever}
    return Choices([tool for tool in tools if tool.name in shown], offered, cue, made)


def _mentions(text: str, name: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text, re.I))


def _calls(history: Sequence[Message]) -> list[Call]:
    return [call for message in history if isinstance(message, Reply) for call in message.calls]


def _values(calls: list[Call], tool: str, parameter: str) -> list[str]:
    return [str(json.loads(call.arguments).get(parameter)) for call in calls if call.name == tool]


def _narrow(tool: ToolSpec, parameter: str, schema: dict[str, Any]) -> ToolSpec:
    properties = tool.parameters["properties"] | {parameter: schema}
    return replace(tool, parameters=tool.parameters | {"properties": properties})


def _paths(texts: list[str], read: set[str]) -> list[str]:
    """Whatever in the texts could be a path that is still unread. One with spaces is among the runs of words."""
    found: dict[str, None] = {}
    for line in "\n".join(texts).splitlines():
        words = [word.lstrip("\"'`([<*").rstrip("\"'`)]>*.,:;!?") for word in line.split()]
        for at, word in enumerate(words):
            if len(found) >= _MOST_PATHS:
                return list(found)
            if len(word) <= _LONGEST_PATH and word not in read and "://" not in word and _PATH.search(word):
                starts = range(max(0, at + 1 - _MOST_WORDS_IN_A_PATH), at + 1)
                found |= dict.fromkeys(" ".join(words[first : at + 1]) for first in starts)
    return list(found)
