"""A script: `tether.py OWNER_PID COMMAND...` runs a server, and kills its process group when it or its owner ends.

A server need not exit when its input closes, and the kernel's parent-death signal would reach a launcher such as
`npx` but not the server under it.
"""

import os
import signal
import sys
import threading
import time


def watch(owner: int) -> None:
    while os.getppid() == owner:
        time.sleep(0.2)
    os.killpg(os.getpid(), signal.SIGKILL)


def main(owner: int, argv: list[str]) -> None:
    try:
        server = os.posix_spawnp(argv[0], argv, os.environ, setsigdef=[signal.SIGPIPE])
    except OSError as error:
        sys.exit(f"Cannot run {argv[0]!r}: {error.strerror}.")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the group's SIGTERM is for the server
    os.close(0)
    os.close(1)
    threading.Thread(target=watch, args=[owner], daemon=True).start()
    try:
        status = os.waitstatus_to_exitcode(os.waitpid(server, 0)[1])
        print(f"It exited with status {status}.", file=sys.stderr, flush=True)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
