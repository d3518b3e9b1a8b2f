// The notebook's transport: anywidget's messages. `notebook/widget.py` is their other end.

import { fill, h, onChange } from "./dom.js";
import { Run } from "./run.js";
import { mount } from "./view.js";

const UNASKED_MS = 1000; // for the events that the kernel sends unasked, which a reloaded page has missed
const ANSWER_MS = 3000;
const BUSY =
  "The kernel has not answered yet. If a cell is waiting for this run, interrupt it: that stops only the wait, " +
  "and lets your request through.";

export function widget(css) {
  const run = new Run();
  const waiting = new Map();
  let workId = null;

  function initialize({ model }) {
    const catchUp = onChange((after) => model.send({ after }));
    model.on("msg:custom", ({ id, error, value, after, events, work, ...fields }) => {
      if (id) return waiting.get(id)?.(error, value);
      workId = work ?? workId;
      if (after > run.seq) catchUp(run.seq);
      else if (events) run.add(events);
      else run.set(fields);
    });
    const timer = setTimeout(() => run.seq || catchUp(0), UNASKED_MS);
    return () => clearTimeout(timer);
  }

  function render({ model, el }) {
    const act = (name, body, work) =>
      new Promise((resolve, reject) => {
        const id = String(Math.random());
        const timer = setTimeout(() => run.set({ trouble: BUSY }), ANSWER_MS);
        waiting.set(id, (error, value) => {
          waiting.delete(id);
          clearTimeout(timer);
          if (run.trouble === BUSY) run.set({ trouble: null });
          return error ? reject(new Error(error)) : resolve(value);
        });
        model.send({ id, name, body, work });
      });
    // A shadow root keeps the notebook's styles out and ours in. The attribute keeps its shortcuts off our fields.
    const [host, root] = [h("div", { "data-lm-suppress-shortcuts": true }), h("div", {}, "Waiting for the kernel…")];
    const frame = h("div.mobula.widget", {}, root);
    fill(host.attachShadow({ mode: "open" }), h("style", {}, css), frame);
    fill(el, host);

    let unmount;
    const begin = () => workId && (unmount ??= mount(root, run, act, workId));
    run.listeners.add(begin);
    begin();
    const unwatch = followTheme(frame);
    return () => {
      run.listeners.delete(begin);
      unmount?.();
      unwatch();
    };
  }

  return { initialize, render };
}

/** JupyterLab and VS Code each name their theme on the body. Elsewhere the system's applies. */
function followTheme(frame) {
  function match() {
    const { jpThemeLight: lab, vscodeThemeKind: code } = document.body.dataset;
    const light = lab === "true" || code?.includes("light");
    frame.style.colorScheme = light ? "light" : lab || code ? "dark" : "light dark";
  }
  const observer = new MutationObserver(match);
  observer.observe(document.body, { attributes: true });
  match();
  return () => observer.disconnect();
}
