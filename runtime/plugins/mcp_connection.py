"""One connection to an MCP server, on the official SDK, which is slow to import."""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp.types import CallToolResult, Implementation, Tool

from mobula.policies.errors import MobulaError
from mobula.runtime.plugins.mcp_entry import Entry
from mobula.runtime.plugins.programs import import_guard

MOST_TOOLS = 2000
LARGEST_EVENT = 64 << 20
_CLOSE_SECONDS = 5
_TETHER = os.path.join(os.path.dirname(__file__), "tether.py")

# With no handler, Python prints the SDK's tracebacks, and the server's text in them, over the progress display.
for _name in ("mcp", "client"):
    logging.getLogger(_name).addHandler(logging.NullHandler())


class Lost(MobulaError):
    """The connection ended, and the call may or may not have run."""


class Expired(Lost):
    """The server has forgotten the session, so the call did not run."""


class Connection:
    """The SDK's contexts must be left by the task that entered them, so a task of its own holds them open."""

    def __init__(self, entry: Entry, start_seconds: float) -> None:
        self.tools: list[Tool] = []
        self.usable = True
        self._entry, self._start_seconds = entry, start_seconds
        self._client: Client | None = None
        self._failure = "it was closed"
        self._stderr = b""
        self._status: int | None = None
        self._calls = 0
        self._settled = asyncio.Event()
        self._scope, self._release = anyio.CancelScope(), asyncio.Event()
        self.task = asyncio.create_task(self._hold())

    async def ready(self) -> Client:
        await self._settled.wait()
        if self._client is None:
            raise Lost(self._failure)
        return self._client

    @property
    def last_words(self) -> str:
        """The end of a local server's standard error, safe to print."""
        lines = self._stderr.decode(errors="replace").strip().splitlines()[-6:]
        return "".join("\n  " + "".join(char for char in line if char.isprintable()) for line in lines)

    async def call(self, tool: str, arguments: dict[str, Any]) -> CallToolResult:
        self._calls += 1
        try:
            return await (await self.ready()).call_tool(tool, arguments)
        except SessionNotFoundError:
            self.usable = False
            raise Expired("it has forgotten the session") from None
        except ConnectionClosedError:
            self.usable = False
            raise Lost("the connection closed") from None
        except MCPError as error:
            if self._entry.url and "session" in error.message.lower():  # many say so with 400, in place of 404
                self.usable = False
            raise
        finally:
            self._calls -= 1
            self.retire_if_spent()

    def retire_if_spent(self) -> None:
        """Calls that are under way may still be answered: over HTTP, each has a stream of its own."""
        if not self.usable and not self._calls:
            self.stop()

    def stop(self) -> None:
        self.usable = False
        self._release.set()
        if self._client is None:
            self._scope.cancel()
        else:
            self._scope.deadline = min(self._scope.deadline, anyio.current_time() + _CLOSE_SECONDS)

    async def _hold(self) -> None:
        try:
            with self._scope:
                self._scope.deadline = anyio.current_time() + self._start_seconds
                async with self._connect() as client:
                    self.tools = await _list_tools(client)
                    self._scope.deadline = float("inf")
                    self._client = client
                    self._settled.set()
                    await self._release.wait()
            if not self._release.is_set():
                self._failure = f"it did not answer within {self._start_seconds:g} s"
        except Exception as error:
            self._failure = f"it answered with HTTP status {self._status}" if self._status else _cause(error)
        finally:
            self.usable, self._client = False, None
            self._settled.set()

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[Client]:
        entry = self._entry
        async with AsyncExitStack() as stack:
            if entry.command:
                argv = [entry.command, *entry.args]
                parameters = StdioServerParameters(
                    command=sys.executable,
                    args=["-I", "-S", _TETHER, str(os.getpid()), *argv],
                    env=import_guard(argv) | entry.env,
                    cwd=entry.cwd,
                )
                transport = self._stdio(parameters)
            elif entry.type == "sse":
                transport = sse_client(entry.url, headers=entry.headers)
            else:
                http = httpx2.AsyncClient(
                    headers=entry.headers,
                    timeout=httpx2.Timeout(30, read=None),  # the caller bounds each call
                    limits=httpx2.Limits(max_connections=None),
                    event_hooks={"response": [self._note_status]},
                )
                transport = streamable_http_client(
                    entry.url,
                    http_client=await stack.enter_async_context(http),
                    max_sse_event_size=LARGEST_EVENT,
                    keep_open_on_network_error=True,
                )
            # A result that misses its own schema still tells what the call did.
            info = Implementation(name="mobula", version="1")
            async with Client(transport, client_info=info, cache=None, validate_tool_results=False) as client:
                yield client

    async def _note_status(self, response: httpx2.Response) -> None:
        """The SDK's error does not tell a wrong token from a wrong path."""
        if response.request.method == "POST":
            self._status = response.status_code if response.is_error else None

    @asynccontextmanager
    async def _stdio(self, parameters: StdioServerParameters) -> AsyncIterator[Any]:
        loop = asyncio.get_running_loop()
        reader, writer = os.pipe()
        os.set_blocking(reader, False)

        def read() -> None:
            with suppress(BlockingIOError):
                data = os.read(reader, 1 << 16)
                self._stderr = (self._stderr + data)[-2000:]
                if not data:  # the server is gone, and the next call need not fail to find that out
                    loop.remove_reader(reader)
                    self.usable = False

        loop.add_reader(reader, read)
        try:
            with open(writer, "w") as errors:
                async with stdio_client(parameters, errors) as streams:
                    errors.close()
                    yield streams
        finally:
            read()
            loop.remove_reader(reader)
            os.close(reader)


async def _list_tools(client: Client) -> list[Tool]:
    tools: list[Tool] = []
    cursor = None
    while client.server_capabilities.tools is not None:
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if len(tools) > MOST_TOOLS:
            raise MobulaError(f"it has more than {MOST_TOOLS} tools")
        if not (cursor := page.next_cursor):
            break
    return tools


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, httpx2.HTTPError):  # its text can quote the address, and a token in it
        return f"the request failed ({type(error).__name__})"
    return str(error).rstrip(".") or type(error).__name__
