"""`openai:`: chat completions, as OpenAI and the many compatible servers speak it."""

from collections.abc import Callable
from typing import Any, assert_never

import msgspec
from msgspec import Struct

from mobula.runtime.history import Message, Reply, ToolMessage, UserMessage
from mobula.runtime.models.base import Endpoint
from mobula.runtime.models.calls import Draft
from mobula.runtime.models.faults import filtered, malformed, stream_error
from mobula.runtime.models.reading import Reader, counted, decode
from mobula.runtime.models.wire import Wire, bearer, filled
from mobula.runtime.tools.base import ToolSpec

# These refuse `max_tokens` for reasoning models, while many other servers silently ignore its successor.
_OPENAI_HOSTS = ("api.openai.com", ".openai.azure.com")


class _Function(Struct):
    name: str | None = None
    arguments: Any = None


class _Fragment(Struct):
    index: int | None = None
    id: str | int | None = None
    function: _Function | None = None
    extra_content: Any = None  # Gemini's thought signature


class _Part(Struct):
    text: str = ""


class _Delta(Struct):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    tool_calls: list[_Fragment] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None


class _Choice(Struct):
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    error: Any = None


class _Cached(Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Cached | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_chunk = msgspec.json.Decoder(_Chunk, strict=False)


class ChatReader(Reader):
    def __init__(self, on_text: Callable[[str], None] | None) -> None:
        super().__init__(on_text)
        self._answered = False
        self._open: dict[int | None, int] = {}  # a fragment's index -> the position of the call that it extends
        self._reasoning: dict[str, list[str]] = {}
        self._details: list[dict[str, Any]] = []
        self._extras: dict[str, Any] = {}

    def event(self, data: bytes) -> bool:
        if data == b"[DONE]":
            self.ended, self.complete = True, self._answered
            return True
        return self._read(decode(_chunk, data))

    def whole(self, data: bytes) -> None:
        self._read(decode(_chunk, data))
        self.complete = self._answered

    def finish(self) -> None:
        super().finish()
        if self._reasoning or self._details or self._extras:
            fields: dict[str, Any] = {name: "".join(pieces) for name, pieces in self._reasoning.items()}
            if self._details:
                fields["reasoning_details"] = _joined(self._details)
            self.echo = {"message": fields, "calls": self._extras}

    def _read(self, chunk: _Chunk) -> bool:
        if chunk.error:
            raise stream_error(chunk.error)
        if usage := chunk.usage:
            cached = usage.prompt_tokens_details or _Cached()
            self.tokens = counted(
                usage.prompt_tokens, usage.completion_tokens, cached.cached_tokens, cached.cache_write_tokens
            )
        if not chunk.choices:
            return False
        choice = chunk.choices[0]
        if choice.error:
            raise stream_error(choice.error)
        delta = choice.delta or choice.message
        progress = delta is not None and self._add(delta, streamed=delta is choice.delta)
        if reason := choice.finish_reason:
            if reason == "content_filter":
                raise filtered()
            if reason in ("error", "abort", "insufficient_system_resource"):
                raise malformed(f"gave up on its reply ({reason}).")
            self._answered = self.complete = True
            self.truncated = reason == "length"
        return progress

    def _add(self, delta: _Delta, *, streamed: bool) -> bool:
        content = delta.content or delta.refusal or ""
        self.say(content if isinstance(content, str) else "".join(part.text for part in content))
        for name, piece in (("reasoning_content", delta.reasoning_content), ("reasoning", delta.reasoning)):
            if piece is not None:
                self._reasoning.setdefault(name, []).append(piece)
        self._details += delta.reasoning_details or ()
        for fragment in delta.tool_calls or ():
            self._add_fragment(fragment, streamed=streamed)
        said = any((content, delta.tool_calls, delta.reasoning_content, delta.reasoning, delta.reasoning_details))
        self._answered |= said or not streamed
        return said

    def _add_fragment(self, fragment: _Fragment, *, streamed: bool) -> None:
        function, call_id = fragment.function or _Function(), str(fragment.id or "")
        position = self._open.get(fragment.index) if streamed else None
        if position is None or _starts_another(self.drafts[position], fragment.index, call_id, function):
            position = self._open[fragment.index] = self._open[None] = len(self.drafts)
            self.drafts.append(Draft())
        draft = self.drafts[position]
        draft.id = draft.id or call_id
        if function.name and function.name != draft.name:
            draft.name += function.name
        draft.extend(function.arguments)
        if fragment.extra_content:
            self._extras[str(position)] = fragment.extra_content


def _starts_another(draft: Draft, index: int | None, call_id: str, function: _Function) -> bool:
    """Some servers give no index, or the same to every call, and some repeat the id and name in each fragment."""
    if call_id and draft.id and call_id != draft.id:
        return index is None or bool(function.name)
    if not (function.name and draft.name):
        return False
    if index is None and not call_id:
        return True
    opens = isinstance(function.arguments, dict) or str(function.arguments).startswith("{")
    return opens and any(draft.pieces) and draft.arguments()[1] is None


def _joined(details: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """OpenRouter streams a block of reasoning in fragments, and wants the block back."""
    blocks: list[tuple[dict[str, Any], str, list[str]]] = []
    for detail in details:
        field = str(detail.get("type")).removeprefix("reasoning.")
        if field not in ("text", "summary"):
            blocks.append((detail, "", []))
            continue
        if not blocks or blocks[-1][1] != field or blocks[-1][0].get("index") != detail.get("index"):
            blocks.append((detail, field, []))
        blocks[-1][2].append(str(detail.get(field) or ""))
        blocks[-1][0].update({key: value for key, value in detail.items() if value})
    return [block | {field: "".join(pieces)} if field else block for block, field, pieces in blocks]


class Chat(Wire):
    reader = ChatReader
    quirks = ("max_completion_tokens", "stream_options")

    @staticmethod
    def route(endpoint: Endpoint) -> tuple[str, dict[str, str]]:
        return "/chat/completions", bearer(endpoint.key)

    @staticmethod
    def tool(spec: ToolSpec) -> dict[str, Any]:
        function = {"name": spec.name, "description": spec.description, "parameters": spec.parameters}
        return {"type": "function", "function": function}

    def settings(self, max_tokens: int | None) -> dict[str, Any]:
        quirks = self._server.quirks
        fields: dict[str, Any] = {} if "stream_options" in quirks else {"stream_options": {"include_usage": True}}
        if max_tokens:
            newer = "max_completion_tokens" in quirks or (self._server.url.host or "").endswith(_OPENAI_HOSTS)
            fields["max_completion_tokens" if newer else "max_tokens"] = max_tokens
        return fields

    def begin(self, system: str) -> bytes:
        if system:
            self.append({"role": "system", "content": system})
        return b',"messages":['

    def write(self, message: Message) -> None:
        match message:
            case ToolMessage():
                self.append({"role": "tool", "tool_call_id": message.call_id, "content": filled(message.text)})
            case Reply():
                self.append(_assistant(message))
            case UserMessage():
                self.append({"role": "user", "content": filled(message.text)})
            case _:
                assert_never(message)


def _assistant(reply: Reply) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": reply.text or None}
    calls: list[dict[str, Any]] = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in reply.calls
    ]
    if calls:
        message["tool_calls"] = calls
    else:
        message["content"] = filled(reply.text)
    if echo := reply.echo.get("openai"):
        message |= echo["message"]
        for position, call in enumerate(calls):
            if extra := echo["calls"].get(str(position)):
                call["extra_content"] = extra
    return message
