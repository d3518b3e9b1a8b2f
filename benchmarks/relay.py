"""What a step costs when its actor is on another node: `python benchmarks/relay.py`, as root.

The model is scripted and answers at once, and the machines are network namespaces on this one.
"""

import json
import statistics
import sys
from itertools import pairwise
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.nodes import Machine, Network, SharedProvider
from support.provider import call

STEPS, ROUNDS = 100, 5
PROGRAM = '''
import json, sys
import mobula

@mobula.tool(read_only=True)
def echo(n: int) -> str:
    """Say a number."""
    return str(n)

with mobula.Session(model=json.loads(sys.argv[1]), tools=[echo], address="auto") as session:
    for title in sys.argv[2:]:
        assert session.fleet.start(todos=[{"id": "a", "title": title, "tools": ["echo"]}]).wait().status == "completed"
'''


def step_milliseconds(remote: bool) -> list[float]:
    """For each round, the median time from one model request to the next."""
    with Network() as network, SharedProvider(network) as provider:
        provider.script = lambda request: call("echo", n=request.step) if request.step < STEPS else "Done."
        head = Machine(network, "head")
        address = head.start_head(f"--num-cpus={int(not remote)}", "--include-dashboard=false")
        if remote:
            Machine(network, "node").join(address, num_cpus=1)
        head.check("python", "-c", PROGRAM, json.dumps(provider.model), *map(str, range(ROUNDS)))
        rounds = [provider.requests[n * (STEPS + 1) :][: STEPS + 1] for n in range(ROUNDS)]
    return [1000 * statistics.median(b.time - a.time for a, b in pairwise(requests)) for requests in rounds]


if __name__ == "__main__":
    for name, remote in (("the run's own node", False), ("another node", True)):
        times = step_milliseconds(remote)
        print(f"{name}: {statistics.median(times):.2f} ms a step ({min(times):.2f} to {max(times):.2f})")
