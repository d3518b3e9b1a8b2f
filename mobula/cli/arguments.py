"""The commands and their options."""

from argparse import ArgumentParser


def parser() -> ArgumentParser:
    top = ArgumentParser(
        prog="mobula",
        description="Run teams and fleets of LLM agents as Ray actors.",
        epilog="Exit status: 0 for completed, 2 for bad input, 130 for an interrupt, and 1 otherwise.",
    )
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(module: str, name: str, summary: str, *positional: str, json: str | None = None) -> ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        sub.set_defaults(module=module)
        for argument in positional:
            sub.add_argument(
                argument.strip("?").lower(), metavar=argument.strip("?"), nargs="?" if "?" in argument else None
            )
        if json:
            sub.add_argument("--json", action="store_true", help=f"print {json} as JSON, and nothing else")
        return sub

    run = command("running", "run", "run a job file", "FILE", json="the result")
    fleet = command("running", "fleet", "have a leader split a job among parallel workers", "PROMPT", json="the result")
    ask = command("running", "ask", "ask one agent, which may delegate", "PROMPT", json="the result")
    ask.add_argument("--plan", action="store_true", help="plan with read-only tools, and ask before acting")
    resume = command("running", "resume", "go on with a paused run", "ID", json="the result")
    retry = command(
        "running", "retry", "run the todos that are not done, as FILE corrects them", "ID", "FILE?", json="the result"
    )

    command("reading", "status", "show a run's result so far", "ID", json="the result")
    events = command("reading", "events", "print a run's events as JSON lines", "ID")
    events.add_argument("--follow", action="store_true", help="go on for as long as the run is live")
    command("reading", "runs", "list the stored runs", json="the list")
    command("reading", "audit", "show where a run's data went, and what was refused", "ID", json="one row a line")

    command("steering", "message", "write to a member of a live team", "ID", "ROLE", "TEXT")
    approve = command("steering", "approve", "answer a request that waits for a person", "ID", "REQUEST?")
    approve.add_argument("--deny", action="store_true", help="refuse it")
    approve.add_argument("--answer", default="", metavar="TEXT", help="a reply, a plan's action, or the reason to deny")
    command("steering", "cancel", "stop a run for good", "ID")
    command("changes", "diff", "show what a run changed in its workspace", "ID")
    command("changes", "undo", "take back what a run changed", "ID")

    agents = command("services", "agents", "list the agent types", json="the list")
    up = command("services", "up", "keep a cluster with warm actors, so that runs start at once")
    command("services", "down", "stop the cluster that `up` keeps")
    serve = command("serving", "serve", "serve the HTTP API and the live page")
    serve.add_argument("--port", type=int, default=8700, metavar="P", help="default: %(default)s")
    serve.add_argument("--host", default="127.0.0.1", metavar="H", help="default: %(default)s")
    serve.add_argument("--max-runs", type=int, default=32, metavar="N", help="live at once; default: %(default)s")
    mcp = command("assistant", "mcp", "offer the team and fleet tools to another assistant, over stdio")
    mcp.add_argument(
        "--ceiling", default="INTERNAL", metavar="LEVEL", help="the most that it is shown; default: %(default)s"
    )

    for sub in (run, fleet, ask):
        sub.add_argument("--run-id", metavar="ID", help="name the run")
    for sub in (serve, mcp):
        sub.add_argument(
            "--config", metavar="FILE", help="a job file without work: models, workspace, tools and policy"
        )
    for sub in (run, fleet, ask, serve, mcp):
        sub.add_argument("--model", metavar="M", help="such as openai:gpt-5; by default the job's, then MOBULA_MODEL")
    for sub in (run, fleet, ask, agents, serve, mcp):
        sub.add_argument(
            "--plugin-dir", action="append", default=[], metavar="D", help="load a plugin; may be repeated"
        )
    for sub in (run, fleet, ask, resume, retry, up, serve, mcp):
        sub.add_argument("--address", metavar="A", help="join this Ray cluster")
    for sub in (run, fleet, ask, resume, retry):
        sub.add_argument(
            "--limit", action="append", default=[], metavar="KEY=VALUE", help="set a limit; may be repeated"
        )
    return top
