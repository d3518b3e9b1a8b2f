"""Reads a hooks.json, in Copilot's layout or Claude Code's."""

import re
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta, Struct

from mobula.policies.errors import InputError, suggest
from mobula.runtime.plugins.base import HookEvent
from mobula.runtime.plugins.files import ROOT_VARIABLES, Folder, fold, folded

TIMEOUT_SECONDS = 30.0

_EVENTS: dict[str, HookEvent] = {fold(event): event for event in get_args(HookEvent)}
_EVENTS |= {"stop": "agentStop", "userpromptsubmit": "userPromptSubmitted"}


class HookCommand(Struct, omit_defaults=True):
    event: HookEvent
    argv: list[str]
    plugin: str
    claude: bool = False  # it speaks Claude Code's dialect
    matcher: str | None = None  # a regular expression for the whole name of the tool or agent
    condition: str | None = None  # Claude Code's `if`, such as `Bash(git push:*)`
    cwd: str = "."
    env: dict[str, str] = {}
    timeout_seconds: float = TIMEOUT_SECONDS


class _Entry(Struct, rename={"condition": "if"}):
    """Under folded keys."""

    type: str = "command"
    bash: str = ""
    command: str = ""
    exec: str = ""
    args: list[str] | None = None
    cwd: str = "."
    env: dict[str, str | int | float] = {}
    matcher: str = ""
    condition: str | None = None
    timeoutsec: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    timeout: Annotated[float, Meta(gt=0, le=1e9)] = TIMEOUT_SECONDS


def event_named(name: str) -> HookEvent:
    """Reads `preToolUse`, `PreToolUse`, `pre_tool_use` and `on_pre_tool_use` alike."""
    if event := _EVENTS.get(fold(name).removeprefix("on")):
        return event
    raise InputError(f"mobula has no hook {name!r}. {suggest(str(name), get_args(HookEvent))}")


def read_hooks(folder: Folder, path: str, content: dict[str, Any]) -> list[HookCommand]:
    settings = folded(content)
    if msgspec.convert(settings.get("disableallhooks", False), bool, strict=False):
        return []
    events = settings.get("hooks", content)  # inline in a manifest, the events can stand alone
    if not isinstance(events, dict):
        raise InputError("`hooks` must map each event to a list.")
    commands = []
    for name, groups in events.items():
        if fold(name) in ("version", "description", "$schema", "disableallhooks"):
            continue
        with folder.reporting(path, f"the {name} hooks"):
            event = event_named(name.strip())
            for index, entry in enumerate(_entries(groups)):
                with folder.reporting(path, f"{name} hook {index + 1}"):
                    commands.append(_command(folder, event, name.strip()[0].isupper(), entry))
    return commands


def _entries(groups: object) -> list[dict[str, Any]]:
    """Claude Code puts entries in groups that share a matcher."""

    def objects(value: object) -> list[dict[str, Any]]:
        return [folded(item) for item in msgspec.convert(value or [], list[dict[str, Any]])]

    return [group | entry for group in objects(groups) for entry in objects(group.get("hooks", [{}]))]


def _command(folder: Folder, event: HookEvent, claude: bool, fields: dict[str, Any]) -> HookCommand:
    entry = msgspec.convert(fields, _Entry, strict=False)
    if fold(entry.type) != "command":
        raise InputError(f"only hooks of type `command` are run, and this is {entry.type!r}.")
    if entry.exec or (entry.command and entry.args):
        argv = [folder.rooted(word) for word in (entry.exec or entry.command, *(entry.args or ()))]
    elif entry.bash or entry.command:
        argv = ["bash", "-c", entry.bash or entry.command]
    else:
        raise InputError("it needs `bash`, `command` or `exec`.")
    env = dict.fromkeys(ROOT_VARIABLES, folder.root) | {k: folder.rooted(str(v)) for k, v in entry.env.items()}
    return HookCommand(
        event,
        argv,
        folder.name,
        claude,
        matcher=_matcher(entry.matcher.strip().replace(f"mcp__plugin_{folder.name}_", "mcp__")),
        condition=entry.condition,
        cwd=folder.rooted(entry.cwd),
        env=env,
        timeout_seconds=entry.timeoutsec or entry.timeout,
    )


def _matcher(pattern: str) -> str | None:
    if pattern in ("", "*"):
        return None
    # A dash in an MCP server's name is an underscore in its tools' names.
    pattern = re.sub(r"(\[[^\]]*\]|\(\?[a-z-]+|\\[^-])|\\?-", lambda match: match[1] or "[-_]", pattern)
    try:
        re.compile(pattern)
    except re.error as error:
        raise InputError(f"`matcher` is not a regular expression: {error.msg}.") from None
    return pattern
