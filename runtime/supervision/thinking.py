"""One model step: choosing the model, keeping the history within its window, and retrying."""

from __future__ import annotations

import asyncio
import itertools
import random
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from mobula.policies.errors import MobulaError
from mobula.policies.retry import after_fault
from mobula.runtime import protocol as p
from mobula.runtime import records as r
from mobula.runtime.history import Reply, UserMessage
from mobula.runtime.models.base import Endpoint, Fault
from mobula.runtime.spec import Model
from mobula.runtime.state.session import Session
from mobula.runtime.state.transcript import Transcript, tokens_in
from mobula.runtime.supervision import compaction, prompts
from mobula.runtime.supervision.hosts import Seat
from mobula.runtime.tools.base import Outcome

if TYPE_CHECKING:
    from mobula.runtime.supervision.run import Run

_FULL = 0.8  # of a model's window, at which the history is compacted
_OVERFLOWS = 3  # that one step answers by compacting harder
_DOWN_SECONDS = 2.0  # for which callers do not retry a server that another has given up on


class Overflow(MobulaError):
    pass


class Thinking:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._not_before: dict[str, float] = {}  # by URL: the one backoff that all sessions share
        self._down_until: dict[str, float] = {}
        self._reached: set[str] = set()
        self._tool_tokens = {name: len(msgspec.json.encode(tool)) // 4 for name, tool in run.grants.tools.items()}

    async def step(self, session: Session) -> dict[str, Outcome]:
        """Take mail, ask the model and record its reply. Returns the outcomes of calls that have run already."""
        run = self._run
        run.mail.deliver(session)
        model, transcript = run.grants.route(session.grant, session.taint), run.transcript(session)
        window = run.grants.endpoint(model).context_tokens
        for overflows in itertools.count():
            seat = await run.hosts.seat(session)
            setup = self._setup(session, seat, model, transcript)
            room = max(int(window * _FULL) - seat.overhead, window // 4)
            if overflows or (max(transcript.tokens, session.prompt_tokens - seat.overhead) > room and session.replies):
                room = min(room, transcript.tokens) // 2 if overflows else room
                if await self._compact(session, model, transcript, room, forced=overflows > 0):
                    setup = self._setup(session, seat, model, transcript)
            try:
                thought = await self._ask(
                    session,
                    model,
                    seat,
                    seat.overhead + transcript.tokens,
                    self._news(session, seat, setup, transcript),
                )
            except Overflow:
                if overflows == _OVERFLOWS:
                    raise
            else:
                break
        run.record(r.ModelReplied(thought.reply or Reply()), session, session.taint)
        return thought.outcomes

    def _setup(self, session: Session, seat: Seat, model: Model, transcript: Transcript) -> p.Setup | None:
        """A new start for the session's conversation, if its host has none or an outdated one."""
        run = self._run
        key = (model, session.taint, session.mode, session.has_references, transcript.compactions)
        if key == seat.setup:
            return None
        tools = run.calls.offered(session)
        system = prompts.system(run, session, tools)
        seat.setup, seat.sent = key, 0
        seat.overhead = tokens_in(system) + sum(self._tool_tokens[name] for name in tools)
        early = run.calls.early(session, tools, seat)
        return p.Setup(run.grants.endpoint(model), system, tools, early, run.fleets.schema_for_model(session))

    def _news(
        self, session: Session, seat: Seat, setup: p.Setup | None, transcript: Transcript
    ) -> Callable[[], p.Think]:
        """Each request carries only the messages that the host lacks."""
        run, unsent = self._run, [setup]

        def request() -> p.Think:
            messages, seat.sent = transcript.messages[seat.sent :], len(transcript.messages)
            access, timeout = run.flows.access(session, session.taint), run.limits.model_timeout_seconds
            return p.Think(session.id, unsent.pop() if unsent else None, messages, access, timeout, stream=run.stream)

        return request

    async def _compact(self, session: Session, model: Model, transcript: Transcript, room: int, forced: bool) -> bool:
        run = self._run
        plan = compaction.plan(transcript, max(room, 200), forced)
        if not plan:
            return False
        seat = await run.hosts.seat(session)
        setup = p.Setup(run.grants.endpoint(model), prompts.SUMMARISER, [])
        access, timeout = run.flows.access(session, session.taint), run.limits.model_timeout_seconds
        request = p.Think(session.id, setup, [UserMessage(plan.request)], access, timeout)
        seat.setup = None
        try:
            reply = (await self._ask(session, model, seat, tokens_in(plan.request), lambda: request)).reply
        except Overflow:
            reply = None
        summary = plan.summary(reply.text if reply else "", run.fleets.open_todos(session))
        run.record(r.HistoryCompacted(summary, plan.keep), session, session.taint)
        return True

    async def _ask(
        self, session: Session, model: Model, seat: Seat, size: int, make: Callable[[], p.Think]
    ) -> p.Thought:
        run, endpoint = self._run, self._run.grants.endpoint(model)
        for attempt in itertools.count(1):
            while (wait := self._not_before.get(endpoint.url, 0) - run.now()) > 0:
                await asyncio.sleep(wait + random.uniform(0, min(wait / 2, 5)))
            reservation = await run.budget.reserve(model, size)
            try:
                request = make()
                request.max_tokens = reservation.output_tokens if reservation else None
                run.record(r.ModelRequested(model.name), session, session.taint)
                with run.pausing.model_calls:
                    thought = await seat.host.link.ask(request, p.Thought)
                if thought.tokens:
                    run.budget.count(session, model, thought.tokens, size)
            finally:
                run.budget.release(reservation)
            if not thought.fault:
                self._reached.add(endpoint.url)
                break
            run.record(r.ModelFailed(thought.fault), session, session.taint)
            await self._back_off(endpoint, thought.fault, attempt)
        return thought

    async def _back_off(self, endpoint: Endpoint, fault: Fault, attempt: int) -> None:
        run, url = self._run, endpoint.url
        if fault.kind == "overflow":
            raise Overflow(fault.message)
        kind = "absent" if fault.kind == "unreachable" and url not in self._reached else fault.kind
        wait = after_fault(kind, attempt, fault.retry_after, random.random())
        if wait == "pause":
            until = time.time() + fault.retry_after if fault.retry_after else None
            run.pausing.begin(prompts.provider_pause(endpoint, fault), until)
            await run.park()
        if fault.kind == "unreachable" and (wait == "fail" or run.now() < self._down_until.get(url, 0)):
            self._down_until[url] = run.now() + _DOWN_SECONDS
            raise MobulaError(fault.message)
        if wait == "fail":
            raise MobulaError(fault.message)
        if fault.kind == "rate_limit" or fault.retry_after:
            self._not_before[url] = max(self._not_before.get(url, 0), run.now() + (fault.retry_after or wait))
        await asyncio.sleep(wait)
