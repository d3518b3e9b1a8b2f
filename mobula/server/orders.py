"""What the replica asks of the process that holds the runs, over a private Unix socket. No secret goes through Ray."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from typing import Literal

import msgspec
from msgspec import Struct

from mobula.runtime import protocol as p
from mobula.runtime.link import Link, LinkClosed, connect, listen
from mobula.server.bodies import Refusal


class Order(Struct):
    act: Literal["greet", "start", "resume", "retry"]
    run_id: str = ""
    body: bytes = b""


class Greeting(Struct):
    home: str
    token_digest: str


class _Answer(Struct):
    status: int
    text: str


def digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


async def place(socket: str, order: Order) -> str:
    try:
        link = await connect(socket, Link())
        try:
            data = await link.ask(p.Data(msgspec.msgpack.encode(order)), p.Data)
        finally:
            link.close()
    except (OSError, LinkClosed):
        raise Refusal(503, "The server is stopping.") from None
    answer = msgspec.msgpack.decode(data.value, type=_Answer)
    if answer.status != 200:
        raise Refusal(answer.status, answer.text)
    return answer.text


async def take(socket: str, fulfil: Callable[[Order], Awaitable[str]]) -> asyncio.Server:
    async def outcome(order: Order) -> _Answer:
        try:
            return _Answer(200, await fulfil(order))
        except Refusal as refusal:
            return _Answer(refusal.status, str(refusal))

    async def answer(request: p.Body) -> p.Body:
        assert isinstance(request, p.Data)
        order = msgspec.msgpack.decode(request.value, type=Order)
        # A client that hangs up must not leave a run half started.
        return p.Data(msgspec.msgpack.encode(await asyncio.shield(outcome(order))))

    return await listen(socket, lambda: Link(answer))
