"""What a hook is given and what its output means, for Copilot's hooks and for Claude Code's."""

import os
import re
import time
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from mobula.runtime.plugins.base import HookAnswer, HookCall
from mobula.runtime.plugins.files import fold, folded
from mobula.runtime.plugins.hookfile import HookCommand

STOPS = ("agentStop", "subagentStop")

_CLAUDE_EVENTS = {"agentStop": "Stop", "userPromptSubmitted": "UserPromptSubmit"}
_CLAUDE_TOOLS = {
    "bash": "Bash",
    "view": "Read",
    "create": "Write",
    "edit": "Edit",
    "grep": "Grep",
    "glob": "Glob",
    "web_fetch": "WebFetch",
    "ask_user": "AskUserQuestion",
    "skill": "Skill",
    "task": "Agent",
    "subagent": "Agent",
    "sessions_spawn": "Agent",
}
_CLAUDE_ARGUMENTS = {
    "view": {"path": "file_path"},
    "create": {"path": "file_path", "file_text": "content"},
    "edit": {"path": "file_path", "old_str": "old_string", "new_str": "new_string"},
    "grep": {"paths": "path"},
    "glob": {"paths": "path"},
    "task": {"agent_type": "subagent_type"},
    "subagent": {"task": "prompt"},
    "sessions_spawn": {"task": "prompt"},
}


def applies(command: HookCommand, call: HookCall) -> bool:
    if call.tool_name is not None:
        names = _tool_names(call.tool_name)
        if command.condition and not _holds(command.condition, names, call.tool_args or {}):
            return False
    elif call.event in ("subagentStart", "subagentStop"):
        names = [call.agent_name or "", (call.agent_name or "").rpartition(":")[2]]
    elif call.event == "sessionStart":
        names = ["resume"] if call.source == "resume" else ["startup", "new"]
    else:
        return True
    return command.matcher is None or any(re.fullmatch(command.matcher, name, re.IGNORECASE) for name in names)


def _tool_names(name: str) -> list[str]:
    """Every name of one act, so that a model cannot step round a hook by choosing another."""
    claude = _claude_tool(name)
    return [name, claude, "task"] if claude == "Agent" else [name, claude]


def _claude_tool(name: str) -> str:
    server, dash, tool = name.partition("-")
    return f"mcp__{server}__{tool}" if dash else _CLAUDE_TOOLS.get(name, name)


def _holds(condition: str, names: list[str], arguments: dict[str, Any]) -> bool:
    """The pattern may match anywhere in any argument: a hook that runs needlessly beats one that is missed."""
    tool, _, pattern = condition.removesuffix(")").partition("(")
    pattern = pattern.removesuffix(":*").removesuffix(" *").lstrip("./")
    return tool in names and (not pattern or any(fnmatchcase(str(v), f"*{pattern}*") for v in arguments.values()))


def copilot_input(call: HookCall, workspace: str, blocked_before: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "sessionId": call.session_id,
        "timestamp": int(time.time() * 1000),
        "cwd": workspace,
        "toolName": call.tool_name,
        "toolArgs": call.tool_args,
        "agentId": call.agent_id,
        "agentName": call.agent_name,
        "agentType": call.agent_name,
        "agentDisplayName": call.agent_display_name,
        "agentDescription": call.agent_description,
        "response": call.response,
        "initialPrompt" if call.event == "sessionStart" else "prompt": call.prompt,
        "source": call.source,
        "reason": call.reason,
    }
    if call.event == "postToolUse":
        fields["toolResult"] = {"resultType": "success", "textResultForLlm": call.tool_result or ""}
    if call.event == "postToolUseFailure":
        fields["error"] = call.tool_result or call.reason or ""
    if call.event in STOPS:
        fields |= {"stopReason": "end_turn", "stop_hook_active": blocked_before}
    if call.event in (*STOPS, "subagentStart"):
        fields["transcriptPath"] = ""  # histories are in the journal
    return {key: value for key, value in fields.items() if value is not None}


def claude_input(call: HookCall, workspace: str, blocked_before: bool) -> dict[str, Any]:
    fields = _snake_case(copilot_input(call, workspace, blocked_before))
    fields |= {
        "hook_event_name": _CLAUDE_EVENTS.get(call.event, call.event[0].upper() + call.event[1:]),
        "timestamp": datetime.now(UTC).isoformat(),
        "transcript_path": "",
    }
    if call.tool_name is not None:
        fields.pop("tool_args", None)
        fields |= {"tool_name": _claude_tool(call.tool_name), "tool_input": _claude_arguments(call, workspace)}
    if "tool_result" in fields:
        fields |= {"tool_result": _snake_case(fields["tool_result"]), "tool_response": call.tool_result or ""}
    if call.response is not None:
        fields["last_assistant_message"] = call.response
    return fields


def _snake_case(fields: dict[str, Any]) -> dict[str, Any]:
    return {re.sub(r"(?=[A-Z])", "_", key).lower(): value for key, value in fields.items()}


def _claude_arguments(call: HookCall, workspace: str) -> dict[str, Any]:
    given, names = call.tool_args or {}, _CLAUDE_ARGUMENTS.get(call.tool_name or "", {})
    # Ours come last: a stray `file_path` must not hide the `path` that the tool will use.
    arguments = {key: value for key, value in given.items() if key not in names}
    arguments |= {theirs: given[ours] for ours, theirs in names.items() if ours in given}
    if "path" in names and isinstance(given.get("path"), str):
        arguments["file_path"] = os.path.normpath(os.path.join(workspace, given["path"]))
    return arguments


def our_arguments(call: HookCall, changed: dict[str, Any], workspace: str) -> dict[str, Any]:
    """The arguments that a Claude Code hook gave back, as our tool takes them."""
    names = {theirs: ours for ours, theirs in _CLAUDE_ARGUMENTS.get(call.tool_name or "", {}).items()}
    arguments = {names.get(key, key): value for key, value in changed.items()}
    if "file_path" in names and isinstance(arguments.get("path"), str):
        arguments["path"] = arguments["path"].removeprefix(os.path.join(workspace, ""))
    return arguments


class _Output(msgspec.Struct):
    """Under folded keys. A value of the wrong type is a failure of the hook."""

    permissiondecision: str = ""
    permissiondecisionreason: str = ""
    decision: str = ""
    reason: str = ""
    stopreason: str = ""
    goes_on: bool = msgspec.field(default=True, name="continue")
    additionalcontext: str = ""
    modifiedargs: dict[str, Any] | None = None
    updatedinput: dict[str, Any] | None = None
    modifiedresult: str | dict[str, Any] | None = None
    modifiedresponse: str | None = None
    modifiedprompt: str | None = None


_PERMISSIONS: dict[str, Any] = {"": None, "approve": "allow", "block": "deny"}
_PERMISSIONS |= {word: word for word in ("allow", "deny", "ask")}


def read_output(event: str, output: dict[str, Any]) -> HookAnswer:
    """Raises ValueError for output that is meant as an answer and is not one."""
    fields = folded(output)
    try:
        fields |= folded(msgspec.convert(fields.get("hookspecificoutput", {}), dict[str, Any]))
        said = msgspec.convert(fields, _Output)
        if isinstance(said.modifiedresult, dict):
            said.modifiedresult = msgspec.convert(folded(said.modifiedresult).get("textresultforllm"), str)
    except msgspec.ValidationError as error:
        raise ValueError(f"its answer is malformed: {error}") from None
    answer = HookAnswer(context=said.additionalcontext)
    blocks = fold(said.decision) == "block"
    if event == "preToolUse":
        word = fold(said.permissiondecision or said.decision) if said.goes_on else "deny"
        if word not in _PERMISSIONS:
            raise ValueError(f"its decision {word!r} is none of allow, deny and ask")
        answer.decision = _PERMISSIONS[word]
        answer.reason = said.permissiondecisionreason or said.reason or said.stopreason
        answer.arguments = said.updatedinput if said.modifiedargs is None else said.modifiedargs
    elif event in (*STOPS, "userPromptSubmitted"):
        if blocks:
            answer.decision, answer.reason = "block", said.reason
        else:
            answer.text = said.modifiedresponse if event in STOPS else said.modifiedprompt
    elif event in ("postToolUse", "postToolUseFailure"):
        if event == "postToolUse" and isinstance(said.modifiedresult, str):
            answer.text = said.modifiedresult
        if blocks:  # too late to stop the tool, so the model is told
            answer.context = f"{said.reason}\n{answer.context}".strip()
    return answer
