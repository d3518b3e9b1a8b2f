"""The user's own rules for tool calls. They can forbid what the flow rule allows, but never the reverse."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from mobula.policies.errors import InputError

REDACTED = "[REDACTED]"
_ONE_ACT = [{"task", "subagent", "sessions_spawn"}, {"sessions_send", "team_message", "write_agent"}]


class Rule(Protocol):
    @property
    def tool(self) -> str: ...
    @property
    def match(self) -> str | None: ...
    @property
    def action(self) -> str: ...


class Rules:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = []
        for index, rule in enumerate(rules):
            if rule.action == "redact" and not rule.match:
                raise InputError("a `redact` rule needs a `match` that says what to remove.", (index,))
            try:
                pattern = re.compile(rule.match) if rule.match else None
            except re.error as error:
                raise InputError(f"{rule.match!r} is no regular expression: {error}.", (index, "match")) from None
            names = next((names for names in _ONE_ACT if rule.tool in names), {rule.tool})
            self._rules.append((index, names, pattern, rule.action))

    def _of(self, tool: str) -> Iterator[tuple[int, re.Pattern[str] | None, str]]:
        return ((i, pattern, action) for i, names, pattern, action in self._rules if tool in names or "*" in names)

    def mention(self, tool: str) -> bool:
        return bool(self._rules) and any(self._of(tool))

    def decide(self, tool: str, arguments: dict[str, Any]) -> tuple[str, int | None]:
        """The action of the first allow, deny or ask rule that matches, and that rule's index."""
        for index, pattern, action in self._of(tool):
            if action != "redact" and (not pattern or any(map(pattern.search, _texts(arguments)))):
                return action, index
        return "allow", None

    def redact(self, tool: str, value: Any) -> Any:
        """A call's arguments or its result, less whatever the tool's `redact` rules match."""
        if isinstance(value, dict):
            return {key: self.redact(tool, item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.redact(tool, item) for item in value]
        if isinstance(value, str):
            for _, pattern, action in self._of(tool):
                if action == "redact" and pattern:
                    value = pattern.sub(REDACTED, value)
        return value


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    else:
        yield str(value)
