"""The notebooks run, with a scripted model in place of the embedded one, and show what their text says."""

import asyncio
import json
import re
import runpy
from pathlib import Path

import pytest
from support.kernel import WIDGET
from support.provider import call
from support.scripts import cast, echo, steps

from mobula.runtime.store import RunFolder
from mobula.runtime.views.events import read_events

FOLDER = Path(__file__).parents[2] / "notebooks"


@pytest.fixture
def run(provider, monkeypatch):
    """`run(name, script)` gives the text that each cell showed."""
    monkeypatch.setenv("MOBULA_MODEL", "openai:scripted")
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)

    def execute(name, script):
        provider.script = script
        notebook = runpy.run_path(str(FOLDER / "refresh.py"))["executed"](FOLDER / name)
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        assert not [output for output in outputs if output.get("name") == "stderr"]
        return [output.get("text") or output.data["text/plain"] for output in outputs]

    return execute


def test_a_first_fleet(run):
    def read(request):
        return request.new if request.step else call("view", path=request.prompt.split()[1])

    *_, printed, table = run("1_first_fleet.ipynb", cast(Read=read, Combine=echo, Is='{"sentiment": "positive"}'))
    assert printed.startswith("completed") and all(word in printed for word in ("pump", "storm", "printer"))
    assert len(re.findall(r"done +positive", table)) == 4


def test_a_team_with_ceilings(run):
    asks = [call("sessions_send", session_id=role, content="The total?") for role in ("analyst", "intern")]
    reads = steps(call("view", path="hr/pay.txt"), echo)
    script = cast(lead=steps(asks, "Noted."), analyst=reads, intern=reads)
    _, members, refusal, mail, sealed, knowing, status = run("2_team_with_ceilings.ipynb", script)
    assert re.findall(r"[A-Z]{6,}", members) == ["PUBLIC", "CONFIDENTIAL", "PUBLIC"]
    assert refusal.startswith("intern was told") and "To allow it" in refusal
    assert sealed.split()[0] in mail and "48,200" in sealed and "48,200" not in mail
    assert (knowing, status) == ("{'analyst'}", "'completed'")


def test_kill_and_resume(run):
    async def after_the_kill(request):
        while not any(event.type == "session.restarted" for event in read_events(RunFolder.all()[0])):
            await asyncio.sleep(0.02)
        return "Sent."

    script = cast(Call=steps(call("send_invoice", customer="Harbour"), after_the_kill))
    survived, story, outbox, paused, resumed = run("3_kill_and_resume.ipynb", script)
    assert "status='completed'" in survived and "session.restarted" in story and outbox == "['Harbour']"
    assert "status='paused'" in paused and "status='completed'" in resumed and "model_calls=4" in resumed


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_saved_notebook_has_outputs_that_need_no_kernel(path):
    text = path.read_text()
    cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert "<table>" in text and WIDGET not in text and "widget-state" not in text
    assert not re.search(r'"output_type": "error"|"stderr"|/(tmp|home|root|Users)/', text)
