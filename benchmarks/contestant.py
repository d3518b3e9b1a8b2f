"""One runtime on one workload, in a process of its own: `python -m benchmarks.contestant NAME URL WORKLOAD SEED`.

It warms up, says so, and waits for a line. Then it prints the seconds that the workload took, and stays until its
input closes, so that its processes can be measured from outside.
"""

import asyncio
import sys
import time
from collections.abc import Callable

from benchmarks import workloads
from benchmarks.peers import PEERS


def runner(name: str, url: str) -> Callable[[workloads.Workload], list[str]]:
    if name == "mobula":
        from benchmarks import ours

        return lambda workload: ours.run(workload, url)
    loop = asyncio.Runner()  # one loop for both runs, since the SDKs keep connections
    return lambda workload: loop.run(PEERS[name].run(workload, url))


def main(name: str, url: str, workload_name: str, seed: str) -> None:
    run, workload = runner(name, url), workloads.make(workload_name, int(seed))
    run(workloads.make("warmup"))
    input("warm\n")
    start = time.perf_counter()
    answers = run(workload)
    seconds = time.perf_counter() - start
    assert answers == [workloads.ANSWER] * len(workload.todos), "a todo has no answer, or a wrong one"
    print(seconds, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
