"""Runs one shell command, keeps a bounded part of its output, and leaves no process behind."""

import os
import select
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from threading import Event

from mobula.runtime.processes import kill_group, kill_tree

MAX_COMMAND = 120_000  # bytes; Linux takes 128 KiB in one variable
_HEAD, _TAIL = 6_000, 14_000  # bytes of output; a failure's cause is more often at the end
_POLL_MILLISECONDS = 20

# Standard input is a lifeline: it closes when the caller dies, and the watcher then kills the group. The command comes
# in a variable, since other users can read a process's arguments.
_WRAPPER = """\
{ read -r _; kill -KILL 0; } <&0 >/dev/null 2>&1 & disown; exec </dev/null; \
eval "unset MOBULA_COMMAND; $MOBULA_COMMAND"
"""


def run(
    prefix: Sequence[str], command: str, cwd: str, env: dict[str, str], fds: Sequence[int], stop: Event
) -> tuple[str, int]:
    """The output and exit code of `command`, given a `prefix` that ends in bash. Raises InterruptedError."""
    output, dropped = bytearray(), 0
    with subprocess.Popen(
        [*prefix, "-c", _WRAPPER, "bash"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd=cwd,
        env=env | {"MOBULA_COMMAND": command},
        pass_fds=fds,
        start_new_session=True,
    ) as process:
        assert process.stdout
        pipe, poller = process.stdout.fileno(), select.poll()
        poller.register(pipe, select.POLLIN)
        try:
            while not stop.is_set():
                ended = process.poll() is not None  # something in the background may still hold the pipe
                if ended:
                    kill_group(process.pid)
                if not poller.poll(0 if ended else _POLL_MILLISECONDS):
                    if ended:
                        break
                elif chunk := os.read(pipe, 1 << 16):
                    output += chunk
                    dropped += max(len(output) - _HEAD - _TAIL, 0)
                    del output[_HEAD:-_TAIL]
                else:
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_POLL_MILLISECONDS / 1000)
                        break
            else:
                kill_tree(process.pid)
                raise InterruptedError
        finally:
            kill_group(process.pid)
    if dropped:
        output[_HEAD:_HEAD] = f"\n[{dropped:,} bytes of output left out]\n".encode()
    return output.decode(errors="replace"), process.returncode if process.returncode >= 0 else 128 - process.returncode
