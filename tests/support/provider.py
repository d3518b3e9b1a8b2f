"""A scripted model server that speaks chat completions on loopback.

def script(request):
    return call("view", path="a.txt") if request.step == 0 else f"It says {request.last}"

with Provider(script) as provider:
    ...  # run something with model=provider.model, then look at provider.requests
"""

import asyncio
import inspect
import json
import threading
import time
from dataclasses import dataclass
from functools import cached_property

from aiohttp import web


@dataclass(frozen=True)
class Say:
    text: str


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict


@dataclass(frozen=True)
class Error:
    status: int
    message: str
    retry_after: float | None = None


@dataclass(frozen=True)
class Hang:
    pass


def say(text):
    return Say(text)


def call(name, /, **arguments):
    return ToolCall(name, arguments)


def error(status, message="scripted error", *, retry_after=None):
    return Error(status, message, retry_after)


def hang():
    """Accept the request and never answer."""
    return Hang()


def parts(answer):
    """The text and the calls of what a script returned: a str, `say`, `call`, or a list of those."""
    items = [Say(item) if isinstance(item, str) else item for item in (answer if type(answer) is list else [answer])]
    if not all(isinstance(item, Say | ToolCall) for item in items):
        raise TypeError(f"A script returned {answer!r}.")
    return "".join(i.text for i in items if isinstance(i, Say)), [i for i in items if isinstance(i, ToolCall)]


def _text(message):
    arguments = [made["function"]["arguments"] for made in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message.get("content"), *arguments]))


class Request:
    """What a model was sent. `messages` leaves out the system prompt, and `text` includes it."""

    def __init__(self, body, headers=None):
        self.body, self.headers, self.time = body, headers or {}, time.monotonic()
        self.model = body.get("model")
        self.system = "\n".join(m["content"] for m in body["messages"] if m["role"] == "system")
        self.messages = [m for m in body["messages"] if m["role"] != "system"]
        self.tools = [tool["function"]["name"] for tool in body.get("tools", ())]
        self.results = [m["content"] for m in self.messages if m["role"] == "tool"]
        self.step = sum(m["role"] == "assistant" for m in self.messages)
        self.prompt = next((m["content"] for m in self.messages if m["role"] == "user"), "")
        self.last = _text(self.messages[-1]) if self.messages else ""

    @cached_property
    def text(self):
        return "\n".join(map(_text, self.body["messages"]))

    @cached_property
    def new(self):
        """All that came after the model last spoke."""
        spoke = max((at for at, m in enumerate(self.messages) if m["role"] == "assistant"), default=-1)
        return "\n".join(map(_text, self.messages[spoke + 1 :]))

    def __repr__(self):
        return f"<Request step={self.step} prompt={self.prompt[:60]!r} last={self.last[:200]!r}>"

    def flaw(self):
        """Why a real server would refuse this history, if it would."""
        seen, unanswered = set(), set()
        for message in self.messages:
            if message["role"] == "tool":
                if message["tool_call_id"] not in unanswered:
                    return f"The result for {message['tool_call_id']!r} answers no open call."
                unanswered.remove(message["tool_call_id"])
            elif unanswered:
                break
            for made in message.get("tool_calls", ()):
                if not made.get("id") or made["id"] in seen:
                    return f"The call id {made.get('id')!r} is missing or repeated."
                seen.add(made["id"])
                unanswered.add(made["id"])
                try:
                    json.loads(made["function"]["arguments"]).keys()
                except (ValueError, TypeError, AttributeError):
                    return f"The arguments of {made['id']!r} are not the text of a JSON object."
        if unanswered:
            return f"The calls {sorted(unanswered)} have no result."
        return None if self.messages else "There are no messages."


class Provider:
    """Answers each request with `script(request)`, which runs on the server's loop and may be async.

    Each reply reports 100 input and 10 output tokens; set `usage` to change that. If the script raises, the request
    gets a 400 and the `with` block raises that error as it ends.
    """

    def __init__(self, script=lambda request: "done", *, port=0):
        self.script, self.port = script, port
        self.requests = []
        self.usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
        self.extra = {}  # further fields of each reply
        self._failures = []
        self._calls = 0

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="provider", daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self.model = {"name": "openai:scripted", "base_url": self.url}
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        if self._failures:
            raise self._failures[0]

    async def _start(self):
        app = web.Application(client_max_size=2**28)
        app.router.add_post("/v1/chat/completions", self._answer)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=4096).start()
        self.port = self._runner.addresses[0][1]

    async def _answer(self, http):
        request = Request(await http.json(), http.headers.copy())
        self.requests.append(request)
        if flaw := request.flaw():
            return _refusal(Error(400, flaw))
        try:
            answer = self.script(request)
            if inspect.isawaitable(answer):
                answer = await answer
            if isinstance(answer, Hang):
                await asyncio.Event().wait()
            return _refusal(answer) if isinstance(answer, Error) else self._stream(request, *parts(answer))
        except Exception as failure:
            self._failures.append(failure)
            return _refusal(Error(400, f"The script raised {failure!r}"))

    def _stream(self, request, text, calls):
        deltas = [{"role": "assistant", "content": text, **self.extra}]
        for index, made in enumerate(calls):
            self._calls += 1
            function = {"name": made.name, "arguments": json.dumps(made.arguments)}
            fragment = {"index": index, "id": f"call_{self._calls}", "type": "function", "function": function}
            deltas.append({"tool_calls": [fragment]})
        choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
        choices.append({"index": 0, "delta": {}, "finish_reason": "tool_calls" if calls else "stop"})
        head = {"id": "scripted", "object": "chat.completion.chunk", "created": 0, "model": request.model}
        chunks = [*({**head, "choices": [choice]} for choice in choices), {**head, "choices": [], "usage": self.usage}]
        events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        return web.Response(text=events + "data: [DONE]\n\n", content_type="text/event-stream")


def _refusal(failure):
    headers = {} if failure.retry_after is None else {"Retry-After": str(failure.retry_after)}
    return web.json_response({"error": {"message": failure.message}}, status=failure.status, headers=headers)
