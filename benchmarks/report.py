"""Samples as Markdown tables and as a plot."""

import os
import platform
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.compare import TITLES, Sample, version


class Measure(NamedTuple):
    unit: str
    of: Callable[[Sample], float]
    digits: int
    best: Callable[[Iterable[float]], float] = min


_RATE = Measure("steps/s", lambda s: s.steps / s.seconds, 0, max)
_OVER_PATH = Measure("time ÷ critical path", lambda s: s.seconds / s.critical_path, 3)
HEADLINES = {"wide": _RATE, "long": _RATE, "dag": _OVER_PATH, "swarm": _OVER_PATH._replace(digits=2)}
_SECONDS = Measure("seconds", lambda s: s.seconds, 2)
_MEMORY = Measure("peak MB", lambda s: s.peak_bytes / 1e6, 0)
_CPU = Measure("CPU ms a step", lambda s: s.cpu_seconds / s.steps * 1000, 2)
_SUPERVISOR = _CPU._replace(of=lambda s: s.supervisor_seconds / s.steps * 1000)


def spread(values: Sequence[float], digits: int) -> str:
    middle, least, most = (f"{pick(values):,.{digits}f}" for pick in (median, min, max))
    return f"{middle} ({least} to {most})" if len(values) > 1 else middle


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def machine(runs: int) -> str:
    return (
        f"Median (least to most) of {runs} run{'s' * (runs > 1)}, on {len(os.sched_getaffinity(0))} "
        f"{platform.machine()} cores with Python {platform.python_version()}."
    )


class Report:
    def __init__(self, samples: Sequence[Sample]) -> None:
        self._samples = samples
        self._runtimes = [name for name in TITLES if any(s.runtime == name for s in samples)]
        self._workloads = [name for name in HEADLINES if any(s.workload == name for s in samples)]

    def _values(self, runtime: str, workload: str, measure: Measure) -> list[float]:
        return [measure.of(s) for s in self._samples if (s.runtime, s.workload) == (runtime, workload)]

    def markdown(self) -> str:
        speeds = self._rows([(name, HEADLINES[name]) for name in self._workloads])
        if "mobula" in self._runtimes and len(self._runtimes) > 1:
            speeds.append(["mobula's speed ÷ the fastest peer's", *map(self._lead, self._workloads)])
        columns = [(name, _CPU if HEADLINES[name] is _RATE else _SECONDS) for name in self._workloads]
        columns += [("swarm", _MEMORY)] * ("swarm" in self._workloads)
        costs = self._rows(columns)
        if "mobula" in self._runtimes and any(measure is _CPU for _, measure in columns):
            cells = (spread(self._values("mobula", name, _SUPERVISOR), 2) if m is _CPU else "" for name, m in columns)
            costs.insert(2, ["of which its supervisor", *cells])
        versions = ", ".join(f"{TITLES[runtime]} {version(runtime)}" for runtime in self._runtimes)
        runs = len(self._samples) // len(self._runtimes) // len(self._workloads)
        note = f"{machine(runs)} Each run of `dag` has another seed. {versions}."
        return "\n\n".join([table(speeds[0], speeds[1:]), table(costs[0], costs[1:]), note])

    def _rows(self, columns: Sequence[tuple[str, Measure]]) -> list[list[str]]:
        return [["", *(f"`{name}`, {measure.unit}" for name, measure in columns)]] + [
            [TITLES[runtime], *(spread(self._values(runtime, name, m), m.digits) for name, m in columns)]
            for runtime in self._runtimes
        ]

    def _lead(self, workload: str) -> str:
        measure = HEADLINES[workload]
        ours, *peers = (median(self._values(runtime, workload, measure)) for runtime in self._runtimes)
        return f"**{ours / max(peers) if measure.best is max else min(peers) / ours:.2f}x**"

    def plot(self, path: str) -> None:
        """A panel for each workload. A bar is the median, and its line spans all runs."""
        import matplotlib
        from matplotlib.figure import Figure

        matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "mobula", "font.size": 9})
        size = (1.6 + 2.4 * len(self._workloads), 1.0 + 0.35 * len(self._runtimes))
        figure = Figure(figsize=size, layout="constrained")
        panels = figure.subplots(1, len(self._workloads), sharey=True, squeeze=False)[0]
        for panel, workload in zip(panels, self._workloads, strict=True):
            measure = HEADLINES[workload]
            for runtime in reversed(self._runtimes):
                values, title = self._values(runtime, workload, measure), TITLES[runtime]
                panel.barh(title, median(values), 0.65, color="#1f6feb" if runtime == "mobula" else "#b6bec7")
                panel.hlines(title, min(values), max(values), color="#24292f", linewidth=1)
                label = f"{median(values):,.{measure.digits}f}"
                panel.annotate(label, (max(values), title), (4, 0), textcoords="offset points", va="center")
            panel.set_title(workload, loc="left", fontweight="bold")
            panel.set_xlabel(f"{measure.unit} ({'more' if measure.best is max else 'less'} is better)", loc="left")
            panel.set_xlim(0, panel.get_xlim()[1] * 1.2)
            panel.set_xticks([])
            panel.tick_params(length=0)
            panel.spines[["top", "right", "bottom"]].set_visible(False)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, metadata={"Date": None})
