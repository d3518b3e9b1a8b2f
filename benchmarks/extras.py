"""The figures that have no peer. Each extra yields one reading of each of its figures for every run."""

import shutil
import time
from collections.abc import Callable, Iterator
from statistics import median, quantiles
from typing import NamedTuple

import mobula
from benchmarks import commands, ours, workloads
from benchmarks.rig import Rig


class Reading(NamedTuple):
    figure: str
    value: float
    digits: int = 2
    bar: str = ""


class Plan(NamedTuple):
    rig: Rig
    runs: int
    scale: float  # of the large runs

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))


def mail(plan: Plan) -> Iterator[Reading]:
    """From one member's reply to the next one's model request, as the provider sees both."""

    def relay(members: int, tokens: int, hops: int) -> list[tuple[float, float]]:
        tasks = {n: workloads.token(hops, n, members) for n in range(tokens)}
        roster = [mobula.Member(f"m{n}", "Passes it on.", n == 0, initial_task=tasks.get(n)) for n in range(members)]
        plan.rig.take_tally()
        with ours.session(f"{plan.rig.url}/ring") as session:
            result = session.team_create("ring", "Pass on what you get.", roster).wait()
        passed = plan.rig.take_tally().mail
        assert len(passed) == tokens * hops, result.reason
        return passed

    with commands.warm_cluster():
        relay(8, tokens=8, hops=1)
        for _ in range(plan.runs):
            delays = [(seen - sent) * 1000 for sent, seen in relay(2, tokens=1, hops=200)]
            yield Reading("Mail between two members, median, ms", median(delays), bar="under 5")
            yield Reading("Mail between two members, 95th percentile, ms", quantiles(delays, n=20)[-1])
            # Closing texts go to the lead too. They are not counted here, but they are within max_messages.
            sent, seen = zip(*relay(8, tokens=8, hops=60), strict=True)
            yield Reading("Mail among 8 members, messages/s", len(sent) / (max(seen) - min(sent)), 0, "at least 500")


def start(plan: Plan) -> Iterator[Reading]:
    job = commands.job_file(plan.rig, workloads.flat(1, lookups=0, concurrency=1), tools=False)

    def to_first_request() -> float:
        return _until_first_request(plan.rig, lambda: commands.mobula("run", job))

    for _ in range(plan.runs):
        bare, cold = commands.bare_ray_seconds(plan.rig), to_first_request()
        yield Reading("A bare `ray.init()` and one actor, s", bare)
        yield Reading("`mobula run` to its first model request, s", cold)
        yield Reading("The second ÷ the first", cold / bare, bar="at most 1.3")
    with commands.warm_cluster():
        for _ in range(plan.runs):
            yield Reading("`mobula run` to its first request after `mobula up`, s", to_first_request(), bar="under 1")


def shell(plan: Plan) -> Iterator[Reading]:
    commands.mobula("run", commands.job_file(plan.rig, workloads.make("wide")), "--run-id", "wide")
    orphan = workloads.Todo("a", "Its parent is missing, which is found last of all.", ["b"])
    bad = commands.job_file(plan.rig, workloads.Workload([orphan], 1, 0, 0), tools=False)
    cases = {
        "`mobula --help`": lambda: commands.mobula("--help"),
        "`mobula status` of a run of `wide`": lambda: commands.mobula("status", "wide"),
        "`mobula runs`": lambda: commands.mobula("runs"),
        "An error in a job file": lambda: commands.mobula("run", bad, status=2),
    }
    for _ in range(plan.runs):
        for name, command in cases.items():
            yield Reading(f"{name}, s", _seconds(command), bar="under 0.4")


def growth(plan: Plan) -> Iterator[Reading]:
    """Each todo makes one call, whose result is 2 KB."""
    runs = plan.rig.folder / "home" / "runs"

    def cost(count: int) -> tuple[float, int]:
        shutil.rmtree(runs, ignore_errors=True)
        seconds = _seconds(lambda: ours.run(workloads.flat(count, lookups=1, concurrency=32), plan.rig.paced))
        return seconds, sum(path.stat().st_size for path in runs.glob("*/journal.db*"))

    with commands.warm_cluster():
        cost(32)
        for _ in range(plan.runs):
            costs = {count: cost(count) for count in (plan.scaled(1000), 10 * plan.scaled(1000))}
            for count, (seconds, size) in costs.items():
                yield Reading(f"{count:,} todos, s", seconds)
                yield Reading(f"{count:,} todos, journal KB a todo", size / count / 1000)
            (few, _), (many, _) = costs.values()
            yield Reading("Time for ten times the todos ÷ time for the fewer", many / few, 1, "at most 12")


def resume(plan: Plan) -> Iterator[Reading]:
    """A budget pauses the run, and each resume raises it by a little."""
    steps, more = plan.scaled(100_000), 32
    workload = workloads.flat((steps + more * plan.runs) // 10 + 1, lookups=9, concurrency=32)

    def go_on(budget: int) -> None:
        result = mobula.resume(session.run_id, tools=[ours.lookup], limits={"max_model_calls": budget}).wait()
        assert (result.status, result.usage.model_calls) == ("paused", budget), result.reason

    with commands.warm_cluster(), ours.session(plan.rig.paced, limits={"max_model_calls": steps}) as session:
        assert session.fleet.start(**ours.fleet(workload)).wait().usage.model_calls == steps
        session.close()
        for run in range(1, plan.runs + 1):
            seconds = _until_first_request(plan.rig, go_on, steps + more * run)
            yield Reading(f"Resuming a {steps:,}-step run, to its first model request, s", seconds, bar="under 5")
            seconds = _seconds(lambda: commands.mobula("status", session.run_id))
            yield Reading(f"`mobula status` of a {steps:,}-step run, s", seconds)


def watched(plan: Plan) -> Iterator[Reading]:
    """From the first model request until the user has the result, and has had all events."""
    workload = workloads.flat(plan.scaled(512), lookups=10, concurrency=32)
    job = commands.job_file(plan.rig, workload)

    def with_subscriber() -> None:
        types: list[str] = []
        with ours.session(plan.rig.paced) as session:
            session.on(lambda event: types.append(event.type))
            ours.answers(session.fleet.start(**ours.fleet(workload)).wait(), workload)
        assert types.count("model.replied") == workload.model_calls

    ways = {
        "in Python": lambda: ours.run(workload, plan.rig.paced),
        "in Python with a subscriber": with_subscriber,
        "through `mobula run` in a pipe": lambda: commands.mobula("run", job),
        "through `mobula run` on a terminal": lambda: commands.mobula_on_terminal("run", job),
    }
    with commands.warm_cluster():
        ours.run(workloads.make("wide"), plan.rig.paced)
        for _ in range(plan.runs):
            for name, way in ways.items():
                plan.rig.take_tally()
                way()
                end, tally = time.monotonic(), plan.rig.take_tally()
                assert tally.requests == workload.model_calls
                yield Reading(f"A fleet {name}, steps/s", tally.requests / (end - tally.first_at), 0)


def _seconds(action: Callable[[], object]) -> float:
    begun = time.monotonic()
    action()
    return time.monotonic() - begun


def _until_first_request(rig: Rig, action: Callable[..., object], *arguments: object) -> float:
    rig.take_tally()
    begun = time.monotonic()
    action(*arguments)
    tally = rig.take_tally()
    assert tally.requests
    return tally.first_at - begun


EXTRAS = {extra.__name__: extra for extra in (mail, start, shell, growth, resume, watched)}
