"""The actors that host agents. They differ only in name, which is what Ray's tools and `ps` show."""

import asyncio
import gc
import os
from typing import Any

import ray

from mobula.actors.relay import carry
from mobula.runtime.host import Host
from mobula.runtime.link import connect
from mobula.runtime.protocol import Hello


class _Agent:
    def __init__(self) -> None:
        gc.freeze()

    async def serve(self, address: str, name: str, supervisor: Any, home: str) -> bool:
        """Until the supervisor hangs up. Returns whether this actor may serve again."""
        host, node = Host(), ray.get_runtime_context().get_node_id()
        hello = Hello(name, node, os.getpid(), at_home=node == home)
        if hello.at_home:  # a Unix socket costs a tenth of a Ray call
            try:
                await connect(address, host.link)
            except OSError:
                return True
            return await host.serve(hello)
        reusable, _ = await asyncio.gather(host.serve(hello), carry(host.link, supervisor, f"{address} {name}"))
        return reusable


class Leader(_Agent):
    """Hosts a team's lead, a fleet's planner, or the root agent."""


class Member(_Agent):
    """Hosts one member of a team."""


class Worker(_Agent):
    """Hosts todos and sub-agents: one at a time or, in a wide fleet, several."""
