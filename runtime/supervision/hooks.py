"""Asking the user's hooks, which run in the user's own process."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from mobula.runtime import protocol as p
from mobula.runtime.plugins.base import HookAnswer, HookCall
from mobula.runtime.state.session import Session

if TYPE_CHECKING:
    from mobula.runtime.supervision.run import Run

_NO_OPINION = HookAnswer()


class Hooks:
    def __init__(self, run: Run) -> None:
        self._run = run

    async def fire(self, event: Any, session: Session | None, **facts: Any) -> HookAnswer:
        if event not in self._run.settings.hook_events:
            return _NO_OPINION
        if session:
            facts |= {"agent_name": session.agent, "agent_display_name": session.name, "agent_id": session.id}
        call = HookCall(event, session.id if session else "", **facts)
        return (await self._run.owner.ask(p.FireHook(call), p.HookFired)).answer
