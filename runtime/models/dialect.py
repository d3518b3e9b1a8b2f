"""How a small model is told of its tools, and the grammar that holds it to a valid call or an answer."""

import json
from collections.abc import Sequence
from typing import Any, assert_never

from mobula.runtime.history import Message, Reply, ToolMessage, UserMessage
from mobula.runtime.models.calls import Draft
from mobula.runtime.tools.base import ToolSpec

# The default model was trained to write calls in this form.
_CALL = '<tool_call>[{"name": "'
_ARGUMENTS = '", "arguments": '
_END = "}]</tool_call>"
# Free white space lets a small model pad for ever. `lenient` skips the keywords that a grammar cannot express.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": True}


def turns(system: str, tools: Sequence[ToolSpec], history: Sequence[Message]) -> list[tuple[str, str]]:
    """Roles and texts, for a chat template that knows only system, user and assistant, in strict alternation."""
    if tools:
        menu = "\n".join(f"- {t.name}({', '.join(t.parameters['properties'])}): {t.description}" for t in tools)
        system = (
            f"{system}\n\nYou have access to the following tools:\n{menu}\n\n"
            f"To call a tool, reply in this format:\n{_CALL}tool_name{_ARGUMENTS}{{...}}{_END}\n"
            "If no tool call is needed, answer directly in plain text."
        )
    said: list[tuple[str, list[str]]] = [("system", [system.strip()])] if system else []
    for message in history:
        role = "assistant" if isinstance(message, Reply) else "user"
        if not said or said[-1][0] != role:
            said.append((role, []))
        said[-1][1].append(_text(message))
    return [(role, "\n\n".join(texts)) for role, texts in said]


def _text(message: Message) -> str:
    match message:
        case UserMessage():
            return message.text
        case Reply():
            return message.text + "".join(f"{_CALL}{c.name}{_ARGUMENTS}{c.arguments}{_END}" for c in message.calls)
        case ToolMessage():
            return f"Tool result:\n{message.text}"
        case _:
            assert_never(message)


def grammar(tools: Sequence[ToolSpec], output_schema: dict[str, Any] | None) -> str:
    """In the Lark dialect of llguidance. Each schema is a rule of its own, so that its references keep their root."""
    rules = {"answer": r"/[^<\s](.|\n)*/" if output_schema is None else _json(output_schema)}
    for number, tool in enumerate(tools):
        rules[f"arguments{number}"] = _json(tool.parameters)
    calls = [f"{json.dumps(_CALL + tool.name + _ARGUMENTS)} arguments{number}" for number, tool in enumerate(tools)]
    return "\n".join([f"start: {' | '.join(['answer', *calls])}", *(f"{name}: {rule}" for name, rule in rules.items())])


def _json(schema: dict[str, Any]) -> str:
    closed = {"additionalProperties": False} if "properties" in schema else {}  # or it makes up more
    return "%json " + json.dumps(closed | schema | {"x-guidance": _STYLE})


def parse(output: str) -> tuple[str, Draft | None]:
    """An answer or a call. The grammar ends a call at its arguments, since the rest would only take time."""
    if not output.startswith(_CALL):
        return output.strip(), None
    name, _, arguments = output.removeprefix(_CALL).partition(_ARGUMENTS)
    return "", Draft(name=name, pieces=[arguments])
