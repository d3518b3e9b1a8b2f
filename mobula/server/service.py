"""The life of a server, in the command's own process, which never imports Ray."""

import asyncio
import os
import shutil
import socket
import time
from collections.abc import Callable

import msgspec

from mobula.actors.cluster import Clusters
from mobula.api.background import background
from mobula.policies.errors import InputError, MobulaError
from mobula.runtime import store
from mobula.runtime.link import socket_folder
from mobula.runtime.owner.setup import Setup
from mobula.runtime.processes import stop_signals
from mobula.server import orders
from mobula.server.bodies import Refusal
from mobula.server.holder import Holder

_PORT_SECONDS = 3.0  # for the cluster of a server that was just killed to let go of its port
_WATCH_SECONDS = 1.0


def free_port(host: str, port: int) -> int:
    """Serve's proxy would share a port with another proxy without a word. Port 0 stands for any."""
    deadline = time.monotonic() + _PORT_SECONDS
    while True:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            with socket.create_server((host, port), family=family) as probe:
                return int(probe.getsockname()[1])
        except (OSError, OverflowError) as error:
            if time.monotonic() > deadline:
                raise InputError(f"Cannot listen on {host}, port {port}: {error}. Change --host or --port.") from None
            time.sleep(0.05)


class _OneCluster(Clusters):
    """All of a server's runs use the cluster that answers its HTTP, which is never the one from `mobula up`."""

    def __init__(self, address: str | None, program: tuple[str, ...]) -> None:
        super().__init__(program)
        self._address = address or os.environ.get("RAY_ADDRESS") or "local"

    async def find(self, address: str | None, environment: dict[str, str]) -> str:
        return await super().find(self._address, environment)


class Service:
    def __init__(self, setup: Setup, token: str, max_runs: int) -> None:
        self._setup, self._holder = setup, Holder(setup, max_runs)
        self._greeting = orders.Greeting(str(store.made_home()), orders.digest(token))

    async def run(self, host: str, port: int, address: str | None, ready: Callable[[], None]) -> int:
        """Serve until a signal comes, then pause the runs. Returns the signal's number."""
        loop, folder = asyncio.get_running_loop(), socket_folder()
        signals: asyncio.Queue[int] = asyncio.Queue()
        for number in stop_signals():
            loop.add_signal_handler(number, signals.put_nowait, number)
        desk = os.path.join(folder, "orders")
        clusters = background().clusters = _OneCluster(address, ("mobula.server.keeper", desk, host, str(port)))
        listener = await orders.take(desk, self._fulfil)
        serving, stop = asyncio.create_task(self._serve(ready)), asyncio.create_task(signals.get())
        try:
            await asyncio.wait([serving, stop], return_when=asyncio.FIRST_COMPLETED)
            if serving.done():
                serving.result()
            return stop.result()
        finally:
            serving.cancel()
            listener.close()
            await self._holder.stop()
            await asyncio.wrap_future(background().submit(clusters.stop()))
            shutil.rmtree(folder, ignore_errors=True)

    async def _serve(self, ready: Callable[[], None]) -> None:
        async def cluster() -> None:
            finding = background().clusters.find(None, self._setup.environment())
            await asyncio.wrap_future(background().submit(finding))

        await cluster()
        await self._holder.recover()
        ready()
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            await cluster()  # which starts another if its keeper has died

    async def _fulfil(self, order: orders.Order) -> str:
        if order.act == "greet":
            return msgspec.json.encode(self._greeting).decode()
        try:
            if order.act == "start":
                return await self._holder.start(order.body)
            act = self._holder.resume if order.act == "resume" else self._holder.retry
            await act(store.RunFolder.named(order.run_id), order.body)
        except InputError as error:
            raise Refusal(422, str(error)) from None
        except RecursionError:
            raise Refusal(422, "The body is nested too deeply.") from None
        except Refusal:
            raise
        except MobulaError as error:
            raise Refusal(503, str(error)) from None
        return order.run_id
