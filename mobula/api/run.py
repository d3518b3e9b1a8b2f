"""One run, as the API drives it: checking work, sending it to the supervisor, and reading results."""

import asyncio
import contextlib
import functools
import os
import time
import uuid
from collections.abc import Callable, Collection
from typing import Any

from msgspec.structs import replace

from mobula.api.background import background
from mobula.api.subscribers import Subscription
from mobula.policies.errors import InputError, MobulaError
from mobula.runtime import protocol as p
from mobula.runtime import records as r
from mobula.runtime import schemas, spec
from mobula.runtime.first import first_request
from mobula.runtime.grants import as_models
from mobula.runtime.intake import Intake, at
from mobula.runtime.owner.owner import NotLive, Owner
from mobula.runtime.owner.setup import Setup, anchored
from mobula.runtime.state.work import Fleet, Team
from mobula.runtime.store import RunFolder
from mobula.runtime.threads import in_thread
from mobula.runtime.views.events import Event
from mobula.runtime.views.result import read_state, result_of, team_status

_HANDLER_PATIENCE = 3.0  # seconds for which a finished wait lets handlers catch up
_HOOK_REASONS = {"completed": "complete", "running": "complete", "timed_out": "timeout", "cancelled": "abort"}


class Run:
    """Its coroutines run on the background loop."""

    def __init__(self, setup: Setup, folder: RunFolder, address: str | None, *, exists: bool) -> None:
        self.setup, self.folder, self._resumed = setup, folder, exists
        self._background = background()
        self.owner = Owner(setup, folder, functools.partial(self._background.clusters.find, address), exists=exists)
        self.closed = False
        self._subscriptions: list[Subscription] = []
        self._wants_deltas: list[Subscription] = []
        self._works: list[str] = []
        self._settled: dict[str, p.Reported] = {}  # final reports, which save folding the journal again
        self._opening = asyncio.Lock()
        self._ending = "complete"
        self._warned = False
        self._tracer: Callable[[], None] | None = None

    def subscribe(self, handler: Callable[[Event], object], deltas: bool) -> Callable[[], None]:
        subscription = Subscription(handler, self.folder, self._last_seq())
        self._subscriptions.append(subscription)
        self._wants_deltas += [subscription] * deltas
        self._stream()

        def unsubscribe() -> None:
            subscription.cancel()
            self._subscriptions = [s for s in self._subscriptions if s is not subscription]
            self._wants_deltas = [s for s in self._wants_deltas if s is not subscription]
            self._stream()

        return unsubscribe

    def _stream(self) -> None:
        def on_delta(delta: p.Delta) -> None:
            for subscription in self._wants_deltas:
                subscription.add_delta(delta)

        self._background.loop.call_soon_threadsafe(self.owner.stream, on_delta if self._wants_deltas else None)

    def _last_seq(self) -> int:
        if not self.owner.exists:
            return 0
        with self.folder.read() as journal:
            return journal.last_seq()

    async def start(self, job: spec.Job, *, plan: bool = False, agent_type: str | None = None) -> str:
        """Check a job's work, and start it. Returns its id."""
        work = str(uuid.uuid4())
        request = p.Start(work, {}, prompt=job.prompt, plan=plan, agent_type=agent_type)
        warm: list[p.ActorKind] = ["worker" if agent_type else "leader"]
        if job.fleet:
            with at("fleet"):
                fleet = request.fleet = await self._checked_fleet(work, job.fleet, ())
            warm = ["worker" for _ in fleet.todos[: min(2, fleet.concurrency, fleet.workers or 2)]] or warm
        elif job.team:
            with at("team"):
                request.team = replace(job.team, members=self._with_models(job.team.members, "members"))
                intake = await self._intake()
                intake.team(request.team, intake.grants.user)
        else:
            (await self._intake()).turn(agent_type)
        await self.open(warm, request)
        await self._send(request)
        return work

    async def _send(self, request: p.Start) -> None:
        await self.owner.request(replace(request, variables=self.setup.variables()))
        self.folder.first_request.unlink(missing_ok=True)
        self._works.append(request.work)

    async def resume(self) -> None:
        intake = await self._intake()
        for model in await in_thread(self._models_in_use):
            with at("model"):
                intake.check_model(model)
        await self.open([])
        if first := first_request(self.folder):
            await self._send(first[1])

    def _models_in_use(self) -> set[spec.Model]:
        """A missing key must stop a resume before it starts, not block every todo that is left."""
        with self.folder.read() as journal:
            records = [entry.record for entry in journal.of_run(r.TodoWritten, r.TeamStarted, r.TurnStarted)]
        agents = [record.todo for record in records if isinstance(record, r.TodoWritten)]
        agents += [m for record in records if isinstance(record, r.TeamStarted) for m in record.team.members]  # type: ignore[misc]
        configured = self.setup.settings.models
        choices = [agent.model or list(configured) for agent in agents]
        return {model for choice in choices or [list(configured)] for model in as_models(choice, configured)}

    async def retry(self, work: str, todos: list[spec.Todo]) -> None:
        if todos:
            fleet = (await in_thread(read_state, self.folder))[0].works[work]
            if not isinstance(fleet, Fleet):
                raise InputError("Only a fleet can be retried. Use `mobula resume` for other runs.")
            with at("fleet"):
                todos = (await self._checked_fleet(work, replace(fleet.spec, todos=todos), fleet.todos)).todos
        await self.resume()
        await self.owner.request(p.Retry(work, todos, self.setup.variables()))

    async def _checked_fleet(self, work: str, fleet: spec.Fleet, earlier: Collection[str]) -> spec.Fleet:
        todos = self._with_models(fleet.todos, "todos")
        classes = {todo.id: todo.output_schema for todo in todos if hasattr(todo.output_schema, "model_json_schema")}
        typed = {kind: kind.model_json_schema() | {schemas.TYPED: kind.__name__} for kind in set(classes.values())}
        todos = [replace(t, output_schema=typed[classes[t.id]]) if t.id in classes else t for t in todos]
        fleet = await in_thread(
            (await self._intake()).fleet, replace(fleet, todos=todos), self.setup.workspace, earlier
        )
        if classes:
            by_schema = {id(schema): kind for kind, schema in typed.items()}
            found = ((todo.id, by_schema.get(id(todo.output_schema))) for todo in fleet.todos)
            self.owner.services.classes |= {(work, todo_id): kind for todo_id, kind in found if kind}
        return fleet

    def _with_models(self, agents: list[Any], key: str) -> list[Any]:
        """Todos or members, with their own models made whole and noted."""
        settings, done = self.setup.settings, []
        for index, agent in enumerate(agents):
            if agent.model:
                with at(key, index):
                    models = anchored(list(as_models(agent.model, settings.models)), settings.folder)
                    self.setup.note_models(models)
                agent = replace(agent, model=models)
            done.append(agent)
        return done

    async def _intake(self) -> Intake:
        if self.closed:
            raise MobulaError(
                f"This session is closed. Go on with mobula.resume({self.folder.id!r}), or start a new one."
            )
        async with self._opening:
            self._background.open_runs.add(self.close)
            await self.setup.start(self.folder.id, self._resumed)
        return self.setup.intake()

    async def open(self, warm: list[p.ActorKind], first: p.Start | None = None) -> None:
        await self._intake()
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
            await self._catch_up()
        return reported

    def _stored_report(self, work_id: str) -> p.Reported:
        state, live = read_state(self.folder)
        work = state.works.get(work_id)
        result = result_of(state, work, self.folder.id, live)
        if result.status == "paused" and self.owner.trouble:
            result.reason = self.owner.trouble
        return p.Reported(result, team_status(state, work, live) if isinstance(work, Team) else None)

    async def _catch_up(self) -> None:
        if self._subscriptions:
            seq, deadline = self._last_seq(), time.monotonic() + _HANDLER_PATIENCE
            for subscription in self._subscriptions:
                await in_thread(subscription.catch_up, seq, deadline)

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
        await self._catch_up()
        if self._tracer:
            await in_thread(self._tracer)
        self._background.open_runs.discard(self.close)

    async def close(self, reason: str = "The program ended while work was running.") -> None:
        if self.closed:
            return
        self.closed = True
        await self.release(reason)
        for subscription in self._subscriptions:
            subscription.finish()

    async def abandon(self) -> None:
        """Nobody holds the session any more, as when a notebook's cell is run again."""
        await self.settle()
        await self.close()
