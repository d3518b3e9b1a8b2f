"""A fleet and a team, with processes killed at random and a provider that fails a fifth of its calls.

CHAOS_KILLS sets how many kills there are, and CHAOS_SEED which. Each round is a new run, until the kills are spent.
"""

import asyncio
import os
import random
import re
import subprocess
import sys
import time
from collections import Counter

import pytest
from support.cli import family, kill, titled
from support.provider import call, error
from support.scripts import of_type, requests_of, role_of, wait_for

from mobula.runtime.store import RunFolder
from mobula.runtime.views.events import read_events
from mobula.runtime.views.result import read_state

KILLS, SEED = int(os.environ.get("CHAOS_KILLS", 6)), int(os.environ.get("CHAOS_SEED", 1))
KILLS_A_ROUND = 10
VICTIMS = ["ray::Worker", "ray::Supervisor", "ray::Member", "everything", "ray::Leader", "ray::Worker"]
ROLES, NOTES = ["lead", "b", "c", "d"], 6

DRIVER = """
import sys, time, mobula
url, folder, run_id, fresh = sys.argv[1:]

def append(line: str) -> str:
    with open(f"{folder}/effects", "a") as file:
        file.write(line + "\\n")
    time.sleep(0.05)
    return "appended"

if not fresh:
    mobula.resume(run_id, tools=[append]).wait()
    sys.exit()
with mobula.Session({"name": "openai:m", "base_url": url}, folder, tools=[append], run_id=run_id) as session:
    todos = [{"id": f"t{n}", "title": f"t{n}", "depends_on": [f"t{n - 10}"] * (n >= 10)} for n in range(50)]
    fleet = session.fleet.start(todos=todos, concurrency=10)
    members = [{"role": r, "description": r, "is_lead": r == "lead", "initial_task": "Go."} for r in ("lead", *"bcd")]
    session.team_create(name="t", task="Pass notes.", members=members).wait()
    fleet.wait()
"""


class Model:
    """Answers only while it has credit, so that a run lasts for as many kills as it is to get."""

    def __init__(self, rng):
        self.rng, self.credit, self.answered = rng, 0, Counter()

    async def __call__(self, request):
        while self.credit <= 0:
            await asyncio.sleep(0.01)
        self.credit -= 1
        await asyncio.sleep(self.rng.uniform(0, 0.05))
        if self.rng.random() < 0.2:
            return error(self.rng.choice([500, 503, 429]))
        name, step = role_of(request), request.step
        self.answered[name, step] += 1
        if name not in ROLES:
            return call("append", line=f"{name} {step}") if step < 2 else f"{name} done"
        note = call("sessions_send", session_id=ROLES[ROLES.index(name) - 1], content=f"note-{name}-{step}.")
        return [note, call("append", line=f"{name} {step}")] if step < NOTES else "Finished."


def play_round(provider, folder, rng, victims):
    model = provider.script = Model(rng)
    provider.requests.clear()
    folder.mkdir()

    def launch(fresh=""):
        return subprocess.Popen([sys.executable, "-c", DRIVER, provider.url, folder, folder.name, fresh])

    driver = launch("fresh")
    try:
        wait_for(lambda: requests_of(provider, "d"))
        for victim in victims:
            model.credit = 180 // len(victims)
            wait_for(lambda: model.credit <= 5)
            time.sleep(rng.uniform(0, 0.1))
            if victim == "everything":
                kill(family(driver.pid))
                driver.wait()
                driver = launch()
            else:
                kill([rng.choice(wait_for(lambda: titled(family(driver.pid), victim)))])  # noqa: B023
        model.credit = 10**6
        assert driver.wait(120) == 0
    finally:
        driver.kill()
    return model


@pytest.mark.timeout(120 + 20 * KILLS)
def test_chaos(provider, tmp_path):
    rng = random.Random(SEED)
    victims = [VICTIMS[n % len(VICTIMS)] for n in range(KILLS)]
    rng.shuffle(victims)
    for first in range(0, KILLS, KILLS_A_ROUND):
        folder = tmp_path / f"round{first}"
        model = play_round(provider, folder, rng, victims[first : first + KILLS_A_ROUND])
        stored = RunFolder.find(folder.name)
        state, events = read_state(stored)[0], list(read_events(stored))
        fleet, team = state.works.values()
        assert (fleet.status, team.status) == ("completed", "completed")
        assert [t.result.text for t in fleet.todos.values()] == [f"t{n} done" for n in range(50)]

        effects = Counter((folder / "effects").read_text().splitlines())
        unknown = sum(event.data.unknown for event in of_type(events, "tool.completed"))
        assert set(effects.values()) == {1} and len(effects) + unknown >= 100 + len(ROLES) * NOTES
        for receiver, sender in zip(ROLES, [*ROLES[1:], "lead"], strict=True):
            heard = re.findall(
                rf"Message from {sender}:\nnote-{sender}-(\d+)\.", requests_of(provider, receiver)[-1].text
            )
            assert heard == [str(n) for n in range(NOTES)]

        # A step is asked for again only if its call was in flight at a kill: requested, with no reply in the journal.
        replied, in_flight, lost = Counter(), set(), Counter()
        for event in events:
            key = state.sessions[event.session_id].name if event.session_id else None
            if event.type == "model.requested":
                lost[key, replied[key]] += key in in_flight
                in_flight.add(key)
            elif event.type in ("model.replied", "model.failed"):
                in_flight.discard(key)
                replied[key] += event.type == "model.replied"
        assert all(count <= 1 + lost[step] for step, count in model.answered.items())
        assert max(lost.values()) <= KILLS_A_ROUND
