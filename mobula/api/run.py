"""One run, as the API drives it: sending work to the supervisor, and reading results."""

import asyncio
import contextlib
import functools
import os
import uuid
from collections.abc import Callable, Collection

from msgspec.structs import replace

from mobula.api import preflight
from mobula.api.background import background
from mobula.api.subscribers import Subscribers
from mobula.policies.errors import InputError, MobulaError
from mobula.runtime import protocol as p
from mobula.runtime import schemas, spec
from mobula.runtime.first import first_request
from mobula.runtime.owner.owner import NotLive, Owner
from mobula.runtime.owner.setup import Setup
from mobula.runtime.state.work import Fleet, Team
from mobula.runtime.store import RunFolder
from mobula.runtime.threads import in_thread
from mobula.runtime.views.result import read_state, result_of, team_status

_HOOK_REASONS = {"completed": "complete", "running": "complete", "timed_out": "timeout", "cancelled": "abort"}


class Run:
    """Its coroutines run on the background loop."""

    def __init__(self, setup: Setup, folder: RunFolder, address: str | None, *, exists: bool) -> None:
        self.setup, self.folder, self._resumed = setup, folder, exists
        self._background = background()
        self.owner = Owner(setup, folder, functools.partial(self._background.clusters.find, address), exists=exists)
        self.closed = False
        loop, stream = self._background.loop, self.owner.stream
        self.subscribers = Subscribers(folder, lambda on_delta: loop.call_soon_threadsafe(stream, on_delta))
        self._works: list[str] = []
        self._settled: dict[str, p.Reported] = {}  # final reports, which save folding the journal again
        self._opening = asyncio.Lock()
        self._ending = "complete"
        self._warned = False
        self._tracer: Callable[[], None] | None = None

    async def start(self, job: spec.Job, *, plan: bool = False, agent_type: str | None = None) -> str:
        """Check a job's work, and start it. Returns its id."""
        await self._prepare()
        work = str(uuid.uuid4())
        request = p.Start(work, {}, prompt=job.prompt, plan=plan, agent_type=agent_type)
        warm: list[p.ActorKind] = ["worker" if agent_type else "leader"]
        if job.fleet:
            fleet = request.fleet = await self._checked_fleet(work, job.fleet, ())
            warm = ["worker" for _ in fleet.todos[: min(2, fleet.concurrency, fleet.workers or 2)]] or warm
        elif job.team:
            request.team = preflight.team(self.setup, job.team)
        else:
            self.setup.intake().turn(agent_type)
        await self.open(warm, request)
        await self._send(request)
        return work

    async def _send(self, request: p.Start) -> None:
        await self.owner.request(replace(request, variables=self.setup.variables()))
        self.folder.first_request.unlink(missing_ok=True)
        self._works.append(request.work)

    async def resume(self) -> None:
        await in_thread(preflight.resume, self.setup, self.folder)
        await self.open([])
        if first := first_request(self.folder):
            await self._send(first[1])

    async def retry(self, work: str, todos: list[spec.Todo]) -> None:
        if todos:
            fleet = (await in_thread(read_state, self.folder))[0].works[work]
            if not isinstance(fleet, Fleet):
                raise InputError("Only a fleet can be retried. Use `mobula resume` for other runs.")
            await self._prepare()
            todos = (await self._checked_fleet(work, replace(fleet.spec, todos=todos), fleet.todos)).todos
        await self.resume()
        await self.owner.request(p.Retry(work, todos, self.setup.variables()))

    async def _checked_fleet(self, work: str, fleet: spec.Fleet, earlier: Collection[str]) -> spec.Fleet:
        fleet, classes = await in_thread(preflight.fleet, self.setup, fleet, earlier)
        self.owner.services.classes |= {(work, todo_id): kind for todo_id, kind in classes.items()}
        return fleet

    async def _prepare(self) -> None:
        if self.closed:
            raise MobulaError(
                f"This session is closed. Go on with mobula.resume({self.folder.id!r}), or start a new one."
            )
        async with self._opening:
            self._background.open_runs.add(self.close)
            await self.setup.start(self.folder.id, self._resumed)

    async def open(self, warm: list[p.ActorKind], first: p.Start | None = None) -> None:
        await self._prepare()
        async with self._opening:
            if not self._warned:
                self._warned = True
                await in_thread(self.setup.warn)
                if any(name.startswith("OTEL_") for name in os.environ):
                    from mobula.api import tracing

                    self._tracer = await in_thread(tracing.follow, self)
            self._settled.clear()
            await self.owner.open(warm, first)

    async def report(self, work: str, *, wait: bool) -> p.Reported:
        try:
            reported = await self.owner.request(p.Report(work, wait))
        except NotLive:
            reported = self._settled.pop(work, None) or await in_thread(self._stored_report, work)
        assert isinstance(reported, p.Reported)
        classes = self.owner.services.classes
        for todo in reported.result.todos if classes else ():
            if todo.status == "done" and (kind := classes.get((work, todo.id))):
                todo.output = schemas.instance(kind, todo.output)
        if wait:
            self._ending = _HOOK_REASONS.get(reported.result.status, "error")
            await self.subscribers.catch_up()
        return reported

    def _stored_report(self, work_id: str) -> p.Reported:
        state, live = read_state(self.folder)
        work = state.works.get(work_id)
        result = result_of(state, work, self.folder.id, live)
        if result.status == "paused" and self.owner.trouble:
            result.reason = self.owner.trouble
        return p.Reported(result, team_status(state, work, live) if isinstance(work, Team) else None)

    async def settle(self, works: list[str] | None = None) -> None:
        """Wait for all of the user's work to come to rest, then let go of the run. It can be opened again."""
        with contextlib.suppress(NotLive):
            for work in dict.fromkeys(works or self._works):
                reported = await self.owner.request(p.Report(work, wait=True))
                assert isinstance(reported, p.Reported)
                self._ending = _HOOK_REASONS.get(reported.result.status, "error")
                if reported.result.status != "running":  # an idle team's is about to change
                    self._settled[work] = reported
        await self.release("The session was closed while work was running.")

    async def release(self, reason: str) -> None:
        await self.owner.release(reason)
        await self.setup.stop(self.folder.id, self._ending)
        await self.subscribers.catch_up()
        if self._tracer:
            await in_thread(self._tracer)
        self._background.open_runs.discard(self.close)

    async def close(self, reason: str = "The program ended while work was running.") -> None:
        if self.closed:
            return
        self.closed = True
        await self.release(reason)
        self.subscribers.finish()

    async def abandon(self) -> None:
        """Nobody holds the session any more, as when a notebook's cell is run again."""
        await self.settle()
        await self.close()
