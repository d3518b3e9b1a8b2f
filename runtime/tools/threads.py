"""Runs blocking tools off the event loop, in a way that a cancel really stops."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Event

from mobula.runtime.tools.base import Access, Arguments, Outcome, Runner

# A command holds its thread for minutes, so there are enough for it never to delay another session's call.
_THREADS = ThreadPoolExecutor(max_workers=4096, thread_name_prefix="tool")


def threaded(tool: Callable[[Arguments, Access, Event], Outcome]) -> Runner:
    """A cancel sets the event and waits for the tool, so that nothing of a call happens after it has ended."""

    async def run(arguments: Arguments, access: Access) -> Outcome:
        stop = Event()
        work = asyncio.wrap_future(_THREADS.submit(tool, arguments, access, stop))
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            stop.set()
            with suppress(Exception):
                await work
            raise

    return run
