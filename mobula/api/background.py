"""The one event loop on which a process's runs live, so that blocking calls work alike in scripts and notebooks."""

import asyncio
import atexit
import concurrent.futures
import functools
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from mobula.actors.cluster import Clusters
from mobula.policies.errors import MobulaError

Value = TypeVar("Value")


class Background:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.clusters = Clusters()
        self.open_runs: set[Callable[[], Awaitable[None]]] = set()  # how to close each
        self._thread = threading.Thread(target=self.loop.run_forever, name="mobula", daemon=True)
        self._thread.start()
        atexit.register(lambda: self.run(self._exit()))

    def submit(self, work: Coroutine[Any, Any, Value]) -> concurrent.futures.Future[Value]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def run(self, work: Coroutine[Any, Any, Value], timeout: float | None = None) -> Value:
        if threading.current_thread() is self._thread:
            work.close()
            raise MobulaError(
                "An async hook or callback cannot make a blocking call to mobula. Make it a plain function."
            )
        future = self.submit(work)
        try:
            return future.result(timeout)
        finally:
            future.cancel()

    async def _exit(self) -> None:
        await asyncio.gather(*(close() for close in list(self.open_runs)), return_exceptions=True)
        await self.clusters.stop()


_lock = threading.Lock()
_background = functools.cache(Background)


def background() -> Background:
    with _lock:
        return _background()
