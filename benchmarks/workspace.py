"""What snapshots and checkouts cost on a large workspace: `python benchmarks/workspace.py [FILES]`."""

import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from mobula.runtime.workspace.checkouts import Checkouts
from mobula.runtime.workspace.snapshots import Snapshots


def timed(name: str, action: Callable[[], object]) -> None:
    start = time.perf_counter()
    action()
    print(f"{name:<28}{time.perf_counter() - start:6.2f} s")


def main(count: int, home: Path) -> None:
    workspace, rng = home / "workspace", random.Random(0)
    paths = [f"package{n // 1000}/module{n // 20}/file{n}.py" for n in range(count)]
    for path in paths:
        (workspace / path).parent.mkdir(parents=True, exist_ok=True)
        (workspace / path).write_text(rng.randbytes(1000).hex("\n", 20))
        os.utime(workspace / path, (0, 0))  # files of the last two seconds are always read again

    snapshots, checkouts = Snapshots(home / "run", workspace), Checkouts(home / "run", workspace)
    timed("first snapshot", snapshots.begin)
    timed("open a checkout", lambda: checkouts.open("todo", lambda _: True))
    for path in rng.sample(paths, 100):
        (checkouts.path("todo") / path).write_text("changed\n")
    timed("merge 100 changed files", lambda: checkouts.merge("todo", lambda _: True))
    timed("closing snapshot", snapshots.end)
    timed("later opening snapshot", snapshots.begin)
    snapshots.end()
    timed("diff", snapshots.diff)
    timed("undo", snapshots.undo)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(int(sys.argv[1]) if sys.argv[1:] else 50_000, Path(folder))
