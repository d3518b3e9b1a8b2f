"""Which nodes may host what. A node's ceiling is its Ray label `mobula/ceiling`."""

from typing import Any

import ray

from mobula.policies.errors import InputError
from mobula.policies.levels import Level, may_flow

CEILING_LABEL = "mobula/ceiling"
# Small, so that a laptop has room for a large team; not nothing, so that an autoscaler sees an actor that waits.
HOST_RESOURCES = {"num_cpus": 0.01, "memory": 100 * 2**20}


class Placement:
    """`home` is the node that holds the journal and the workspace."""

    def __init__(self) -> None:
        self.home = ray.get_runtime_context().get_node_id()
        self.refresh()

    def refresh(self) -> None:
        self._nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        self.cpus = int(sum(node["Resources"].get("CPU", 0) for node in self._nodes))

    def at_home(self) -> dict[str, Any]:
        return {"num_cpus": 0, "label_selector": {"ray.io/node-id": self.home}}

    def ceiling_of(self, node: dict[str, Any]) -> Level:
        if (label := node["Labels"].get(CEILING_LABEL)) is None:
            return Level.RESTRICTED if node["NodeID"] == self.home else Level.CONFIDENTIAL
        return next((level for level in Level if label in _spellings(level)), Level.PUBLIC)

    def for_host(self, ceiling: Level) -> dict[str, Any]:
        cleared = [node for node in self._nodes if may_flow(ceiling, self.ceiling_of(node))]
        if not cleared:
            raise InputError(
                f"No node may host a session with the ceiling {ceiling}. Lower its classification_ceiling, "
                f"or start a node with --labels {CEILING_LABEL}={ceiling}."
            )
        roomy = [node["NodeID"] for node in cleared if node["Resources"].get("CPU")]
        if not roomy:
            return {"num_cpus": 0, "label_selector": {"ray.io/node-id": cleared[0]["NodeID"]}}
        selector = {"ray.io/node-id": f"in({','.join(roomy)})"}
        return {**HOST_RESOURCES, "label_selector": selector, "scheduling_strategy": "SPREAD"}


def _spellings(level: Level) -> tuple[str, ...]:
    return level.upper(), level.lower(), level.title()
