"""The peers, each through its documented API and in an environment of its own.

LangGraph schedules the graph itself. The others get the best scheduler that a user could write by hand: a task for
each todo, which awaits its parents.
"""

import asyncio
import operator
import tempfile
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Annotated, Any, NamedTuple, TypedDict

from benchmarks.workloads import Todo, Workload, lookup

_STEPS = 10_000  # a limit that no workload reaches


async def by_hand(workload: Workload, answer: Callable[[Todo], Awaitable[str]]) -> list[str]:
    gate, tasks = asyncio.Semaphore(workload.concurrency), dict[str, asyncio.Task[str]]()

    async def run(todo: Todo) -> str:
        await asyncio.gather(*(tasks[parent] for parent in todo.depends_on))
        async with gate:
            return await answer(todo)

    tasks.update({todo.id: asyncio.create_task(run(todo)) for todo in workload.todos})
    return await asyncio.gather(*tasks.values())


async def autogen(workload: Workload, url: str) -> list[str]:
    from autogen_agentchat.agents import AssistantAgent
    from autogen_ext.models.openai import OpenAIChatCompletionClient

    info = {
        "function_calling": True, "vision": False, "json_output": False, "structured_output": False,
        "family": "unknown",
    }  # fmt: skip
    client = OpenAIChatCompletionClient(model="paced", base_url=url, api_key="none", model_info=info)

    async def answer(todo: Todo) -> str:
        agent = AssistantAgent(todo.id, client, tools=[lookup], max_tool_iterations=_STEPS)
        return (await agent.run(task=todo.prompt)).messages[-1].content

    try:
        return await by_hand(workload, answer)
    finally:
        await client.close()


async def openai_agents(workload: Workload, url: str) -> list[str]:
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
    from openai import AsyncOpenAI

    set_tracing_disabled(True)  # by default it sends traces to OpenAI
    client = AsyncOpenAI(base_url=url, api_key="none")
    agent = Agent(name="worker", tools=[function_tool(lookup)], model=OpenAIChatCompletionsModel("paced", client))

    async def answer(todo: Todo) -> str:
        return (await Runner.run(agent, todo.prompt, max_turns=_STEPS)).final_output

    async with client:
        return await by_hand(workload, answer)


class Answers(TypedDict):
    answers: Annotated[list[str], operator.add]


async def langgraph(workload: Workload, url: str) -> list[str]:
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.graph import START, StateGraph

    agent = create_agent(ChatOpenAI(model="paced", base_url=url, api_key="none"), [lookup])

    async def node(todo: Todo, _: Answers) -> Answers:
        return {"answers": [(await agent.ainvoke({"messages": [("user", todo.prompt)]}))["messages"][-1].content]}

    graph = StateGraph(Answers)
    for todo in workload.todos:
        graph.add_node(todo.id, partial(node, todo))
        graph.add_edge(todo.depends_on or START, todo.id)
    config = {"max_concurrency": workload.concurrency, "recursion_limit": _STEPS, "configurable": {"thread_id": "1"}}
    with tempfile.TemporaryDirectory() as folder:
        async with AsyncSqliteSaver.from_conn_string(f"{folder}/checkpoints.db") as saver:
            return (await graph.compile(checkpointer=saver).ainvoke({"answers": []}, config))["answers"]


class Peer(NamedTuple):
    title: str
    run: Callable[[Workload, str], Coroutine[Any, Any, list[str]]]
    requirements: list[str]


PEERS = {
    "autogen": Peer("AutoGen AgentChat", autogen, ["autogen-agentchat", "autogen-ext[openai]"]),
    "openai-agents": Peer("OpenAI Agents SDK", openai_agents, ["openai-agents"]),
    "langgraph": Peer(
        "LangGraph with SQLite",
        langgraph,
        ["langgraph", "langgraph-checkpoint-sqlite", "langchain", "langchain-openai"],
    ),
}
