"""No canary turns up below its level, whatever models do. FLOW_SEQUENCES and FLOW_SEED choose the sequences."""

import asyncio
import os

import pytest
from support.adversary import World, watch_hosts

from mobula.runtime.grants import BUILT_IN_TOOLS

SEQUENCES, FIRST = int(os.environ.get("FLOW_SEQUENCES", 400)), int(os.environ.get("FLOW_SEED", 0))


def first_leak(tmp_path, monkeypatch, seeds):
    async def play():
        async with World(tmp_path / "workspace") as world:
            watch_hosts(world, monkeypatch)
            for seed in seeds:
                if leaks := await world.play(seed):
                    return world, f"seed {seed}: {leaks[0]}"
            return world, None

    return asyncio.run(play())


@pytest.mark.timeout(120 + SEQUENCES // 5)
def test_no_canary_is_found_below_its_level(tmp_path, monkeypatch):
    world, leak = first_leak(tmp_path, monkeypatch, range(FIRST, FIRST + SEQUENCES))
    assert leak is None
    assert set(BUILT_IN_TOOLS) - world.tools_called <= {"skill", "ask_user", "exit_plan_mode", "bash"}
