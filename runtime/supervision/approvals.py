"""Questions for a person. One that waits is a record, so it survives a restart and holds up only its own call."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from mobula.policies.errors import InputError, listing, suggest
from mobula.policies.levels import Level
from mobula.runtime import protocol as p
from mobula.runtime import records as r
from mobula.runtime.state.run import Approval
from mobula.runtime.state.session import OpenCall, Session
from mobula.runtime.tools.base import Arguments, Refused
from mobula.runtime.tools.coordination import PLAN_EXITS

if TYPE_CHECKING:
    from mobula.runtime.supervision.run import Run


class Approvals:
    def __init__(self, run: Run) -> None:
        self._run = run

    async def ask(
        self, session: Session, key: str, kind: r.QuestionKind, summary: str, details: dict[str, Any], level: Level
    ) -> r.ApprovalAnswered:
        run, state = self._run, self._run.state
        key = f"{key}.{hashlib.sha256(msgspec.json.encode([kind, details])).hexdigest()[:16]}"  # of this exact question
        if key not in state.made_by:
            run.record(r.ApprovalRequested(f"a{len(state.approvals) + 1}", key, kind, summary, details), session, level)
        approval = state.approvals[state.made_by[key]]
        if not approval.answer:
            deadline = approval.asked_at + run.limits.approval_timeout_seconds
            run.at(approval.id, deadline, lambda: self._settle(approval, False, "timeout"))
            asking = run.spawn(self._ask_owner(approval))
            try:
                await run.until(approval.id, lambda: approval.answer)
            finally:
                asking.cancel()
        assert approval.answer
        return approval.answer

    async def permit(self, session: Session, call: OpenCall, args: Arguments, why: str) -> None:
        name = call.call.name
        details = {"tool": name, "arguments": args, "reason": why}
        summary = f"{name} {msgspec.json.encode(args).decode()}"
        require(await self.ask(session, call.key, "tool", summary, details, session.request_taint))

    def answer(self, answer: p.Answer) -> str:
        waiting = {key: approval for key, approval in self._run.state.approvals.items() if not approval.answer}
        if not waiting:
            raise InputError("Nothing is waiting for an answer.")
        key = answer.id or (next(iter(waiting)) if len(waiting) == 1 else None)
        if key not in waiting:
            known = listing(f"{key} ({approval.summary[:60]})" for key, approval in waiting.items())
            raise InputError(f"Name one of the requests that are waiting: {known}.")
        if waiting[key].kind == "plan" and answer.approved and answer.answer not in ("", *PLAN_EXITS):
            raise InputError(f"{answer.answer!r} is no way to go on from a plan. {suggest(answer.answer, PLAN_EXITS)}")
        self._settle(waiting[key], answer.approved, "person", answer.answer)
        return waiting[key].summary

    def withdraw(self, session: Session) -> None:
        for approval in self._run.state.approvals.values():
            if approval.session_id == session.id:
                self._settle(approval, False, "nobody")

    async def _ask_owner(self, approval: Approval) -> None:
        answer = await self._run.owner.call(p.Ask(approval))
        if isinstance(answer, p.Answer):
            self._settle(approval, answer.approved, "person", answer.answer)
        elif approval.kind in ("plan", "question"):  # the others can wait for `mobula approve`
            self._settle(approval, False, "nobody")

    def _settle(
        self, approval: Approval, approved: bool, by: Literal["person", "timeout", "nobody"], text: str = ""
    ) -> None:
        if not approval.answer:
            run = self._run
            run.record(
                r.ApprovalAnswered(approval.id, approved, by, text), approval.session_id, approval.classification
            )
            run.at(approval.id, None)
            run.changed(approval.id)


def require(answer: r.ApprovalAnswered) -> None:
    if answer.by != "person":
        raise Refused(
            "Nobody approved this in time, so it is refused. Go on without it, or say what is blocked.",
            "answer with `mobula approve`, or raise limits.approval_timeout_seconds",
        )
    if not answer.approved:
        raise Refused(
            f"The user denied this. {answer.answer} Go on without it.".replace("  ", " "), "approve the request"
        )
