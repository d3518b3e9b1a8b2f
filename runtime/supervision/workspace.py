"""What the supervisor asks of the node that holds the workspace: snapshots, checkouts and checks."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from mobula.policies.levels import Level
from mobula.runtime import protocol as p
from mobula.runtime import records as r
from mobula.runtime.state.session import Session
from mobula.runtime.supervision.hosts import Seat
from mobula.runtime.tools.base import Access, Outcome
from mobula.runtime.views.result import at_rest

if TYPE_CHECKING:
    from mobula.runtime.supervision.run import Run


class WorkspaceErrands:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._checkouts: dict[str, str] = {}
        self._mirrored: dict[str, Seat | None] = {}  # where there is a current copy of each checkout
        self._snapshot_lock = asyncio.Lock()
        self._snapshot_open = False

    async def run_tool(self, session: Session, seat: Seat, request: p.RunTool) -> Outcome:
        """Run a file or shell tool where the session's files are: in its own host if it can be, else at home."""
        run, key = self._run, session.grant.checkout
        if key == session.id and not seat.at_home:
            await self._mirror(session, seat)
            ran = await seat.host.link.ask(request, p.Ran)
            if ran.changes:  # before the result is committed, so that losing the node loses no step
                await run.owner.call(p.UpdateCheckout(key, ran.changes))
            return ran.outcome
        try:
            return (await (seat.host.link if seat.at_home else run.owner).ask(request, p.Ran)).outcome
        finally:
            if key and not run.grants.tools[request.tool].read_only:
                self._mirrored.pop(key, None)

    async def _mirror(self, worker: Session, seat: Seat) -> None:
        async with seat.lock:
            while self._mirrored.get(worker.id) is not seat:
                self._mirrored[worker.id] = None  # a sub-agent that writes at home meanwhile removes this
                archive = await self._run.owner.ask(p.PackCheckout(worker.id), p.Data)
                await seat.host.link.call(p.LoadMirror(worker.id, archive.value))
                if worker.id in self._mirrored:
                    self._mirrored[worker.id] = seat

    async def before_write(self, session: Session | None = None) -> None:
        if session and session.grant.checkout:
            return
        async with self._snapshot_lock:
            if not self._snapshot_open:
                await self._run.owner.call(p.Snapshot("begin"))
                self._snapshot_open = True

    async def after_work(self) -> None:
        """Once nothing is working, what changes in the workspace is the user's doing, not the run's."""
        state = self._run.state
        async with self._snapshot_lock:
            if self._snapshot_open and all(at_rest(state, state.works[work]) for work in state.running):
                self._snapshot_open = False
                await self._run.owner.call(p.Snapshot("end"))

    def checkout_path(self, session: Session) -> str | None:
        return self._checkouts[session.grant.checkout] if session.grant.checkout else None

    def known_checkout(self, worker: Session) -> str | None:
        return self._checkouts.get(worker.id)

    async def open_checkout(self, session: Session) -> str:
        key = str(session.grant.checkout)
        if key not in self._checkouts:
            ceiling = self._run.state.sessions[key].grant.ceiling
            self._checkouts[key] = str((await self._run.owner.ask(p.OpenCheckout(key, ceiling), p.Text)).value)
        return self._checkouts[key]

    async def merge(self, worker: Session) -> list[str]:
        """Bring a worker's changes into the workspace. Returns the files in conflict, if that was not possible."""
        run = self._run
        await run.pausing.gate()
        await self.before_write()
        with run.pausing.effects:
            merge = await run.owner.ask(p.MergeCheckout(worker.id, worker.grant.files), p.Merge)
        self._mirrored.pop(worker.id, None)
        if merge.dropped and not merge.conflicts:
            run.record(r.ChangesDropped(merge.dropped), worker, worker.taint)
        return merge.conflicts

    def close_checkout(self, worker: Session) -> None:
        self._mirrored.pop(worker.id, None)
        if self._checkouts.pop(worker.id, None):
            self._run.owner.notify(p.CloseCheckout(worker.id))

    async def check(self, session: Session, command: str) -> Outcome:
        run = self._run
        await run.pausing.gate()
        await self.before_write(session)
        request = p.RunTool(session.id, "check", "bash", {"command": command}, run.flows.access(session, session.taint))
        with run.pausing.effects:
            outcome = await self.run_tool(session, await run.hosts.seat(session), request)
        run.record(r.CheckRan(command, not outcome.failed), session, session.taint)
        return outcome

    async def check_unled(self, command: str, taint: Level, ceiling: Level) -> Outcome:
        """The check of a fleet that has no leader."""
        await self.before_write()
        request = p.RunTool("", "check", "bash", {"command": command}, Access(taint, ceiling))
        with self._run.pausing.effects:
            return (await self._run.owner.ask(request, p.Ran)).outcome
