"""The one object through which a process talks to models."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from mobula.runtime.models.base import Conversation, Endpoint, Provider
from mobula.runtime.models.local import Local
from mobula.runtime.tools.base import ToolSpec

if TYPE_CHECKING:
    from aiohttp import ClientSession

    from mobula.runtime.models.http import Server
    from mobula.runtime.models.wire import Wire

_MOST_MENUS = 256


class Models:
    """Opens conversations, which share connections and encoded tools. Use it on one running event loop.

    `generate(model, request)` carries the bytes of a `local:` request to that model's `Engine`, and its answer back.
    """

    def __init__(self, generate: Callable[[str, bytes], Awaitable[bytes]]) -> None:
        self._generate = generate
        self._session: ClientSession | None = None
        self._servers: dict[Endpoint, tuple[type[Wire], Server]] = {}
        self._menus: dict[tuple[str, ...], tuple[list[ToolSpec], bytes]] = {}

    def conversation(
        self, endpoint: Endpoint, system: str, tools: Sequence[ToolSpec], output_schema: dict[str, Any] | None = None
    ) -> Conversation:
        """An empty history. Only a `local:` model is held to `output_schema`; the others read it in their prompt."""
        if endpoint.provider == "local":
            return Local(self._generate, endpoint, system, tools, output_schema)
        wire, server = self._servers.get(endpoint) or self._connect(endpoint)
        return wire(endpoint, server, system, tools, self._menu(endpoint.provider, wire, list(tools)))

    async def close(self) -> None:
        session, self._session = self._session, None
        self._servers.clear()
        if session:
            await session.close()

    def _connect(self, endpoint: Endpoint) -> "tuple[type[Wire], Server]":
        from mobula.runtime.models.anthropic import Anthropic
        from mobula.runtime.models.chat import Chat
        from mobula.runtime.models.http import Server, new_session
        from mobula.runtime.models.responses import Responses

        wires: dict[Provider, type[Wire]] = {"openai": Chat, "anthropic": Anthropic, "responses": Responses}
        wire = wires[endpoint.provider]
        self._session = self._session or new_session()
        self._servers[endpoint] = wire, Server(self._session, endpoint, *wire.route(endpoint))
        return self._servers[endpoint]

    def _menu(self, provider: Provider, wire: "type[Wire]", tools: list[ToolSpec]) -> bytes:
        """The `tools` field of a request. The sessions of a fleet mostly have the same, and then share these bytes."""
        if not tools:
            return b""
        key = (provider, *(tool.name for tool in tools))
        known = self._menus.get(key)
        if known is None or known[0] != tools:
            if len(self._menus) >= _MOST_MENUS:
                self._menus.clear()
            known = self._menus[key] = tools, b',"tools":' + msgspec.json.encode([wire.tool(tool) for tool in tools])
        return known[1]
