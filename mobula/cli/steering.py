"""The commands that reach a run from another terminal."""

import asyncio
import os
from argparse import Namespace

from mobula.cli.terminal import one_line, say
from mobula.policies.errors import InputError
from mobula.runtime import protocol as p
from mobula.runtime.owner.remote import tell
from mobula.runtime.parsing import parse
from mobula.runtime.store import RunFolder


def message(args: Namespace) -> int:
    if not args.text.strip():
        raise InputError("The message is empty.")
    asyncio.run(
        tell(RunFolder.find(args.id), p.Mail(os.urandom(8).hex(), parse(args.text, str), parse(args.role, str)))
    )
    say(f"Sent to {args.role}.")
    return 0


def approve(args: Namespace) -> int:
    what = asyncio.run(tell(RunFolder.find(args.id), p.Answer(args.request, not args.deny, parse(args.answer, str))))
    say(f"{'Denied' if args.deny else 'Approved'}: {one_line(what or '')}")
    return 0


def cancel(args: Namespace) -> int:
    asyncio.run(tell(RunFolder.find(args.id), p.End("cancelled", reason="The user cancelled it.")))
    say(f"Run {args.id} is cancelled.")
    return 0
