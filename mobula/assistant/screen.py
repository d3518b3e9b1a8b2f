"""The flow rule, applied to all that the client is shown."""

from collections import Counter
from itertools import islice
from typing import Any

import msgspec

from mobula.assistant.work import Delegated
from mobula.policies.levels import Level, may_flow
from mobula.runtime.state.session import Labelled
from mobula.runtime.state.work import Fleet, Team, Todo
from mobula.runtime.views import result

Shown = dict[str, Any]

PAGE = 20_000  # characters of one output
_GLIMPSE = 500  # characters of a member's or a todo's output in a list
_TODOS_A_PAGE = 50


class Screen:
    """`taint` is the level of what the client sends: that of a local server, until it has been shown more."""

    def __init__(self, ceiling: Level) -> None:
        self.ceiling, self.taint = ceiling, min(ceiling, Level.INTERNAL)

    def show(self, text: str, level: Level) -> str:
        if not may_flow(level, self.ceiling):
            return f"[{level} text that you may not see. The user can read it.]"
        self.taint = max(self.taint, level)
        return text

    def part(self, whole: Labelled | None, length: int, start: int = 0) -> str | None:
        if not whole:
            return None
        end, size = start + length, len(whole.text)
        rest = f"\n[Clipped of {size} characters. Go on with read_output and start_index={end}.]" if size > end else ""
        return self.show(whole.text[start:end] + rest, whole.level)

    def team(self, one: Delegated, team: Team) -> Shown:
        status = result.team_status(one.state, team, one.live)
        members = [
            {
                "role": self.show(member.name, member.name_level),
                "is_lead": listed.is_lead,
                "status": listed.status,
                "current_taint": listed.current_taint,
                "last_activity": listed.last_activity,
                "last_output": member.output and self.show(member.output.text[:_GLIMPSE], member.output.level),
            }
            for listed in status.members
            for member in [one.state.sessions[listed.session_id]]
        ]
        return {
            "team_id": team.id,
            "name": self.show(status.name, team.level),
            **self._outcome(one),
            "aggregate_taint": status.aggregate_taint,
            "members": members,
            "created_at": status.created_at,
            "idle_timeout_seconds": status.idle_timeout_seconds,
            "max_lifetime_seconds": status.max_lifetime_seconds,
            "classification_ceiling": status.classification_ceiling,
        }

    def fleet(self, one: Delegated, fleet: Fleet, first: int) -> Shown:
        first, end = min(first, len(fleet.todos)), first + _TODOS_A_PAGE
        page = islice(enumerate(fleet.todos.values()), first, first + _TODOS_A_PAGE)
        return {
            "fleet_id": fleet.id,
            **self._outcome(one),
            "counts": Counter(todo.status for todo in fleet.todos.values()),
            "todos": [self._todo(index, todo) for index, todo in page],
            "next_todo": end if end < len(fleet.todos) else None,
        }

    def _todo(self, index: int, todo: Todo) -> Shown:
        text = self.part(todo.result, _GLIMPSE)
        return {
            "index": index,
            "id": self.show(todo.spec.id, todo.level),
            "status": todo.status,
            "output": text if todo.status == "done" else None,
            "reason": text if todo.status == "blocked" else None,
        }

    def _outcome(self, one: Delegated) -> Shown:
        status, reason = result.status_of(one.state, one.work, one.live)
        shown = {
            "run_id": one.folder.id,
            "status": status,
            "reason": reason and self.show(reason.text[:PAGE], reason.level),
            "output": self.part(result.output_of(one.state, one.work), PAGE),
            "usage": msgspec.to_builtins(one.state.usage),
        }
        if waiting := [approval.id for approval in one.state.approvals.values() if not approval.answer]:
            shown["waiting_for_the_user"] = [f"mobula approve {one.folder.id} {request}" for request in waiting]
        return shown
