"""The tools, as the client sees them: each is a class whose docstring is its description.

They hold only what a model may choose. So there is no `classification`, which could lower a level, no `check`, which
would run a command past the policy's rules, and no `for_each`, which would tell which files exist.
"""

from typing import Annotated, Literal

from msgspec import Meta

from mobula.policies.levels import Level
from mobula.runtime.spec import Name, Spec, Text

Timer = Annotated[float, Meta(gt=0, le=86_400)]
Wait = Annotated[float, Meta(ge=0)]
Index = Annotated[int, Meta(ge=0)]

LONGEST_WAIT = 50  # seconds. Clients commonly give up on a call after 60.


class Agent(Spec, kw_only=True):
    agent_type: str = "general-purpose"
    model: str | None = None
    tools: list[str] | None = None
    classification_ceiling: Level | None = None


class Member(Agent, kw_only=True):
    """Exactly one member has `is_lead`, and gets the task. The others wait for mail, or have an `initial_task`."""

    role: Name
    description: str
    is_lead: bool = False
    initial_task: str | None = None


class Todo(Agent, kw_only=True):
    """Its worker sees its text and the outputs of `depends_on`. `files` are the patterns that it may write."""

    id: Name
    title: Text
    description: str = ""
    depends_on: list[str] = []
    files: list[str] = []


class TeamCreate(Spec):
    """Start a team of agents that talk to each other. This returns at once: read its report with team_status."""

    name: Name
    task: Text
    members: list[Member]
    idle_timeout_seconds: Timer = 300
    max_lifetime_seconds: Timer = 3600
    classification_ceiling: Level | None = None


class TeamStatus(Spec):
    """Show a team's members, and its lead's report as `output`. It waits up to `wait_seconds` (at most 50) for all
    members to be idle. An idle team takes more messages until you disband it."""

    team_id: str
    wait_seconds: Wait = 0


class TeamMessage(Spec):
    """Send a message to a team's member, by default the lead. This does not wait for a reply."""

    team_id: str
    message: Text
    role: str | None = None


class TeamDisband(Spec):
    """End a team."""

    team_id: str
    reason: str | None = None


class FleetStart(Spec):
    """Start parallel workers. Give `todos`, or a `prompt` from which a leader plans them, or both for a leader that
    verifies them. This returns at once: read the results with fleet_status."""

    prompt: Text | None = None
    todos: list[Todo] = []
    concurrency: Annotated[int, Meta(ge=1, le=1000)] = 8
    isolation: Literal["shared", "worktree"] = "shared"
    classification_ceiling: Level | None = None


class FleetStatus(Spec):
    """Show a fleet's result, and a page of its todos from `first_todo` on. It waits up to `wait_seconds` (at most 50)
    for the fleet to end. Call it again while `status` is running."""

    fleet_id: str
    wait_seconds: Wait = 30
    first_todo: Index = 0


class FleetCancel(Spec):
    """Stop a fleet for good. Its finished todos keep their outputs."""

    fleet_id: str


class ReadOutput(Spec):
    """Read on in a text that was clipped: the output of the team or fleet `id`, or that of the todo at `index`."""

    id: str
    index: Index | None = None
    start_index: Index = 0


Call = TeamCreate | TeamStatus | TeamMessage | TeamDisband | FleetStart | FleetStatus | FleetCancel | ReadOutput
TOOLS: dict[str, type[Call]] = {
    "team_create": TeamCreate, "team_status": TeamStatus, "team_message": TeamMessage, "team_disband": TeamDisband,
    "fleet_start": FleetStart, "fleet_status": FleetStatus, "fleet_cancel": FleetCancel, "read_output": ReadOutput,
}  # fmt: skip
READ_ONLY = (TeamStatus, FleetStatus, ReadOutput)
