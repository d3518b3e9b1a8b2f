// A row for each session, with its model calls and tool calls in time. Only the rows in sight are drawn.

import { fill, h, onChange, panel } from "./dom.js";
import { duration } from "./format.js";

const ROW = 24; // pixels, as in the style sheet
const ROWS_DRAWN = 20;
const STEPS = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 86400];
const KINDS = { model: "model", tool: "tool", person: "waiting for a person" };

export function timeline(view) {
  const { run, work } = view;
  const [axis, list] = [h("div.axis"), h("div.lanes")];
  const scroller = h("div.scroll", { onscroll: () => paint() }, list);
  const only = h("input", { type: "checkbox", onchange: narrow });
  const legend = h(
    "div.legend",
    {},
    Object.entries(KINDS).map(([kind, label]) => h("span", { "data-kind": kind }, label)),
    h("span", { "data-kind": "critical" }, "critical path"),
    h("label.row", {}, only, "only"),
  );
  const lanes = new Map();

  const drawAxis = onChange((length, width) => {
    const step = STEPS.find((seconds) => (seconds / length) * width >= 84) ?? length;
    const ticks = Array.from({ length: Math.ceil((length * 0.94) / step) }, (_, index) => index * step);
    fill(axis, ticks.map((at) => place(h("span", {}, duration(at)), at / length)));
    list.style.setProperty("--step", `${(100 * step) / length}%`);
  });

  function narrow() {
    scroller.scrollTop = 0;
    paint();
  }

  function paint() {
    const sessions = view.sessions.filter((session) => !only.checked || view.critical.has(session));
    const end = work.end ?? (view.sessions.some((session) => session.busy) ? run.now : run.clock);
    const length = Math.max(end - work.start, 0.01);
    const first = Math.max(0, Math.min(Math.floor(scroller.scrollTop / ROW) - 2, sessions.length - ROWS_DRAWN));
    const inSight = sessions.slice(first, first + ROWS_DRAWN);
    drawAxis(length, axis.offsetWidth);
    list.style.height = `${sessions.length * ROW}px`;
    for (const [session, element] of lanes) {
      if (inSight.includes(session)) continue;
      element.remove();
      lanes.delete(session);
    }
    inSight.forEach((session, index) => {
      if (!lanes.has(session)) lanes.set(session, list.appendChild(lane(view, session)));
      const element = lanes.get(session);
      element.style.top = `${(first + index) * ROW}px`;
      element.ariaPressed = session === (view.shown?.worker ?? view.shown);
      element.paint(work.start, length);
    });
  }

  return { element: panel("timeline", "Timeline", legend, axis, scroller), paint };
}

/** A lane's elements are kept from one paint to the next, so that a click or a tooltip is never lost. */
function lane(view, session) {
  const [name, life] = [h("span.who", {}, session.name), h("i.life")];
  const track = h("span.track", {}, life);
  const element = h("button.lane", { onclick: () => view.set({ selected: session }) }, name, track);
  const bars = [];
  element.paint = (zero, length) => {
    const stretch = (bar, { start, end }) =>
      place(bar, (start - zero) / length, ((end ?? zero + length) - start) / length);
    name.dataset.level = session.level;
    element.classList.toggle("critical", view.critical.has(session));
    stretch(life, session);
    session.spans.forEach((span, index) => {
      const bar = (bars[index] ??= track.appendChild(h("i", { "data-kind": span.kind })));
      bar.title = span.end === null ? span.label : `${span.label}, ${duration(span.end - span.start)}`;
      bar.classList.toggle("failed", span.failed);
      bar.classList.toggle("critical", view.path.has(span));
      stretch(bar, span);
    });
  };
  return element;
}

function place(element, left, width) {
  element.style.left = `${100 * left}%`;
  if (width !== undefined) element.style.width = `${100 * width}%`;
  return element;
}
