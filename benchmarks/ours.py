"""mobula, through its public API and with its default settings."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mobula
from benchmarks import workloads
from benchmarks.workloads import PAGE, Workload


@mobula.tool(read_only=True)
async def lookup(key: str) -> str:
    """Look up a key."""
    return PAGE


def model(url: str) -> dict[str, Any]:
    """With room for the longest history, which no peer compacts either."""
    return {"name": "openai:paced", "base_url": url, "context_tokens": 1_000_000}


def fleet(workload: Workload) -> dict[str, Any]:
    todos = [{"id": todo.id, "title": todo.prompt, "depends_on": todo.depends_on} for todo in workload.todos]
    return {"todos": todos, "concurrency": workload.concurrency}


@contextmanager
def session(url: str, **settings: Any) -> Iterator[mobula.Session]:
    with tempfile.TemporaryDirectory() as empty, mobula.Session(model(url), empty, tools=[lookup], **settings) as made:
        yield made


def run(workload: Workload, url: str) -> list[str]:
    with session(url) as made:
        return answers(made.fleet.start(**fleet(workload)).wait(), workload)


def answers(result: mobula.Result, workload: Workload) -> list[str]:
    assert result.status == "completed", result.reason
    assert result.usage.model_calls == workload.model_calls, result.usage
    assert not any(todo.failed_calls for todo in result.todos), "a tool call failed"
    outputs = [todo.output for todo in result.todos]
    assert set(outputs) == {workloads.ANSWER}
    return outputs
