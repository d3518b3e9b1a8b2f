"""Runs the user's own programs, which start in a workspace that models write to."""

import asyncio
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import cast

from mobula.runtime.processes import kill_tree

LARGEST_OUTPUT = 4 << 20
_DRAIN_SECONDS = 1.0
_SCRIPT = re.compile(r"\.(sh|bash|py|[cm]?[jt]s|rb|pl|php|jar)$")


def scripts_in(argv: Iterable[str], cwd: str) -> set[str]:
    """The real paths of the programs that a command line names, whether or not they exist yet."""
    words = {word for text in argv for word in (text, *re.split(r"[\s;&|<>()]+", re.sub("[\"']", "", text)))}
    paths = {
        os.path.realpath(os.path.join(cwd, word))
        for word in words
        if "\0" not in word and "$" not in word and (" " not in word or os.path.exists(os.path.join(cwd, word)))
    }
    return {path for path in paths if _SCRIPT.search(path) or (os.path.isfile(path) and os.access(path, os.X_OK))}


def import_guard(argv: Sequence[str]) -> dict[str, str]:
    """`python -c` and `python -m` import from the current folder first, where a model may have left a json.py."""
    inline = re.search(r"python[\d.]*[\"']?\s+(-[a-zA-Z]+\s+)*(-[a-zA-Z]*[cm]\b|-\s|<<)", " ".join(argv))
    return {"PYTHONSAFEPATH": "1"} if inline else {}


class _Output(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.streams = {1: bytearray(), 2: bytearray()}
        self.ended, self.drained = asyncio.Event(), asyncio.Event()
        self.overflowed = False

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if len(self.streams[fd]) + len(data) <= LARGEST_OUTPUT:
            self.streams[fd] += data
        elif fd == 1:
            self.overflowed = True
            self.ended.set()

    def process_exited(self) -> None:
        self.ended.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()


async def run(argv: Sequence[str], stdin: bytes, cwd: str, env: Mapping[str, str]) -> tuple[int, str, str]:
    """The exit status, output and errors. When cancelled, it kills the program and all that the program started."""
    transport, output = await asyncio.get_running_loop().subprocess_exec(
        _Output, *argv, cwd=cwd, env=dict(env), start_new_session=True
    )
    try:
        pipe = cast(asyncio.WriteTransport, transport.get_pipe_transport(0))
        with suppress(OSError, RuntimeError):  # it may have ended already, without reading
            pipe.write(stdin)
            pipe.write_eof()
        await output.ended.wait()
        if not output.overflowed:
            await _drain(output)
        if output.overflowed:
            raise ValueError(f"it printed more than {LARGEST_OUTPUT >> 20} MB")
        stdout, stderr = (stream.decode("utf-8-sig", "replace").strip() for stream in output.streams.values())
        return transport.get_returncode() or 0, stdout, stderr
    except BaseException:
        kill_tree(transport.get_pid())
        await _drain(output)
        raise
    finally:
        transport.close()


async def _drain(output: _Output) -> None:
    """Bounded, since something that the program left in the background may hold its pipes open."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_DRAIN_SECONDS):
            await output.drained.wait()
