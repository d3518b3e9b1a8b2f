"""Turning what a model sent into arguments that a tool can trust."""

from typing import Any

import msgspec

from mobula.runtime.history import Call
from mobula.runtime.tools.base import Arguments, ToolError, ToolSpec

_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,), "integer": (int,), "number": (int, float), "boolean": (bool,),
    "array": (list,), "object": (dict,), "null": (type(None),),
}  # fmt: skip
_MAX_NESTING = 64


def parse(tool: ToolSpec, call: Call) -> Arguments:
    if call.error:
        raise ToolError(f"The call did not run: {call.error}")
    try:
        return check(tool, msgspec.json.decode(call.arguments))
    except (msgspec.DecodeError, RecursionError) as error:
        raise ToolError(f"The call did not run: its arguments cannot be read ({error}).") from None


def check(tool: ToolSpec, given: Arguments) -> Arguments:
    """Types and required keys. Python and MCP tools check the rest of their own schemas."""
    properties = tool.parameters.get("properties", {})
    if tool.kind not in ("python", "mcp"):
        given = {name: value for name, value in given.items() if name in properties and value is not None}
    if missing := [name for name in tool.parameters.get("required", ()) if name not in given]:
        raise ToolError(f"{tool.name} needs {', '.join(missing)}. Its parameters are: {', '.join(properties)}.")
    return {name: _fit(name, value, properties.get(name), 0) for name, value in given.items()}


def _kinds(schema: dict[str, Any]) -> list[str]:
    """The JSON types that a schema allows, or none if it does not say."""
    if options := schema.get("anyOf") or schema.get("oneOf"):
        each = [_kinds(option) if isinstance(option, dict) else [] for option in options]
        return [kind for kinds in each for kind in kinds] if all(each) else []
    kind = schema.get("type", [])
    return [kind for kind in ([kind] if isinstance(kind, str) else kind) if kind in _TYPES]


def _fit(name: str, value: Any, schema: Any, depth: int) -> Any:
    if depth > _MAX_NESTING:
        raise ToolError(f"{name} is nested more than {_MAX_NESTING} levels deep.")
    schema = schema if isinstance(schema, dict) else {}
    if (kinds := _kinds(schema)) and not any(type(value) in _TYPES[kind] for kind in kinds):
        value = _convert(name, value, kinds)
    if type(value) is int and value.bit_length() > 63:
        raise ToolError(f"{name} is too large a number.")
    if "enum" in schema and value not in schema["enum"]:
        raise ToolError(f"{name} must be one of: {', '.join(map(str, schema['enum']))}.")
    if isinstance(value, list):
        return [_fit(name, item, schema.get("items"), depth + 1) for item in value]
    if isinstance(value, dict):
        inner = schema.get("properties", {})
        return {k: v if v is None else _fit(k, v, inner.get(k), depth + 1) for k, v in value.items()}
    return value


def _convert(name: str, value: Any, kinds: list[str]) -> Any:
    """Models often encode an array, an object or a number once too often. Undo that, once."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    elif isinstance(value, str):
        try:
            value = msgspec.json.decode(value)
        except msgspec.DecodeError:
            value = object()
    if not any(type(value) in _TYPES[kind] for kind in kinds):
        raise ToolError(f"{name} must be of type {' or '.join(kinds)}.")
    return value
