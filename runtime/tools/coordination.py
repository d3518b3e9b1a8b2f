"""The tools that the supervisor itself answers, as models see them."""

from typing import Any

from mobula.policies.levels import Level
from mobula.runtime.tools.base import ToolSpec, schema

PLAN_EXITS = ["exit_only", "interactive", "autopilot", "autopilot_fleet"]

_STRINGS = {"type": "array", "items": {"type": "string"}}
_LEVEL = f"string: one of {', '.join(Level)}"
_TEAM = "string: may be left out inside a team"
_SESSION = "string: a session id or, inside a team, a role"
_MEMBER = schema(
    "role", "description", role="string", description="string", is_lead="boolean: true for exactly one", model="string",
    classification_ceiling=_LEVEL, initial_task="string", agent_type="string", tools=_STRINGS,
)  # fmt: skip


def _one_of(*values: str) -> dict[str, Any]:
    return {"type": "string", "enum": list(values)}


def _tool(name: str, description: str, parameters: dict[str, Any], read_only: bool = False) -> ToolSpec:
    return ToolSpec(name, description, parameters, "supervisor", read_only)


COORDINATION_TOOLS = [
    _tool(
        "task",
        "Give a task to a sub-agent, which sees nothing but the prompt. Several calls in one reply run together.",
        schema(
            "prompt", name="string: a short name", prompt="string", agent_type="string", description="string",
            mode=_one_of("sync", "background"), model="string", tools=_STRINGS, classification_ceiling=_LEVEL,
        ),
    ),
    _tool(
        "subagent",
        "Run a sub-agent and wait for its answer.",
        schema("task", task="string", tools="string: comma-separated; by default view, grep, glob and bash"),
    ),
    _tool("sessions_spawn", "Start a sub-agent in the background.", schema("task", task="string")),
    _tool(
        "read_agent",
        "Read a sub-agent's status and replies.",
        schema("agent_id", agent_id="string", wait="boolean", timeout="number: seconds", since_turn="integer"),
        read_only=True,
    ),
    _tool(
        "write_agent",
        "Send a message to sub-agents. One that is idle wakes up.",
        schema(
            "message", message="string", agent_id="string", agent_ids=_STRINGS, scope=_one_of("siblings", "children")
        ),
    ),
    _tool(
        "list_agents",
        "List sub-agents.",
        schema(include_completed="boolean", scope=_one_of("siblings", "children", "all")),
        read_only=True,
    ),
    _tool(
        "fleet_start",
        "Have a leader split work into todos for parallel workers, and wait for the result.",
        schema(prompt="string: the whole job; by default, your own task"),
    ),
    _tool(
        "sql",
        "Run SQLite on todos(id, title, description, status, agent_type, files, output, reason) "
        "and todo_deps(todo_id, depends_on).",
        schema("query", query="string", description="string"),
    ),
    _tool("todo_block", "Give up, because the work cannot be done.", schema("reason", reason="string")),
    _tool(
        "team_create",
        "Start a team of agents that talk to each other. Its lead's report comes to you as a message.",
        schema(
            "name", "task", "members", name="string", task="string", members={"type": "array", "items": _MEMBER},
            idle_timeout_seconds="number", max_lifetime_seconds="number", classification_ceiling=_LEVEL,
        ),
    ),
    _tool("team_status", "Show a team's members and their latest output.", schema(team_id=_TEAM), read_only=True),
    _tool(
        "team_message",
        "Send a message to a team's member.",
        schema("message", team_id=_TEAM, role="string: by default the lead", message="string"),
    ),
    _tool("team_disband", "End a team.", schema(team_id=_TEAM, reason="string")),
    _tool(
        "sessions_send",
        "Send a message to a teammate. Any reply comes later, as a message.",
        schema("session_id", "content", session_id=_SESSION, content="string"),
    ),
    _tool("sessions_list", "List the sessions that you can reach.", schema(), read_only=True),
    _tool("sessions_history", "Read a session's messages.", schema("session_id", session_id=_SESSION), read_only=True),
    _tool("session_status", "Show a session's status.", schema("session_id", session_id=_SESSION), read_only=True),
    _tool(
        "open_sealed",
        "Read the text behind a sealed: reference. It raises your level to the text's.",
        schema("ref", ref="string", start_index="integer"),
        read_only=True,
    ),
    _tool(
        "request_declassify",
        "Ask a person to lower the level of one exact text, so that you can pass it on.",
        schema("text", "to", "reason", text="string", to=f"{_LEVEL}, or a teammate's role", reason="string"),
    ),
    _tool("skill", "Load a skill's instructions.", schema("skill", skill="string"), read_only=True),
    _tool(
        "ask_user",
        "Ask the user a question.",
        schema("question", question="string", choices=_STRINGS, allow_freeform="boolean"),
    ),
    _tool(
        "exit_plan_mode",
        "Present your plan to the user for approval.",
        schema(
            summary="string: the whole plan", actions={"type": "array", "items": _one_of(*PLAN_EXITS)},
            recommendedAction=_one_of(*PLAN_EXITS),
        ),
    ),
]  # fmt: skip
