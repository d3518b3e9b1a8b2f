"""The types that agent files, skills and hooks share with the rest of the runtime."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from mobula.policies.levels import Level
from mobula.runtime.plugins.names import mcp_tool_name

HookEvent = Literal[
    "preToolUse",
    "postToolUse",
    "postToolUseFailure",
    "subagentStart",
    "subagentStop",
    "agentStop",
    "sessionStart",
    "sessionEnd",
    "userPromptSubmitted",
]


class Skill(Struct, omit_defaults=True):
    """Instructions that a session loads by name. `classification` covers the other three fields."""

    name: str
    description: str
    text: str
    classification: Level = Level.PUBLIC


class HookCall(Struct, omit_defaults=True):
    """Something that hooks are asked about. For `postToolUseFailure`, `tool_result` is the error."""

    event: HookEvent
    session_id: str
    tool_name: str | None = None
    tool_args: dict[str, Any] | None = None
    tool_result: str | None = None
    agent_name: str | None = None
    agent_display_name: str | None = None
    agent_description: str | None = None
    agent_id: str | None = None
    response: str | None = None
    prompt: str | None = None
    source: str | None = None
    reason: str | None = None


class HookAnswer(Struct, omit_defaults=True):
    """What all the hooks of one event said together. The default is no opinion."""

    decision: Literal["allow", "deny", "ask", "block"] | None = None
    reason: str = ""
    arguments: dict[str, Any] | None = None  # replace the tool's
    text: str | None = None  # replaces the result, response or prompt
    context: str = ""  # is added to what the model reads


def grants(patterns: Sequence[str], tool_name: str) -> bool:
    """Whether a list of tools grants one.

    An entry is a name, `*`, or an MCP server's `server/tool` or `server/*`. With `!` before it, it withholds.
    """
    matching = [pattern for pattern in patterns if _matches(pattern.removeprefix("!"), tool_name)]
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)


def _matches(pattern: str, tool_name: str) -> bool:
    server, slash, tool = pattern.rpartition("/")
    if not slash:
        return pattern in ("*", tool_name)
    if tool == "*":
        return tool_name.lower().startswith(mcp_tool_name(server, "").lower())
    return tool_name.lower() == mcp_tool_name(server, tool).lower()
