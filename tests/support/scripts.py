"""Small pieces for writing a scripted model, and for reading what a run did."""

import re
import time


def steps(*replies):
    """Gives these replies in turn, and then the last for ever. A reply may be a function of the request."""

    def script(request):
        reply = replies[min(request.step, len(replies) - 1)]
        return reply(request) if callable(reply) else reply

    return script


def role_of(request):
    """A member's role, `leader` for a fleet's, and otherwise the first word of the prompt."""
    if member := re.match(r"You are (\S+) in the team", request.system):
        return member[1]
    return "leader" if request.system.startswith("You lead a fleet") else request.prompt.split()[0]


def cast(**scripts):
    """A script for each agent, by `role_of`. A plain reply stands for itself, and any other agent says `ok`."""

    def script(request):
        own = scripts.get(role_of(request), "ok")
        return own(request) if callable(own) else own

    return script


def echo(request):
    return request.new


def requests_of(provider, role):
    return [request for request in provider.requests if role_of(request) == role]


def of_type(events, kind):
    return [event for event in events if event.type == kind]


def member(role, **fields):
    return {"role": role, "description": f"The {role}.", "is_lead": role == "lead", **fields}


def todo(name, **fields):
    return {"id": name, "title": name, **fields}


def reference_in(text):
    return re.search(r"sealed:[0-9a-f]{16}", text)[0]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value
