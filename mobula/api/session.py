"""`Session`, which is one run, and `resume`."""

import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Self, TypeVar

import msgspec
from msgspec.structs import replace

from mobula.api import rows as row_texts
from mobula.api.background import background
from mobula.api.handles import FleetHandle, Handle, TeamHandle
from mobula.api.results import Result
from mobula.api.run import Run
from mobula.policies.errors import InputError
from mobula.runtime import spec
from mobula.runtime.first import first_request
from mobula.runtime.owner.setup import Callback, Code, Setup
from mobula.runtime.parsing import parse
from mobula.runtime.state import work as works
from mobula.runtime.store import RunFolder
from mobula.runtime.views.events import Event
from mobula.runtime.views.runs import outline

SomeHandle = TypeVar("SomeHandle", bound=Handle)
Tools = Sequence[Callback | str]

INTERRUPTED = "The run was interrupted."


class Session:
    """One run: one journal, one budget and one root conversation. Nothing starts until there is work.

    Further keyword arguments are the keys of a job file: `classification`, `classification_ceiling`, `policy`,
    `limits`, `plugin_dirs` and `mcp_servers`. A tool is a function, or a name such as "module:function".
    """

    def __init__(
        self,
        model: spec.ModelChoice | Mapping[str, Any] | Sequence[Any] | None = None,
        workspace: str | os.PathLike[str] = ".",
        *,
        tools: Tools = (),
        agents: Sequence[spec.Agent | Mapping[str, Any]] = (),
        hooks: Mapping[str, Callback | Sequence[Callback]] | None = None,
        on_permission_request: Callback | None = None,
        on_exit_plan_mode: Callback | None = None,
        on_user_input: Callback | None = None,
        address: str | None = None,
        run_id: str | None = None,
        **settings: Any,
    ) -> None:
        names = [tool for tool in tools if not callable(tool)]
        config = parse({"model": model, "workspace": workspace, "tools": names, **settings}, spec.Config)
        code = Code(
            tools=[tool for tool in tools if callable(tool)], agents=agents, hooks=hooks,
            on_permission_request=on_permission_request, on_exit_plan_mode=on_exit_plan_mode,
            on_user_input=on_user_input,
        )  # fmt: skip
        self._attach(Run(Setup(config, os.getcwd(), code), RunFolder.fresh(run_id), address, exists=False))

    @classmethod
    def of(cls, setup: Setup, folder: RunFolder, address: str | None = None, *, exists: bool = False) -> Self:
        """For mobula's own commands and servers, which read their configuration from files."""
        session = cls.__new__(cls)
        session._attach(Run(setup, folder, address, exists=exists))
        return session

    def _attach(self, run: Run) -> None:
        self._run, self.run_id = run, run.folder.id
        loop = background()
        weakref.finalize(self, lambda: None if run.closed else loop.submit(run.abandon())).atexit = False

    def served_from(self, workspace: str) -> None:
        """For `mobula serve`, before the run goes live: have the journal say that its server holds it."""
        self._run.setup.settings.served = workspace

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(INTERRUPTED if kind is KeyboardInterrupt else None)

    def close(self, reason: str | None = None) -> None:
        """Idle teams are completed. Work that is still running is paused, and `mobula.resume` goes on with it."""
        background().run(self._run.close(reason or "The session was closed while work was running."))

    def on(self, handler: Callable[[Event], object], *, deltas: bool = True) -> Callable[[], None]:
        """Call `handler` with each event from now on, in order, on a thread of its own. Returns how to stop that."""
        return self._run.subscribers.add(handler, deltas)

    @property
    def fleet(self) -> "Fleets":
        return Fleets(self)

    def team_create(
        self, name: str, task: str, members: Iterable[spec.Member | Mapping[str, Any]], **options: Any
    ) -> TeamHandle:
        """Further keyword arguments are the keys of a job file's `team`."""
        team = parse({"name": name, "task": task, "members": list(members), **options}, spec.Team)
        return self._start(TeamHandle, spec.Job(team=team))

    def send(self, prompt: str, mode: Literal["plan", "interactive"] | None = None) -> Result:
        """One turn of the root agent, which first reads the results of the fleets and teams since its last turn."""
        if mode not in ("plan", "interactive", None):
            raise InputError(f'{mode!r} is no mode. Use mode="plan", or leave it out.')
        return self._start(Handle, parse({"prompt": prompt}, spec.Job), plan=mode == "plan").wait()

    def task(self, prompt: str, agent_type: str = "general-purpose") -> Result:
        """Have a sub-agent with a fresh history answer one prompt."""
        return self._start(Handle, parse({"prompt": prompt}, spec.Job), agent_type=agent_type).wait()

    def start(self, job: spec.Job, *, plan: bool = False) -> Handle:
        """Start a job's work as the whole of this run: the run is let go when that has been waited for."""
        if sum(part is not None for part in (job.prompt, job.fleet, job.team)) != 1:
            raise InputError("a job needs exactly one of `prompt`, `fleet` and `team`.")
        if job.fleet:
            _refuse_empty(job.fleet)
        kind = FleetHandle if job.fleet else TeamHandle if job.team else Handle
        work = background().run(self._run.start(job, plan=plan))
        return kind(self._run, work, self, alongside=[work])

    def _start(self, kind: type[SomeHandle], job: spec.Job, **options: Any) -> SomeHandle:
        return kind(self._run, background().run(self._run.start(job, **options)), self)


class Fleets:
    def __init__(self, session: Session) -> None:
        self._session = session

    def start(
        self, prompt: str | None = None, *, todos: Iterable[spec.Todo | Mapping[str, Any]] | None = None, **options: Any
    ) -> FleetHandle:
        """Further keyword arguments are the keys of a job file's `fleet`."""
        fleet = parse({"prompt": prompt, "todos": list(todos or ()), **options}, spec.Fleet)
        if todos is None:
            _refuse_empty(fleet)
        return self._session._start(FleetHandle, spec.Job(fleet=fleet))

    def map(self, template: str, rows: Any, **options: Any) -> FleetHandle:
        """One todo for each row, in order, with no tools. Keyword arguments are the keys of a fleet or of a todo."""
        shared: dict[str, Any] = {"tools": []} | {key: value for key, value in options.items() if key in _TODO_OPTIONS}
        first = parse({"id": "0", "title": template, **shared}, spec.Todo)
        fleet = parse({key: value for key, value in options.items() if key not in shared}, spec.Fleet)
        texts = [parse(text, str) for text in row_texts.fill(template, rows)]
        todos = [replace(first, id=str(n), title=text if text.strip() else "(empty)") for n, text in enumerate(texts)]
        return self._session._start(FleetHandle, spec.Job(fleet=replace(fleet, todos=todos)))


_TODO_OPTIONS = {"output_schema", "tools", "model", "agent_type", "classification", "timeout_seconds", "description"}


def _refuse_empty(fleet: spec.Fleet) -> None:
    if not fleet.todos and not fleet.prompt:
        raise InputError("a fleet needs `todos`, or a `prompt` from which a leader plans them.", ("fleet",))


def reopen(run_id: str, code: Code, limits: Mapping[str, Any] | None = None, address: str | None = None) -> Handle:
    """A handle on the last work that the user started in a stored run. Nothing is started yet."""
    folder = RunFolder.find(run_id)
    state = outline(folder)
    folder.hold().close()
    if state.latest:
        earlier, latest = state.settings, state.latest.id
        is_fleet, is_team = isinstance(state.latest, works.Fleet), isinstance(state.latest, works.Team)
        unfinished = [work.id for work in state.works.values() if not work.over]
    elif first := first_request(folder):
        earlier, start = first
        latest, is_fleet, is_team, unfinished = start.work, bool(start.fleet), bool(start.team), [start.work]
    else:
        raise InputError(f"The run {run_id!r} stopped before any work began. Start it again under another id.")
    raised = parse({"limits": msgspec.to_builtins(earlier.config.limits) | dict(limits or {})}, spec.Config).limits
    setup = Setup(
        replace(earlier.config, limits=raised), earlier.folder, code,
        protected=earlier.protected, prompt_level=earlier.prompt_level, earlier=earlier,
    )  # fmt: skip
    session = Session.of(setup, folder, address, exists=True)
    kind = FleetHandle if is_fleet else TeamHandle if is_team else Handle
    return kind(session._run, latest, session, alongside=unfinished)


def resume(
    run_id: str, *, tools: Tools = (), limits: Mapping[str, Any] | None = None, address: str | None = None, **code: Any
) -> Handle:
    """Go on with a paused run from its last step. Returns a handle on the last work that the user started in it.

    Give it the Python tools, hooks and callbacks that the run had. `limits` replace those that they name.
    """
    return reopen(run_id, Code(tools=[tool for tool in tools if callable(tool)], **code), limits, address).go_on()
