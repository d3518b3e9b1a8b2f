"""The commands that list agents and keep a cluster."""

import asyncio
import os
from argparse import Namespace

from mobula.cli.terminal import say, show_json, show_table


def agents(args: Namespace) -> int:
    from mobula.runtime.grants import BUILT_IN_TOOLS
    from mobula.runtime.plugins.base import grants
    from mobula.runtime.plugins.loader import load

    def tools(patterns: list[str] | None) -> list[str]:
        ours = [name for name in BUILT_IN_TOOLS if patterns is None or grants(patterns, name)]
        return ours + [name for name in patterns or () if name not in ours and name[0] not in "*!"]

    found = load(os.getcwd(), [os.path.abspath(folder) for folder in args.plugin_dir])
    for problem in found.problems:
        say(f"mobula: {problem}")
    if args.json:
        show_json([{"id": a.id, "description": a.description, "tools": tools(a.tools)} for a in found.listing])
    else:
        rows = (
            (a.id, "all" if a.tools is None else ", ".join(a.tools) or "none", a.description[:100])
            for a in found.listing
        )
        show_table(("AGENT", "TOOLS", "DESCRIPTION"), rows)
    return 0


def up(args: Namespace) -> int:
    from mobula.actors import cluster
    from mobula.runtime.models.endpoints import KEY_VARIABLES

    environment = {name: value for name, value in os.environ.items() if name not in KEY_VARIABLES}
    started = asyncio.run(cluster.up(args.address, environment))
    say("The cluster is up, until `mobula down`." if started else "The cluster is up already.")
    return 0


def down(args: Namespace) -> int:
    from mobula.actors import cluster

    say("The cluster is down." if asyncio.run(cluster.down()) else "No cluster is up.")
    return 0
