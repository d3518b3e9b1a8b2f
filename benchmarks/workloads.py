"""The timed workloads, the same for every runtime. The peers' environments import this, so it needs no library."""

import random
from typing import NamedTuple

PAGE = "lorem ipsum dolor sit amet " * 76  # a 2 KB tool result
ANSWER = "finished"
COMPARED = ("wide", "long", "dag", "swarm")


class Todo(NamedTuple):
    id: str
    prompt: str
    depends_on: list[str]


class Workload(NamedTuple):
    todos: list[Todo]
    concurrency: int
    model_calls: int
    critical_path: float  # the seconds that model time alone forces


async def lookup(key: str) -> str:
    """Look up a key."""
    return PAGE


def make(name: str, seed: int = 1) -> Workload:
    """Only `dag` depends on the seed."""
    return {
        "warmup": lambda: flat(32, lookups=1, concurrency=32),
        "wide": lambda: flat(128, lookups=10, concurrency=32),
        "long": lambda: flat(2, lookups=150, concurrency=2),
        "swarm": lambda: flat(1000, lookups=4, concurrency=1000, delay=1.0),
        "dag": lambda: layered(seed),
    }[name]()


def flat(count: int, *, lookups: int, concurrency: int, delay: float = 0) -> Workload:
    todos = [Todo(f"t{n}", _prompt(lookups, delay), []) for n in range(count)]
    return Workload(todos, concurrency, count * (lookups + 1), (lookups + 1) * delay)


def layered(seed: int, layers: int = 6, width: int = 12, lookups: int = 2) -> Workload:
    """Durations are heavy-tailed, and each todo below the first layer has one or two parents."""
    rng, todos, finish = random.Random(seed), [], dict[str, float]()
    for layer in range(layers):
        for n in range(width):
            delay = round(min(rng.lognormvariate(-1.8, 1.0), 1.5), 3)
            parents = [f"l{layer - 1}n{p}" for p in rng.sample(range(width), rng.choice((1, 2)))] if layer else []
            todos.append(Todo(f"l{layer}n{n}", _prompt(lookups, delay), parents))
            finish[todos[-1].id] = max((finish[parent] for parent in parents), default=0) + (lookups + 1) * delay
    return Workload(todos, len(todos), len(todos) * (lookups + 1), max(finish.values()))


def token(hops: int, holder: int, members: int, sent_at: float = 0) -> str:
    """Mail that the members `m0`, `m1`… of a team pass round their ring, `hops` more times."""
    return f"@token={hops},{holder},{members},{sent_at:.6f}"


def _prompt(lookups: int, delay: float) -> str:
    return f"Look things up. @steps={lookups} @delay={delay}"
