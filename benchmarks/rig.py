"""What every benchmark stands on: a provider, a home of its own, and ways to measure a tree of processes."""

import contextlib
import http.client
import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

from benchmarks.provider import Tally

ROOT = Path(__file__).parent.parent
Reading = TypeVar("Reading")

# These would change what is measured, or send it somewhere.
_FOREIGN = ("MOBULA_", "RAY_ADDRESS", "OTEL_", "OPENAI_", "ANTHROPIC_", "LANGSMITH_", "LANGCHAIN_")


class Rig(NamedTuple):
    url: str
    folder: Path

    @property
    def paced(self) -> str:
        return f"{self.url}/v1"

    def take_tally(self) -> Tally:
        """What the provider has served since this was last called."""
        with contextlib.closing(http.client.HTTPConnection(self.url.removeprefix("http://"))) as connection:
            connection.request("POST", "/tally")
            return Tally(**json.load(connection.getresponse()))


@contextlib.contextmanager
def rig() -> Iterator[Rig]:
    for name in [name for name in os.environ if name.startswith(_FOREIGN) or name.lower().endswith("_proxy")]:
        del os.environ[name]
    usual, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(usual, min(8192, most)), most))  # `swarm` has 1,000 connections
    command = [sys.executable, "-m", "benchmarks.provider"]
    with (
        tempfile.TemporaryDirectory(prefix="bench") as folder,
        subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as provider,
    ):
        os.environ["MOBULA_HOME"] = f"{folder}/home"
        try:
            assert provider.stdout
            yield Rig(provider.stdout.readline().strip(), Path(folder))
        finally:
            provider.kill()


def over_tree(pid: int, read: Callable[[psutil.Process], Reading]) -> dict[int, Reading]:
    root, readings = psutil.Process(pid), {}
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            readings[process.pid] = read(process)
    return readings


def memory(pid: int) -> int:
    """Bytes of proportional set size, which counts a page that several processes share only once."""
    return sum(over_tree(pid, lambda process: process.memory_full_info().pss).values())


def cpu_seconds(pid: int) -> dict[int, float]:
    return over_tree(pid, lambda process: sum(process.cpu_times()[:2]))


def supervisors(pid: int) -> list[int]:
    titles = over_tree(pid, lambda process: " ".join(process.cmdline()))
    return [found for found, title in titles.items() if title.startswith("ray::Supervisor")]
