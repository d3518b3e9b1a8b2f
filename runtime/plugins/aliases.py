"""What Copilot, VS Code and Claude Code call tools, in mobula's terms."""

import re
from collections.abc import Collection, Iterable

_OURS = """view create edit grep glob bash web_fetch skill ask_user task subagent read_agent write_agent list_agents sql
    team_create team_status team_message team_disband sessions_send sessions_list sessions_history sessions_spawn
    session_status fleet_start"""

_FOREIGN = {
    "view": "read readFile read_file NotebookRead LS listDirectory list_directory",
    "edit create": "edit editFiles createFile Write MultiEdit NotebookEdit apply_patch str_replace_editor",
    "grep glob": "search codebase usages fileSearch textSearch search_files",
    "grep": "rg",
    "bash": """execute shell powershell runCommands runInTerminal runTests runTask runTasks createAndRunTask
        terminalCommand BashOutput KillShell run_command""",
    "web_fetch": "web fetch WebFetch WebSearch web_search",
    "task read_agent write_agent list_agents": "agent custom-agent Task runSubagent",
    "write_agent team_message": "SendMessage",
    "read_agent": "TaskOutput",
    "sql": "todo todos TodoWrite TaskCreate TaskGet TaskList TaskUpdate",
    "ask_user": "AskUserQuestion askQuestions",
    "team_create": "TeamCreate",
    "team_disband": "TeamDelete",
    "*": "*",
}

_ALIASES = {name: [name] for name in _OURS.split()} | {
    alias.lower(): ours.split() for ours, aliases in _FOREIGN.items() for alias in aliases.split()
}

# VS Code writes its own tools as `set/tool`, which is also how an MCP server's are written.
_TOOL_SETS = {"agent", "browser", "edit", "execute", "read", "runcommands", "search", "vscode", "web"}


def split_tools(text: str) -> list[str]:
    """The entries of a list that is written as one string. What is in brackets belongs to its entry."""
    return re.findall(r"[^\s,;()]+(?:\([^()]*\))?", text)


def translate(entries: Iterable[str], tool_names: Collection[str], servers: Collection[str], plugin: str) -> list[str]:
    """A list of tools as `grants` reads it. Unknown names are dropped."""
    result: list[str] = []
    for entry in entries:
        sign = "!" if entry.startswith("!") else ""
        name = entry.removeprefix("!").partition("(")[0].strip().replace(f"mcp__plugin_{plugin}_", "mcp__")
        result += [sign + ours for ours in _translate(name, tool_names, servers)]
    if "!task" in result:  # the same act under its other names
        result += ["!subagent", "!sessions_spawn"]
    return list(dict.fromkeys(result))


def _translate(name: str, tool_names: Collection[str], servers: Collection[str]) -> list[str]:
    if name in tool_names:
        return [name]
    if name.startswith("mcp__"):
        server, _, tool = name.removeprefix("mcp__").partition("__")
        return [f"{server}/{tool or '*'}"]
    group, slash, tool = name.rpartition("/")
    if not slash:
        if name in servers:
            return [*_ALIASES.get(name.lower(), []), f"{name}/*"]
        if any(name.startswith(f"{server}-") for server in servers):
            return [name]
        return _ALIASES.get(name.lower(), [])
    if group.lower() in _TOOL_SETS and group not in servers:
        return _ALIASES.get((group if tool == "*" else tool).lower(), [])
    return [name]
