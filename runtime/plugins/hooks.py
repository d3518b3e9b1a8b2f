"""Runs the user's hooks, Python callbacks and plugins' commands alike, and joins their answers."""

import asyncio
import json
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from mobula.policies.errors import InputError
from mobula.runtime.plugins import dialects, programs
from mobula.runtime.plugins.base import HookAnswer, HookCall
from mobula.runtime.plugins.files import plain_json, well_formed
from mobula.runtime.plugins.hookfile import TIMEOUT_SECONDS, HookCommand, event_named
from mobula.runtime.threads import call_back

MOST_BLOCKS = 8  # in a row, after which a turn ends anyway
LONGEST_NOTE = 20_000  # characters of one hook's reason or context

Callback = Callable[..., Any]

log = logging.getLogger("mobula.hooks")


class Hooks:
    """Callbacks run first, then commands, each in the order given. `timeout_seconds` is that of a callback."""

    def __init__(
        self,
        entries: Sequence[HookCommand],
        callbacks: Mapping[str, Callback | Sequence[Callback]] | None,
        workspace: str,
        env: Mapping[str, str],
        timeout_seconds: float = TIMEOUT_SECONDS,
    ) -> None:
        self._workspace, self._timeout = os.path.abspath(workspace), timeout_seconds
        self._env = {**env, "CLAUDE_PROJECT_DIR": self._workspace}
        self._blocks: dict[tuple[str, str, str | None], int] = {}
        self._hooks: dict[str, list[HookCommand | Callback]] = {}
        if not isinstance(callbacks, Mapping | None):
            raise InputError('Expected a dict such as {"preToolUse": function}.', ("hooks",))
        for key, value in (callbacks or {}).items():
            try:
                event = event_named(key)
            except InputError as error:
                raise error.within("hooks") from None
            for callback in value if isinstance(value, list | tuple) else [value]:
                if callable(callback):
                    self._hooks.setdefault(event, []).append(callback)
                elif callback is not None:
                    raise InputError(f"Expected a function, got {type(callback).__name__}.", ("hooks", key))
        self.files: set[str] = set()  # the scripts that commands name, which no model may write
        for entry in entries:
            self._hooks.setdefault(entry.event, []).append(entry)
            argv = [re.sub(r"\$\{?CLAUDE_PROJECT_DIR\}?", ".", word) for word in entry.argv]
            self.files |= programs.scripts_in(argv, os.path.join(self._workspace, entry.cwd))
        self.events = set(self._hooks)

    async def fire(self, call: HookCall) -> HookAnswer:
        """Each hook sees the changes of those before it. The first to deny or block is the last to run."""
        key = (call.event, call.session_id, call.agent_id)
        blocks = self._blocks.pop(key, 0)
        total = HookAnswer()
        for hook in self._hooks.get(call.event, ()):
            if isinstance(hook, HookCommand) and not dialects.applies(hook, call):
                continue
            answer = await self._ask(hook, call, blocks > 0)
            total.context = f"{total.context}\n\n{answer.context[:LONGEST_NOTE]}".strip()
            if answer.decision == "block" and call.event in dialects.STOPS:
                if blocks >= MOST_BLOCKS:
                    continue
                self._blocks[key] = blocks + 1
            if answer.decision in ("deny", "block"):
                reason = answer.reason[:LONGEST_NOTE] or f"The {_describe(hook, call)} did not allow it."
                return HookAnswer(answer.decision, reason, context=total.context)
            if answer.decision and total.decision != "ask":
                total.decision, total.reason = answer.decision, answer.reason[:LONGEST_NOTE]
            if answer.arguments is not None:
                total.arguments = answer.arguments
                call = replace(call, tool_args=answer.arguments)
            if answer.text is not None:
                total.text = answer.text
                field = {"postToolUse": "tool_result", "userPromptSubmitted": "prompt"}.get(call.event, "response")
                call = replace(call, **{field: answer.text})
        return total

    async def _ask(self, hook: HookCommand | Callback, call: HookCall, blocked_before: bool) -> HookAnswer:
        seconds = hook.timeout_seconds if isinstance(hook, HookCommand) else self._timeout
        deadline = asyncio.timeout(seconds)
        try:
            async with deadline:
                if isinstance(hook, HookCommand):
                    return await self._run(hook, call, blocked_before)
                return await self._call(hook, call, blocked_before)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
                raise
            if deadline.expired():
                cause, detail = f"timed out after {seconds:g} s", ""
            elif isinstance(error, _Exited):
                cause, detail = f"exited with status {error.args[0]}", error.args[1]
            else:
                cause, detail = f"failed with {type(error).__name__}", str(error)
        summary = f"The {_describe(hook, call)} {cause}"
        if call.event == "preToolUse":
            return HookAnswer("deny", well_formed(f"{summary}: {detail}" if detail else f"{summary}."))
        log.warning("%s, and was passed over.", summary)  # without the detail: logs hold no content
        return HookAnswer()

    async def _call(self, callback: Callback, call: HookCall, blocked_before: bool) -> HookAnswer:
        given = plain_json(dialects.copilot_input(call, self._workspace, blocked_before))
        output = await call_back(callback, given, call.session_id)
        if not isinstance(output, dict | None):
            raise TypeError(f"a hook returns a dict or None, not {type(output).__name__}")
        return dialects.read_output(call.event, plain_json(output or {}))

    async def _run(self, hook: HookCommand, call: HookCall, blocked_before: bool) -> HookAnswer:
        make_input = dialects.claude_input if hook.claude else dialects.copilot_input
        stdin = json.dumps(make_input(call, self._workspace, blocked_before), ensure_ascii=False) + "\n"
        env = (
            self._env | {"CLAUDE_PLUGIN_DATA": _data_folder(hook.plugin)} | programs.import_guard(hook.argv) | hook.env
        )
        cwd = os.path.join(self._workspace, hook.cwd)
        status, stdout, stderr = await programs.run(hook.argv, well_formed(stdin).encode(), cwd, env)
        if status == 2 and hook.claude:
            return dialects.read_output(call.event, {"decision": "block", "reason": stderr})
        if status:
            raise _Exited(status, stderr or stdout)
        try:
            output = json.loads(stdout)
        except ValueError:
            output = None
        if not isinstance(output, dict):
            is_context = hook.claude and call.event in ("sessionStart", "userPromptSubmitted")
            return HookAnswer(context=stdout if is_context else "")
        answer = dialects.read_output(call.event, plain_json(output))
        if hook.claude and answer.arguments is not None:
            answer.arguments = dialects.our_arguments(call, answer.arguments, self._workspace)
        return answer


class _Exited(Exception):
    """A command's status, and what it said."""


def _describe(hook: HookCommand | Callback, call: HookCall) -> str:
    if isinstance(hook, HookCommand):
        return f"{call.event} hook of the plugin {hook.plugin!r}"
    return f"{call.event} hook {getattr(hook, '__name__', type(hook).__name__)!r}"


def _data_folder(plugin: str) -> str:
    from platformdirs import user_data_dir

    return os.path.join(user_data_dir("mobula"), "plugins", re.sub(r"[^\w-]", "_", plugin))
