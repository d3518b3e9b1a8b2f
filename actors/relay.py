"""Links between nodes, carried by Ray's own calls, so that they share its authentication and need no further port."""

import asyncio
from typing import Any

from ray.exceptions import RayError

from mobula.runtime.link import Link


class Outbox(asyncio.WriteTransport):
    """A link's transport, which holds what is written until it is taken."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self.link = link
        self._chunks: list[bytes] = []
        self._ready = asyncio.Event()
        self._closed = False
        link.connection_made(self)

    def write(self, data: Any) -> None:
        self._chunks.append(data)
        self._ready.set()

    def close(self) -> None:
        self._closed = True
        self._ready.set()

    def is_closing(self) -> bool:
        return self._closed

    async def take(self) -> bytes:
        """All that has been written since the last call. It is empty only once the link is closed."""
        if not self._closed:
            await self._ready.wait()
        self._ready.clear()
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)


async def carry(link: Link, supervisor: Any, name: str) -> None:
    """The host's end. One call is in flight each way, which keeps the bytes in order and batches them."""
    outbox = Outbox(link)

    async def push() -> None:
        while data := await outbox.take():
            await supervisor.push.remote(name, data)

    async def pull() -> None:
        while data := await supervisor.pull.remote(name):
            link.data_received(data)

    tasks = [asyncio.create_task(push()), asyncio.create_task(pull())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    except RayError:
        pass  # the supervisor is gone, which closing the link says
    finally:
        for task in tasks:
            task.cancel()
        link.close()
