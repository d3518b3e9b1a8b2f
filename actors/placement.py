"""Which nodes may host what, and asking for more of them. A node's ceiling is its Ray label `mobula/ceiling`."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import ray
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated import autoscaler_pb2
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mobula.policies.errors import MobulaError
from mobula.policies.levels import Level, may_flow

CEILING_LABEL = "mobula/ceiling"
# An actor mostly waits for a model, so it reserves no CPU: even a fraction would take a whole one from other jobs.
HOST_MEMORY = 64 * 2**20
SESSIONS_PER_CPU = 8  # what an autoscaler is asked to provide
_MOST_ASKED = 256  # CPUs at a time
_HEAD_SECONDS = 20  # after which a head that does not answer counts as lost
_messages: Any = autoscaler_pb2


class Node(NamedTuple):
    id: str
    ceiling: Level
    cpus: float
    free_cpus: float
    memory: float
    free_memory: float


class Placement:
    """The cluster as it was at the last `refresh`. `home` is the node that holds the journal and the workspace."""

    def __init__(self) -> None:
        self.home: str = ray.get_runtime_context().get_node_id()
        self.autoscaled = is_autoscaler_v2()  # the older one neither reads labels nor says what it is starting
        self.load: Counter[str] = Counter()  # the hosts on each node
        self.refresh()

    def refresh(self) -> None:
        status = internal_kv_get_gcs_client().get_cluster_status(timeout_s=_HEAD_SECONDS)  # type: ignore[no-untyped-call]
        reply = _messages.GetClusterStatusReply.FromString(status)
        states = [state for state in reply.cluster_resource_state.node_states if state.status != _messages.DEAD]
        if not any(state.node_id.hex() == self.home for state in states):
            raise MobulaError("This machine is no longer one of the cluster's nodes.")
        self.nodes = [self._node(state) for state in states if state.status != _messages.DRAINING]
        self.growing = bool(
            reply.autoscaling_state.pending_instances or reply.autoscaling_state.pending_instance_requests
        )

    def _node(self, state: Any) -> Node:
        node_id, total, free = state.node_id.hex(), state.total_resources, state.available_resources
        if (label := state.labels.get(CEILING_LABEL)) is None:
            ceiling = Level.RESTRICTED if node_id == self.home else Level.CONFIDENTIAL
        else:
            ceiling = Level.__members__.get(label.upper(), Level.PUBLIC)  # a misspelt label clears nothing
        return Node(node_id, ceiling, total["CPU"], free["CPU"], total["memory"], free["memory"])

    def cleared(self, ceiling: Level) -> list[Node]:
        return [node for node in self.nodes if may_flow(ceiling, node.ceiling)]

    def choose(self, ceiling: Level, avoid: Collection[str] = ()) -> Node | None:
        """The cleared node with the fewest hosts for its CPUs. One that has no CPUs comes last."""

        def has_room(node: Node) -> bool:
            return min(node.free_memory, node.memory - self.load[node.id] * HOST_MEMORY) >= HOST_MEMORY

        def crowding(node: Node) -> tuple[bool, float, bool]:
            return not node.cpus, self.load[node.id] / (node.cpus or 1), node.id != self.home

        roomy = (node for node in self.cleared(ceiling) if node.id not in avoid and has_room(node))
        return min(roomy, key=crowding, default=None)

    def obstacle(self, ceiling: Level) -> str:
        """Why `choose` finds no node."""
        if self.cleared(ceiling):
            return (
                f"No node that is cleared for {ceiling} has {HOST_MEMORY // 2**20} MB free for another actor. "
                "Add a node, or lower the fleet's `workers`."
            )
        return (
            f"No node may host a session with the ceiling {ceiling}. Lower its classification_ceiling, "
            f"or start a node with --labels {CEILING_LABEL}={ceiling}."
        )


def on_node(node_id: str) -> dict[str, Any]:
    """Options for an actor that runs there or, if the node is gone, fails."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


class Growth:
    """Asks an autoscaler for CPUs, with empty tasks that only a new node can run.

    Unlike `request_resources`, they add to what other jobs ask for, and vanish if this process is killed.
    """

    def __init__(self, placement: Placement) -> None:
        self._placement, self._task = placement, ray.remote(_nothing)
        self._waiting: dict[Level, list[Any]] = {level: [] for level in Level}
        self._known: set[str] = set()

    def ask(self, sessions: Mapping[Level, int], homeless: Collection[Level]) -> None:
        """`sessions` are those in flight, by ceiling. `homeless` are the ceilings of actors that have no node."""
        nodes = {node.id for node in self._placement.nodes}
        outdated, self._known = nodes != self._known, nodes
        for level, tasks in self._waiting.items():
            count = max(self._shortfall(sessions, level), level in homeless)
            tasks[:] = ray.wait(tasks, num_returns=len(tasks), timeout=0)[1] if tasks else []
            while len(tasks) > (0 if outdated else count):
                ray.cancel(tasks.pop())
            if len(tasks) < count:
                task = self._task.options(num_cpus=1, max_retries=0, label_selector=self._new_nodes(level))
                tasks += [task.remote() for _ in range(count - len(tasks))]

    def _shortfall(self, sessions: Mapping[Level, int], level: Level) -> int:
        """Sessions with higher ceilings need some of the same nodes, so they count too."""
        if not sessions.get(level):
            return 0
        wanted = math.ceil(sum(count for above, count in sessions.items() if above >= level) / SESSIONS_PER_CPU)
        missing = wanted - int(sum(node.free_cpus for node in self._placement.cleared(level)))
        if missing <= 0:
            return 0
        return min(missing if self._placement.autoscaled else wanted, _MOST_ASKED)  # the older one subtracts itself

    def _new_nodes(self, ceiling: Level) -> dict[str, str]:
        selector = {"ray.io/node-id": f"!in({','.join(sorted(self._known))})"}
        if not may_flow(ceiling, Level.CONFIDENTIAL):
            selector[CEILING_LABEL] = f"in({_spellings([ceiling])})"
        elif lower := [level for level in Level if level < ceiling]:
            selector[CEILING_LABEL] = f"!in({_spellings(lower)})"  # which a node with no label passes
        return selector


def _nothing() -> None:
    pass


def _spellings(levels: list[Level]) -> str:
    return ",".join(spell(level) for level in levels for spell in (str.upper, str.lower, str.title))
