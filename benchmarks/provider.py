"""An OpenAI-compatible endpoint with no model behind it: `python -m benchmarks.provider` prints its URL.

At /v1, a prompt with `@steps=K @delay=S` gets K calls of `lookup` and then an answer, each after S seconds. Those
requests are never parsed, so that they cost every runtime the same. At /ring, members pass on the tokens that they get.
"""

import asyncio
import itertools
import json
import re
import time
from dataclasses import asdict, dataclass, field
from typing import Any

from aiohttp import web

from benchmarks.workloads import ANSWER, token

_PACE = re.compile(rb"@steps=(\d+) @delay=([\d.]+)")
_STREAM = re.compile(rb'"stream":\s*true')
_TOKEN = re.compile(r"@token=(\d+),(\d+),(\d+),([\d.]+)")
_USAGE = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}


@dataclass
class Tally:
    """What has been served. Times are on the monotonic clock, which a machine's processes share."""

    requests: int = 0
    first_at: float = 0
    mail: list[tuple[float, float]] = field(default_factory=list)  # when each was sent, and when it was seen


class Provider:
    def __init__(self) -> None:
        self._tally, self._ids = Tally(), itertools.count()

    async def paced(self, request: web.Request) -> web.Response:
        body = await self._read(request)
        pace = _PACE.search(body)
        steps, delay = (int(pace[1]), float(pace[2])) if pace else (0, 0)
        done = body.count(b'"tool_call_id"')
        await asyncio.sleep(delay)
        return self._reply(body, [("lookup", {"key": f"k{done}"})] if done < steps else [])

    async def ring(self, request: web.Request) -> web.Response:
        body = await self._read(request)
        seen_at, calls = time.monotonic(), []
        news = itertools.takewhile(lambda m: m["role"] != "assistant", reversed(json.loads(body)["messages"]))
        for *numbers, sent_at in _TOKEN.findall(" ".join(m["content"] for m in news if m["role"] == "user")):
            hops, holder, members = map(int, numbers)
            if float(sent_at):
                self._tally.mail.append((float(sent_at), seen_at))
            if hops:
                to = (holder + 1) % members
                content = token(hops - 1, to, members, time.monotonic())
                calls.append(("sessions_send", {"session_id": f"m{to}", "content": content}))
        return self._reply(body, calls)

    async def take_tally(self, _: web.Request) -> web.Response:
        tally, self._tally = self._tally, Tally()
        return web.json_response(asdict(tally))

    async def _read(self, request: web.Request) -> bytes:
        body = await request.read()
        self._tally.requests += 1
        self._tally.first_at = self._tally.first_at or time.monotonic()
        return body

    def _reply(self, body: bytes, calls: list[tuple[str, dict[str, str]]]) -> web.Response:
        message: dict[str, Any] = {"role": "assistant", "content": None if calls else ANSWER}
        for index, (name, arguments) in enumerate(calls):
            function = {"name": name, "arguments": json.dumps(arguments)}
            call = {"index": index, "id": f"call_{next(self._ids)}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        finish = "tool_calls" if calls else "stop"
        head = {"id": f"c{next(self._ids)}", "created": int(time.time()), "model": "paced"}
        if not _STREAM.search(body):
            choice = {"index": 0, "message": message, "finish_reason": finish}
            return web.json_response({**head, "object": "chat.completion", "choices": [choice], "usage": _USAGE})
        head["object"] = "chat.completion.chunk"
        chunks = [
            {**head, "choices": [{"index": 0, "delta": message, "finish_reason": None}]},
            {**head, "choices": [{"index": 0, "delta": {}, "finish_reason": finish}]},
            {**head, "choices": [], "usage": _USAGE},
        ]
        text = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        return web.Response(text=f"{text}data: [DONE]\n\n", content_type="text/event-stream")


async def serve() -> None:
    provider, app = Provider(), web.Application(client_max_size=2**28)
    app.router.add_post("/v1/chat/completions", provider.paced)
    app.router.add_post("/ring/chat/completions", provider.ring)
    app.router.add_post("/tally", provider.take_tally)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve())
