"""The command that offers teams and fleets to another assistant."""

import asyncio
import functools
import signal
import sys
from argparse import Namespace
from contextlib import redirect_stdout

from msgspec.structs import replace

from mobula.cli.options import setup_of
from mobula.cli.terminal import say
from mobula.policies.errors import InputError
from mobula.policies.levels import Level
from mobula.runtime import spec
from mobula.runtime.intake import at
from mobula.runtime.jobfile import JobFile
from mobula.runtime.owner.setup import Code, Setup
from mobula.runtime.parsing import parse


def mcp(args: Namespace) -> int:
    with at("--ceiling"):
        ceiling = parse(args.ceiling, Level)
    file = JobFile(args.config) if args.config else None
    job = file.job if file else spec.Job()
    if job.prompt or job.fleet or job.team:
        raise InputError(f"{args.config} holds work, but here the client gives that. Keep only its configuration.")

    def log(text: str) -> None:
        say(f"mobula: {text}")

    code = Code(notify=functools.cache(log))  # each run reads the configuration anew, and would repeat its warnings

    def setup_at(level: Level) -> Setup:
        return setup_of(args, replace(job, classification=max(level, job.classification or level)), file, code)

    with redirect_stdout(sys.stderr):  # a tool's module may print as it is imported
        settings = setup_at(Level.PUBLIC).settings

    from mobula.assistant.desk import Desk
    from mobula.assistant.server import serve

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the SDK's read of standard input cannot be interrupted
    asyncio.run(serve(Desk(setup_at, ceiling, args.address), settings, log))
    return 0
