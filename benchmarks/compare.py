"""mobula and its peers side by side: one process at a time, taking turns, so that a slow minute hits all alike."""

import select
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import workloads
from benchmarks.peers import PEERS
from benchmarks.rig import ROOT, Rig, cpu_seconds, memory, supervisors

TITLES = {"mobula": "mobula"} | {name: peer.title for name, peer in PEERS.items()}
_MEMORY_INTERVAL = 0.5  # seconds. Reading it slows a process, so it is read only in `swarm`.


class Sample(NamedTuple):
    runtime: str
    workload: str
    seconds: float
    steps: int
    critical_path: float
    cpu_seconds: float  # of all its processes
    supervisor_seconds: float
    peak_bytes: int


def python_of(runtime: str) -> Path:
    return Path(sys.executable) if runtime == "mobula" else ROOT / ".bench" / runtime / "bin" / "python"


def install() -> None:
    uv = shutil.which("uv")
    for name, peer in PEERS.items():
        python = python_of(name)
        subprocess.run(
            [sys.executable, "-m", "venv", *(["--without-pip"] if uv else []), python.parents[1]], check=True
        )
        pip = [uv, "pip", "install", "--compile", "--python", python] if uv else [python, "-m", "pip", "install"]
        subprocess.run([*pip, "--quiet", *peer.requirements], check=True)
        print(f"Installed {peer.title} {version(name)}.")


def version(runtime: str) -> str:
    package = PEERS[runtime].requirements[0] if runtime in PEERS else "mobula-agents"
    code = f"from importlib.metadata import version; print(version({package!r}))"
    return subprocess.check_output([python_of(runtime), "-c", code], text=True).strip()


def compare(rig: Rig, runtimes: Sequence[str], names: Sequence[str], runs: int) -> Iterator[Sample]:
    """Each run has the next seed, and another runtime goes first."""
    for run in range(runs):
        first = run % len(runtimes)
        for name in names:
            for runtime in (*runtimes[first:], *runtimes[:first]):
                sample = measure(rig, runtime, name, seed=run + 1)
                print(f"run {run + 1}  {name:<6}{runtime:<14}{sample.seconds:7.2f} s", file=sys.stderr)
                yield sample


def measure(rig: Rig, runtime: str, name: str, seed: int) -> Sample:
    workload = workloads.make(name, seed)
    command = [python_of(runtime), "-m", "benchmarks.contestant", runtime, rig.paced, name, str(seed)]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

        def line() -> str:
            assert child.stdout
            return child.stdout.readline() or sys.exit(f"{TITLES[runtime]} failed on `{name}`.")

        line()
        rig.take_tally()
        before, peak = cpu_seconds(child.pid), 0
        print(file=child.stdin, flush=True)
        while name == "swarm" and not select.select([child.stdout], [], [], _MEMORY_INTERVAL)[0]:
            peak = max(peak, memory(child.pid))
        seconds = float(line())
        used = {pid: total - before.get(pid, 0) for pid, total in cpu_seconds(child.pid).items()}
        supervising = sum(used[pid] for pid in supervisors(child.pid))
    if (served := rig.take_tally().requests) != workload.model_calls:
        sys.exit(f"{TITLES[runtime]} made {served} model calls on `{name}`, which has {workload.model_calls}.")
    return Sample(runtime, name, seconds, served, workload.critical_path, sum(used.values()), supervising, peak)
