"""Driving the `mobula` command, for the figures that a user meets in a shell."""

import contextlib
import json
import os
import pty
import subprocess
import sys
import termios
import time
from collections.abc import Iterator

from benchmarks import ours
from benchmarks.rig import ROOT, Rig
from benchmarks.workloads import Workload

_MOBULA = [sys.executable, "-m", "mobula"]
_BARE_RAY = """
import time, ray

@ray.remote
class Actor:
    def now(self):
        return time.monotonic()

ray.init()
print(ray.get(Actor.remote().now.remote()))
"""


def mobula(*arguments: str, status: int = 0) -> None:
    done = subprocess.run([*_MOBULA, *arguments], cwd=ROOT, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == status, done.stderr


def mobula_on_terminal(*arguments: str) -> None:
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (40, 120))
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    with subprocess.Popen([*_MOBULA, *arguments], cwd=ROOT, env=os.environ | {"TERM": "xterm"}, **streams) as child:
        os.close(terminal)
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while os.read(screen, 2**16):
                pass
        os.close(screen)
    assert child.returncode == 0


@contextlib.contextmanager
def warm_cluster() -> Iterator[None]:
    try:
        mobula("up")
        yield
    finally:
        mobula("down")


def job_file(rig: Rig, workload: Workload, tools: bool = True) -> str:
    path = rig.folder / "job" / "job.json"
    path.parent.mkdir(exist_ok=True)
    job = {"model": ours.model(rig.paced), "tools": ["benchmarks.ours:lookup"] * tools, "fleet": ours.fleet(workload)}
    path.write_text(json.dumps(job))
    return str(path)


def bare_ray_seconds(rig: Rig) -> float:
    """From starting Python to the first answer of one actor."""
    # A stock head listens on every interface and, unless its home has this file, asks cloud metadata addresses.
    (rig.folder / "ray_bootstrap_config.yaml").write_text("{}")
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    environment = os.environ | quiet | {"HOME": str(rig.folder), "RAY_TMPDIR": str(rig.folder)}
    start = time.monotonic()
    done = subprocess.run(
        [sys.executable, "-c", _BARE_RAY], cwd=rig.folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return float(done.stdout.split()[-1]) - start
