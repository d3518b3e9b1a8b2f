"""`responses:`: OpenAI's Responses API. Nothing is stored on the server, so reasoning travels with the history."""

from collections.abc import Callable
from typing import Any, assert_never

import msgspec
from msgspec import Struct

from mobula.runtime.history import Message, Reply, ToolMessage, UserMessage
from mobula.runtime.models.base import Endpoint
from mobula.runtime.models.calls import Draft
from mobula.runtime.models.faults import filtered, stream_error
from mobula.runtime.models.reading import Reader, counted, decode
from mobula.runtime.models.wire import Wire, bearer, encode, filled
from mobula.runtime.tools.base import ToolSpec

_FEWEST_TOKENS = 16  # the API refuses a lower limit
_NO_REASONING = "Encrypted content is not supported"

Item = dict[str, Any]


class _Cached(Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class _Usage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Cached | None = None


class _Incomplete(Struct):
    reason: str | None = None


class _Response(Struct):
    status: str | None = None
    output: list[Item] | None = None
    usage: _Usage | None = None
    incomplete_details: _Incomplete | None = None
    error: Any = None


class _Event(Struct):
    type: str = ""
    delta: Any = None
    item: Item | None = None
    response: _Response | None = None
    error: Any = None


class _Part(Struct):
    text: str | None = None
    refusal: str | None = None


_event = msgspec.json.Decoder(_Event, strict=False)
_response = msgspec.json.Decoder(_Response, strict=False)


class ResponsesReader(Reader):
    def __init__(self, on_text: Callable[[str], None] | None) -> None:
        super().__init__(on_text)
        self._items: list[Item] = []

    def event(self, data: bytes) -> bool:
        event = decode(_event, data)
        if event.error or event.type == "error":
            raise stream_error(data)
        match event:
            case _Event(type="response.output_text.delta" | "response.refusal.delta", delta=str() as text):
                self.say(text)
            case _Event(type="response.output_item.done", item=dict() as item):
                self._items.append(item)
            case _Event(type="response.completed" | "response.incomplete" | "response.failed"):
                self._read(event.response or _Response(), event.type.removeprefix("response."))
        return event.type not in ("keepalive", "ping", "response.in_progress", "response.queued")

    def whole(self, data: bytes) -> None:
        response = decode(_response, data)
        self._read(response, response.status or "completed")

    def _read(self, response: _Response, status: str) -> None:
        if response.error or status not in ("completed", "incomplete"):
            raise stream_error(response.error or f"the response is {status}")
        if response.incomplete_details and response.incomplete_details.reason == "content_filter":
            raise filtered()
        if usage := response.usage:
            cached = usage.input_tokens_details or _Cached()
            self.tokens = counted(
                usage.input_tokens, usage.output_tokens, cached.cached_tokens, cached.cache_write_tokens
            )
        items = response.output or self._items
        self.truncated = status == "incomplete"
        self.ended, self.complete = True, bool(items) or self.truncated
        texts = []
        for item in items:
            if item.get("type") == "message":
                parts = msgspec.convert(item.get("content") or [], list[_Part])
                texts += [part.text or part.refusal or "" for part in parts]
            elif item.get("type") == "function_call":
                draft = Draft(str(item.pop("call_id", None) or ""), str(item.pop("name", None) or ""))
                draft.extend(item.pop("arguments", None))
                self.drafts.append(draft)
        if self.text:
            self.text = texts  # the deltas were for show
        else:
            self.say("".join(texts))
        if any(item.get("type") == "reasoning" or item.get("phase") for item in items):
            self.echo = items


class Responses(Wire):
    reader = ResponsesReader
    quirks = (_NO_REASONING,)

    @staticmethod
    def route(endpoint: Endpoint) -> tuple[str, dict[str, str]]:
        return "/responses", bearer(endpoint.key)

    @staticmethod
    def tool(spec: ToolSpec) -> dict[str, Any]:
        # Strict mode, the default here, would make every optional parameter required.
        described = {"name": spec.name, "description": spec.description, "parameters": spec.parameters}
        return {"type": "function", **described, "strict": False}

    def settings(self, max_tokens: int | None) -> dict[str, Any]:
        fields: dict[str, Any] = {"store": False}
        if _NO_REASONING not in self._server.quirks:
            fields["include"] = ["reasoning.encrypted_content"]
        if max_tokens:
            fields["max_output_tokens"] = max(max_tokens, _FEWEST_TOKENS)
        return fields

    def begin(self, system: str) -> bytes:
        return b',"instructions":%b,"input":[' % encode(system) if system else b',"input":['

    def write(self, message: Message) -> None:
        match message:
            case ToolMessage():
                output = filled(message.text)
                self.append({"type": "function_call_output", "call_id": message.call_id, "output": output})
            case Reply():
                for item in _items(message):
                    self.append(item)
            case UserMessage():
                self.append({"role": "user", "content": filled(message.text)})
            case _:
                assert_never(message)


def _items(reply: Reply) -> list[Item]:
    if not reply.calls and not reply.text.strip():  # reasoning is refused without the item that it led to
        return [{"role": "assistant", "content": filled("")}]
    layout = reply.echo.get("responses") or ([{"role": "assistant", "content": reply.text}] if reply.text else [])
    calls = ({"type": "function_call", "call_id": c.id, "name": c.name, "arguments": c.arguments} for c in reply.calls)
    items = []
    for item in layout:
        if item.get("type") != "function_call":
            items.append(item)
        elif call := next(calls, None):
            items.append(item | call)
    return [*items, *calls]
