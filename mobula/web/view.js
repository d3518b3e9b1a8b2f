// The live view of one run, which the page and the notebook widget share.

import { criticalPath } from "./activity.js";
import { fill, h, onChange } from "./dom.js";
import { graph } from "./graph.js";
import { header } from "./header.js";
import { messages } from "./messages.js";
import { changes, output, refusals } from "./outcome.js";
import { requests } from "./requests.js";
import { timeline } from "./timeline.js";
import { transcript } from "./transcript.js";

const PAINT_MS = 100; // however fast events come
const TICK_MS = 500; // for the clock, while none do

/**
 * Show `run` in `root`, and return how to stop. `act(name, body, shownWork)` steers the run, or rejects with why not.
 * With `workId`, the view is of that fleet, team or turn, and of what it starts.
 *
 * Each part is a function of the shared `view` that returns `{element, paint}`.
 */
export function mount(root, run, act, workId = null) {
  const problem = h("p.notice.bad", { role: "alert", hidden: true });
  const view = {
    run, workId,
    chosenWork: null, selected: null, // by the reader
    subject: null, work: null, shown: null, sessions: [], path: new Set(), critical: new Set(), // by `paint`
    set(fields) {
      Object.assign(view, fields);
      paint();
    },
    /** Resolves to `{value}`, or to null once it has shown why the run refused. */
    async act(button, name, body = {}) {
      button.disabled = problem.hidden = true;
      try {
        return { value: await act(name, body, view.work.id) };
      } catch (error) {
        Object.assign(problem, { textContent: error.message, hidden: false });
        return null;
      } finally {
        button.disabled = false;
      }
    },
  };
  const [top, asked, side] = [header(view), requests(view), [transcript(view), refusals(view)]];
  const main = h("div.main");
  const always = [output(view), changes(view)];
  let parts = [];
  const arrange = onChange((work) => {
    const picture = { fleet: [graph], team: [messages] }[work.kind] ?? [];
    parts = [...[...picture, timeline].map((part) => part(view)), ...always];
    fill(main, parts.map((part) => part.element));
    view.selected = null;
  });

  let timer = null;
  function paint() {
    view.subject = run.works.get(workId) ?? (workId ? null : run.latest); // the work that the result is of
    view.work = view.chosenWork ?? view.subject;
    if (view.work) {
      arrange(view.work);
      view.sessions = run.sessionsOf(view.work);
      view.path = criticalPath(view.sessions, view.work.start, view.work.end ?? Infinity);
      view.critical = new Set([...view.path].map((span) => span.session));
      view.shown = asTodo(view.selected ?? view.work.head ?? view.sessions[0]);
    }
    for (const part of [top, asked, ...parts, ...side]) part.paint();
    root.dataset.status = run.result?.status ?? "";
  }
  function schedule() {
    timer ??= setTimeout(() => {
      timer = null;
      paint();
    }, PAINT_MS);
  }

  root.classList.add("view");
  const columns = h("div.columns", {}, main, h("div.side", {}, side.map((part) => part.element)));
  fill(root, top.element, problem, asked.element, columns);
  const ticks = setInterval(() => run.result?.status === "running" && schedule(), TICK_MS);
  const resizes = new ResizeObserver(schedule);
  resizes.observe(root);
  run.listeners.add(schedule);
  paint();
  return () => {
    run.listeners.delete(schedule);
    resizes.disconnect();
    clearInterval(ticks);
    clearTimeout(timer);
  };
}

/** A worker stands for its todo, so that choosing either marks both. */
function asTodo(chosen) {
  const todo = chosen?.kind === "worker" && chosen.work.todos.get(chosen.name);
  return todo && todo.worker === chosen ? todo : chosen;
}
