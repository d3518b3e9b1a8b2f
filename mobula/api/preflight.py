"""Checking the user's work in the user's own process, before there is a cluster."""

from collections.abc import Collection, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from mobula.runtime import records as r
from mobula.runtime import schemas, spec
from mobula.runtime.grants import as_models
from mobula.runtime.intake import at
from mobula.runtime.owner.setup import Setup, anchored
from mobula.runtime.store import RunFolder

Asked = TypeVar("Asked", spec.Todo, spec.Member)


def fleet(setup: Setup, asked: spec.Fleet, earlier: Collection[str]) -> tuple[spec.Fleet, dict[str, Any]]:
    """The fleet as the supervisor takes it, and by todo the pydantic classes that its schemas stand for."""
    kinds = {todo.output_schema for todo in asked.todos if hasattr(todo.output_schema, "model_json_schema")}
    schema_of = {id(kind): kind.model_json_schema() | {schemas.TYPED: kind.__name__} for kind in kinds}
    kind_of = {id(schema_of[id(kind)]): kind for kind in kinds}
    with at("fleet"):
        todos = [
            replace(todo, output_schema=schema) if (schema := schema_of.get(id(todo.output_schema))) else todo
            for todo in _with_models(setup, asked.todos, "todos")
        ]
        checked = setup.intake().fleet(replace(asked, todos=todos), setup.workspace, earlier)
    return checked, {todo.id: kind for todo in checked.todos if (kind := kind_of.get(id(todo.output_schema)))}


def team(setup: Setup, asked: spec.Team) -> spec.Team:
    with at("team"):
        asked = replace(asked, members=_with_models(setup, asked.members, "members"))
        intake = setup.intake()
        intake.team(asked, intake.grants.user)
    return asked


def resume(setup: Setup, folder: RunFolder) -> None:
    """A missing key must stop a resume before it starts, not block every todo that is left."""
    choices: list[spec.ModelChoice | None] = []
    with folder.read() as journal:
        for entry in journal.of_run(r.TodoWritten, r.TeamStarted):
            if isinstance(entry.record, r.TodoWritten):
                choices.append(entry.record.todo.model)
            elif isinstance(entry.record, r.TeamStarted):
                choices += [member.model for member in entry.record.team.members]
    intake, configured = setup.intake(), setup.settings.models
    for model in {
        one for choice in choices or [None] for one in (as_models(choice, configured) if choice else configured)
    }:
        with at("model"):
            intake.check_model(model)


def _with_models(setup: Setup, agents: Sequence[Asked], key: str) -> list[Asked]:
    """With their own models made whole, and noted so that their keys are passed on."""
    settings, done = setup.settings, []
    for index, agent in enumerate(agents):
        if agent.model:
            with at(key, index):
                models = anchored(list(as_models(agent.model, settings.models)), settings.folder)
                setup.note_models(models)
            agent = replace(agent, model=list(models))
        done.append(agent)
    return done
