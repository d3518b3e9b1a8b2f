"""Handles and results in a real kernel, and their widget in Chromium."""

import os

import psutil
import pytest
from support.browser import MARKUP, chromium, part, press, tab
from support.cli import family, titled
from support.kernel import WIDGET, started
from support.provider import Provider, call, error, hang
from support.scripts import cast, echo, member, steps, todo, wait_for

# What anywidget does with a widget's module, with `toKernel` and `fromKernel` in place of Jupyter's socket.
HOST = """async (source) => {
  const module = await import(URL.createObjectURL(new Blob([source], { type: "text/javascript" })));
  const widget = await module.default();
  window.toKernel = [];
  const model = { on: (_, listener) => (window.fromKernel = listener), send: (content) => toKernel.push(content) };
  widget.initialize({ model });
  widget.render({ model, el: document.body });
}"""


@pytest.fixture(scope="module")
def model():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def kernel(model, tmp_path_factory):
    variables = {"MOBULA_HOME": str(tmp_path_factory.mktemp("home")), "RAY_ADDRESS": "local"}
    with started(cwd=tmp_path_factory.mktemp("workspace"), env=os.environ | variables) as kernel:
        kernel.run(f"import mobula\nmodel = {model.model}")
        yield kernel


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


class Shown:
    """The widget that a cell gave, in a page. With `missed`, the page is one that was loaded afterwards."""

    def __init__(self, kernel, page, code, missed=False):
        self.kernel, self.page, self.id = kernel, page, kernel.run(code)[WIDGET]["model_id"]
        if missed:
            wait_for(lambda: kernel.drain() or any("result" in message for message in kernel.sent[self.id]))
            kernel.sent[self.id].clear()
        page.evaluate(HOST, kernel.widgets[self.id]["_esm"])

    def until(self, selector):
        def seen():
            self.kernel.drain()
            news, self.kernel.sent[self.id] = self.kernel.sent[self.id], []
            for content in self.page.evaluate("news => (news.forEach(fromKernel), toKernel.splice(0))", news):
                self.kernel.tell(self.id, content)
            return self.page.locator(selector).first.is_visible()

        wait_for(seen)


@pytest.fixture
def show(kernel, browser):
    with tab(browser) as page:
        yield lambda code, **options: Shown(kernel, page, code, **options)
        assert all(url.startswith("blob:") for url in page.requested)


def supervisors(kernel):
    """The runs that are live. A spare actor of the pool has a supervisor's title too, but no journal open."""
    actors = titled(family(kernel.manager.provisioner.pid), "ray::Supervisor")
    try:
        return [actor for actor in actors if any(file.path.endswith("journal.db") for file in actor.open_files())]
    except psutil.Error:
        return supervisors(kernel)


def team_cell(**settings):
    members = [member("lead"), member("writer", initial_task="Go.")]
    return f"team = mobula.Session(model, **{settings}).team_create('desk', 'Lead.', {members})\nteam.wait()\nteam"


def test_running_a_cell_again_leaks_no_actor(kernel, model):
    model.script = cast()
    runs = []
    for _ in range(3):
        kernel.run(team_cell())
        runs.append(kernel.value("team.run_id"))
        wait_for(lambda: len(supervisors(kernel)) == 1)
    kernel.run("from mobula.runtime.views.runs import list_runs")
    statuses = f"[run.status for run in list_runs() if run.run_id in [{', '.join(runs)}]]"
    assert kernel.value(statuses) == "['running', 'completed', 'completed']"
    assert len(titled(family(kernel.manager.provisioner.pid), "ray::Member")) <= 2  # the team's, and a spare


@pytest.mark.parametrize("wait", ["fleet.wait()", "await fleet"])
def test_an_interrupt_stops_the_wait_and_says_how_to_cancel(kernel, model, wait):
    model.script, asked = cast(a=hang()), len(model.requests)
    cell = kernel.begin(f"team = None\nfleet = mobula.Session(model).fleet.start(todos=[{todo('a')}])\n{wait}")
    wait_for(lambda: len(model.requests) > asked)
    kernel.manager.interrupt_kernel()
    said = kernel.finish(cell)["traceback"]
    assert ".cancel()" in said and f"mobula cancel {kernel.value('fleet.run_id')[1:-1]}" in said
    assert kernel.value("fleet.result().status") == "'running'"
    assert kernel.value("fleet.cancel().status") == "'cancelled'"
    kernel.run("run_id, fleet = fleet.run_id, None\nfrom mobula.runtime.store import RunFolder")
    wait_for(lambda: kernel.value("RunFolder.find(run_id).live") == "False")


def test_the_widget_follows_a_fleet_while_a_cell_waits(kernel, model, show):
    model.script = cast(a=MARKUP, b=hang())
    shown = show(f"fleet = mobula.Session(model).fleet.start(todos={[todo('a'), todo('b')]})\nfleet")
    waiting = kernel.begin("fleet.wait()")
    shown.until('[aria-label="a, done"]')
    assert MARKUP in part(shown.page, "Transcript").inner_text() and not shown.page.locator("img, a").count()
    press(shown.page, "Cancel")
    press(shown.page, "Yes, cancel it")
    shown.until("text=The kernel has not answered")
    kernel.manager.interrupt_kernel()
    kernel.finish(waiting)
    shown.until('.name [data-status="cancelled"]')


def test_the_widget_steers_a_team(kernel, model, show):
    model.script = cast(writer=steps("Ready.", call("create", path="draft.txt", file_text="x"), echo))
    shown = show(team_cell(policy={"rules": [{"tool": "create", "action": "ask"}]}))
    shown.until(".composer")
    shown.page.get_by_label("To", exact=True).select_option("writer")
    shown.page.get_by_label("Message", exact=True).fill("Write it.")
    press(shown.page, "Send")
    shown.until(".request")
    press(shown.page, "Approve")
    shown.until('.mail[aria-label^="writer to lead"][aria-label*="draft.txt"]')
    press(shown.page, "Show the diff")
    shown.until(".changes .added")


def test_a_result_shows_after_a_reload_and_its_closed_run_can_be_resumed_and_retried(kernel, model, show):
    model.script = cast(b=error(400))
    todos = [todo("a"), todo("b", depends_on=["a"])]
    code = f"""
with mobula.Session(model, limits={{"max_model_calls": 1}}) as session:
    result = session.fleet.start(todos={todos}).wait()
result"""
    shown = show(code, missed=True)
    shown.until('.name [data-status="paused"]')
    shown.page.get_by_label("max_model_calls").fill("5")
    press(shown.page, "Resume")
    shown.until('.name [data-status="blocked"]')
    model.script = cast()
    kernel.run("from mobula.runtime.store import RunFolder")
    wait_for(lambda: kernel.value("RunFolder.find(result.run_id).live") == "False")
    press(shown.page, "Retry what is not done")
    shown.until('.name [data-status="completed"]')
    wait_for(lambda: kernel.value("RunFolder.find(result.run_id).live") == "False")


def test_only_the_newest_views_keep_a_thread(kernel, model):
    model.script = cast()
    kernel.run("import threading\nresult = mobula.Session(model).send('Hi')\nfor _ in range(30): display(result)")
    wait_for(lambda: kernel.value("sum(t.name == 'mobula-widget' for t in threading.enumerate())") == "16")
