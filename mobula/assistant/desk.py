"""Answering the client's calls."""

import asyncio
import os
from collections.abc import Callable, Sequence
from typing import TypeVar, assert_never

import msgspec

from mobula.api.handles import Handle
from mobula.api.session import Session
from mobula.assistant import calls
from mobula.assistant.screen import PAGE, Screen, Shown
from mobula.assistant.work import Delegated
from mobula.policies.errors import InputError, MobulaError, listing, suggest
from mobula.policies.levels import Level, may_flow
from mobula.runtime import protocol as p
from mobula.runtime import spec
from mobula.runtime.owner.remote import tell
from mobula.runtime.owner.setup import Setup
from mobula.runtime.parsing import parse
from mobula.runtime.settings import Settings
from mobula.runtime.state.work import Fleet, Team, Work
from mobula.runtime.store import RunFolder
from mobula.runtime.threads import in_thread
from mobula.runtime.views.result import output_of

SomeWork = TypeVar("SomeWork", bound=Work)

MOST_AT_ONCE = 16  # teams and fleets


class Declined(Exception):
    """Its text has passed the screen, or holds nothing but the client's own words and the runtime's."""


class Desk:
    def __init__(self, setup_at: Callable[[Level], Setup], ceiling: Level, address: str | None) -> None:
        """`setup_at` configures a run whose text is at least of the given level."""
        self._setup_at, self._address, self.screen = setup_at, address, Screen(ceiling)
        self._started: dict[str, Delegated] = {}
        self._starting = asyncio.Lock()

    async def answer(self, call: calls.Call) -> Shown:
        screen = self.screen
        match call:
            case calls.TeamCreate():
                one = await asyncio.shield(self._start("team", call, call.members))
                return screen.team(*self._find(one.work.id, Team)) | {"message": "Wait for it with team_status."}
            case calls.TeamStatus():
                one, team = self._find(call.team_id, Team)
                await one.wait(min(call.wait_seconds, calls.LONGEST_WAIT))
                return screen.team(one, team)
            case calls.TeamMessage():
                one, team = self._find(call.team_id, Team)
                mail = p.Mail(os.urandom(8).hex(), call.message, call.role, team.id, taint=screen.taint)
                await self._tell(one, mail)
                lead = one.state.sessions[str(team.head)]
                return {"delivered": True, "target_role": call.role or screen.show(lead.name, lead.name_level)}
            case calls.TeamDisband():
                one, team = self._find(call.team_id, Team)
                await self._tell(one, p.End("disbanded", team.id, call.reason, taint=screen.taint))
                return screen.team(one, team)
            case calls.FleetStart():
                one = await asyncio.shield(self._start("fleet", call, call.todos))
                started = {"started": True, "fleet_id": one.work.id, "run_id": one.folder.id}
                return started | {"message": "Wait for it with fleet_status."}
            case calls.FleetStatus():
                one, fleet = self._find(call.fleet_id, Fleet)
                await one.wait(min(call.wait_seconds, calls.LONGEST_WAIT))
                return screen.fleet(one, fleet, call.first_todo)
            case calls.FleetCancel():
                one, fleet = self._find(call.fleet_id, Fleet)
                await self._tell(one, p.End("cancelled", fleet.id, "The MCP client cancelled it."))
                return screen.fleet(one, fleet, 0)
            case calls.ReadOutput():
                return self._read(call)
            case _:
                assert_never(call)

    def agent_types(self, settings: Settings, level: Level) -> list[str]:
        agents = settings.agents.items()
        return [name for name, agent in agents if agent.model_invocable and may_flow(agent.classification, level)]

    async def close(self) -> None:
        """Idle teams are completed, and whatever still works is paused."""
        async with self._starting:
            await asyncio.gather(*(one.close() for one in self._held()))

    def _held(self) -> list[Delegated]:
        return [one for one in self._started.values() if not one.holding.done()]

    def _find(self, wanted: str, kind: type[SomeWork]) -> tuple[Delegated, SomeWork]:
        """Among this client's own work only: the user's other runs are none of its business."""
        if (one := self._started.get(wanted)) and isinstance(one.work, kind):
            one.refresh()
            return one, one.work
        own = listing(key for key, one in reversed(self._started.items()) if isinstance(one.work, kind))
        raise Declined(f"You started no {kind.__name__.lower()} with the id {wanted!r}. Yours are: {own or 'none'}.")

    async def _start(self, key: str, call: spec.Spec, agents: Sequence[calls.Agent]) -> Delegated:
        job = parse({key: msgspec.to_builtins(call)}, spec.Job)
        async with self._starting:
            if sum(one.status == "running" for one in self._held()) >= MOST_AT_ONCE:
                raise Declined(f"{MOST_AT_ONCE} teams and fleets are running, which is the most. End one first.")
            setup, folder = await in_thread(self._setup_at, self.screen.taint), RunFolder.fresh(None)
            self._check_choices(setup.settings, agents)
            handle = await in_thread(self._launch, Session.of(setup, folder, self._address), job, key)
            self._started[handle.id] = Delegated(handle, folder)
            return self._started[handle.id]

    @staticmethod
    def _launch(session: Session, job: spec.Job, key: str) -> Handle:
        try:
            return session.start(job)
        except MobulaError as error:
            session.close()
            if isinstance(error, InputError) and error.place[:1] == (key,):  # it is about what the client wrote
                raise Declined(error) from None
            raise

    def _check_choices(self, settings: Settings, agents: Sequence[calls.Agent]) -> None:
        if len(agents) > (most := settings.config.limits.max_subagents):
            raise Declined(f"That is {len(agents)} agents, and the limit is {most} (max_subagents). Ask for fewer.")
        models, types = [model.name for model in settings.models], self.agent_types(settings, self.screen.ceiling)
        for agent in agents:
            if agent.model and agent.model not in models:
                raise Declined(f"{agent.model!r} is not one of the configured models. {suggest(agent.model, models)}")
            if agent.agent_type not in types and agent.agent_type.lower() not in types:
                known = self.agent_types(settings, self.screen.taint)
                raise Declined(f"{agent.agent_type!r} is no agent type. {suggest(agent.agent_type, known)}")

    async def _tell(self, one: Delegated, request: p.Mail | p.End) -> None:
        if one.work.over:
            raise Declined(f"It has ended already, as {one.work.status}.")
        try:
            await tell(one.folder, request)
        except InputError as error:  # which may list a team's roles
            raise Declined(self.screen.show(str(error), one.work.level)) from None
        one.refresh()

    def _read(self, call: calls.ReadOutput) -> Shown:
        one, work = self._find(call.id, Work)
        todos = list(work.todos.values()) if isinstance(work, Fleet) else []
        if call.index is not None and call.index >= len(todos):
            raise Declined(f"There are {len(todos)} todos, so none has the index {call.index}.")
        whole = output_of(one.state, work) if call.index is None else todos[call.index].result
        return {"text": self.screen.part(whole, PAGE, call.start_index)}
