"""The desk as an MCP server on standard input and output."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import mcp_types as types
import msgspec
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from mobula.assistant import calls
from mobula.assistant.desk import Declined, Desk
from mobula.assistant.screen import Shown
from mobula.policies.errors import InputError, listing, suggest
from mobula.policies.levels import Level
from mobula.runtime.parsing import parse
from mobula.runtime.settings import Settings


async def serve(desk: Desk, settings: Settings, log: Callable[[str], None]) -> None:
    """Until the client closes its end."""

    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_describe(name, kind) for name, kind in calls.TOOLS.items()])

    async def call_tool(_: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        try:
            shown = await desk.answer(_read(params))
        except Declined as error:
            return _failure(str(error))
        except Exception as error:  # from a hook, a server or the cluster, so nobody knows its level
            log(f"{params.name} failed: {error}")
            return _failure(f"It failed, and the log says why: {desk.screen.show(str(error), Level.RESTRICTED)}")
        return _success(shown)

    instructions = (
        f"mobula runs teams and fleets of agents in the user's workspace. You are shown text up to the level "
        f"{desk.screen.ceiling}. Models: {listing(model.name for model in settings.models)}. "
        f"Agent types: {listing(desk.agent_types(settings, desk.screen.taint))}."
    )
    server: Server[Any] = Server(
        "mobula", version=version("mobula-agents"), instructions=instructions,
        on_list_tools=list_tools, on_call_tool=call_tool,
    )  # fmt: skip
    try:
        async with stdio_server() as (reader, writer):
            await server.run(reader, writer, server.create_initialization_options())
    finally:
        await desk.close()


def _describe(name: str, kind: type[calls.Call]) -> types.Tool:
    definitions = msgspec.json.schema(kind)["$defs"]
    schema = definitions.pop(kind.__name__)
    description = " ".join(schema.pop("description").split())
    return types.Tool(
        name=name,
        description=description,
        input_schema=schema | ({"$defs": definitions} if definitions else {}),
        annotations=types.ToolAnnotations(read_only_hint=kind in calls.READ_ONLY),
    )


def _read(params: types.CallToolRequestParams) -> calls.Call:
    if not (kind := calls.TOOLS.get(params.name)):
        raise Declined(f"{params.name!r} is no tool. {suggest(params.name, calls.TOOLS)}")
    try:
        return parse(params.arguments or {}, kind)
    except InputError as error:
        raise Declined(error) from None


def _success(shown: Shown) -> types.CallToolResult:
    text = msgspec.json.encode(shown).decode()
    return types.CallToolResult(content=[types.TextContent(text=text)], structured_content=msgspec.json.decode(text))


def _failure(text: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)
