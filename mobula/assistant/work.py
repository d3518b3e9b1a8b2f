"""A team or a fleet that the client started. Each is a run of its own, which its owner can inspect and resume."""

import asyncio
import contextlib
from collections.abc import Callable

from mobula.api.handles import Handle
from mobula.runtime.records import Status
from mobula.runtime.state.run import State
from mobula.runtime.store import RunFolder
from mobula.runtime.threads import in_thread
from mobula.runtime.views.result import at_rest, status_of

_POLL_SECONDS = 0.05


class Delegated:
    """It folds the journal for itself, because a `Result` has lost the labels of its separate texts."""

    def __init__(self, handle: Handle, folder: RunFolder) -> None:
        self._handle, self.folder, self.state = handle, folder, State()
        self.refresh()
        self.work = self.state.works[handle.id]
        self.holding = asyncio.create_task(self._hold())

    def refresh(self) -> None:
        self.live = self.folder.live  # first: a run that ends in between must not look as if it had crashed
        with self.folder.read() as journal:
            for entry in journal.entries(self.state.seq):
                self.state.apply(entry)

    @property
    def status(self) -> Status:
        return status_of(self.state, self.work, self.live)[0]

    async def wait(self, seconds: float) -> None:
        """Until the work has stopped, or is a team that is idle."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._until(lambda: self.status != "running" or at_rest(self.state, self.work))

    async def close(self) -> None:
        await in_thread(self._handle.session.close, "The MCP client left while work was running.")

    async def _hold(self) -> None:
        await self._until(lambda: self.status != "running")
        await self._handle
        await self.close()

    async def _until(self, condition: Callable[[], bool]) -> None:
        self.refresh()
        while not condition():
            await asyncio.sleep(_POLL_SECONDS)
            self.refresh()
