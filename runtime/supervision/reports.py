"""Results, as other agents are told them. Every part goes through the receiver's reader."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mobula.runtime.state.session import Session
from mobula.runtime.state.work import Fleet, Team, Todo, Work
from mobula.runtime.supervision.flows import Reader
from mobula.runtime.views.result import output_of

if TYPE_CHECKING:
    from mobula.runtime.supervision.run import Run

_SHORTEST_SHARE = 240  # characters of one todo's result; fewer would say nothing


def of_child(reader: Reader, child: Session, limit: int | None = None) -> str:
    if child.ended == "completed" and child.output:
        return reader.show(*child.output, limit=limit)
    return reader.show(*child.reason, limit=limit) if child.reason else "It gave no answer."


def of_work(run: Run, reader: Reader, work: Work) -> str:
    kind = "team" if isinstance(work, Team) else "fleet" if isinstance(work, Fleet) else "sub-agent"
    name = f" {reader.show(work.spec.name, work.level)}" if isinstance(work, Team) else ""
    lines = [f"The {kind}{name} ({work.id}) is {work.status}."]
    if work.reason:
        lines.append(reader.show(*work.reason, limit=reader.room // 4))
    if (work.head or not isinstance(work, Fleet)) and (output := output_of(run.state, work)):
        lines.append(reader.show(*output, limit=reader.room // 2))
    if isinstance(work, Fleet) and work.todos:
        lines.append(of_fleet(reader, work, reader.room // (4 if work.head else 2)))
    return "\n".join(lines)


def of_fleet(reader: Reader, fleet: Fleet, room: int) -> str:
    """Counts, then as many todos as fit: those that are not done first."""
    counts = ", ".join(f"{count} {status}" for status, count in Counter(t.status for t in fleet.todos.values()).items())
    todos = sorted(fleet.todos.values(), key=lambda todo: (todo.status != "blocked", todo.status == "done"))
    shown = todos[: max(1, room // _SHORTEST_SHARE)]
    rest = f"\n\n{len(todos) - len(shown)} more are not shown." if len(shown) < len(todos) else ""
    return f"Todos: {counts}.\n\n{of_todos(reader, fleet, shown, room)}{rest}"


def of_todos(reader: Reader, fleet: Fleet, todos: Sequence[Todo], room: int) -> str:
    """Short results are shown whole, and long ones share what room is left."""
    sizes = sorted(len(todo.result.text) for todo in todos if todo.result)
    limit = room
    for index, size in enumerate(sizes):
        limit = max(room // (len(sizes) - index), _SHORTEST_SHARE // 2)
        if size > limit:
            break
        room -= size
    return "\n\n".join(of_todo(reader, fleet, todo, limit) for todo in todos)


def of_todo(reader: Reader, fleet: Fleet, todo: Todo, limit: int) -> str:
    heading = f"## {todo_id(reader, fleet, todo)} ({todo.status})"
    if not todo.result:
        return heading
    return f"{heading}\n{reader.show(*todo.result, limit=limit, origin=origin(fleet, todo, 'result'))}"


def todo_id(reader: Reader, fleet: Fleet, todo: Todo) -> str:
    if reader.may_see(todo.level):
        return reader.show(todo.spec.id, todo.level)
    return reader.reference(todo.spec.id, todo.level, f"{fleet.id} {todo.spec.id} id")


def origin(fleet: Fleet, todo: Todo, part: str) -> str:
    return f"{fleet.id} {todo.seq} {part}"
