// Cancel, resume and retry.

import { fill, h, onChange } from "./dom.js";

const BUDGETS = ["max_model_calls", "max_tokens", "max_cost_usd", "max_seconds"];

export function controls(view) {
  const element = h("div.controls");
  const button = (style, label, onclick) => h(`button.${style}`, { type: "button", onclick }, label);

  function confirmCancel() {
    const sure = button("danger", "Yes, cancel it", async () => {
      await view.act(sure, "cancel");
      draw(view.run.result.status);
    });
    const back = button("plain", "No", () => draw(view.run.result.status));
    fill(element, h("span.muted", {}, "Stop all its agents?"), sure, back);
    back.focus();
  }

  /** A run that a budget paused needs more of it, so each budget that is set can be changed here. */
  function resumeForm() {
    const fields = BUDGETS.filter((name) => name in view.run.limits).map((name) =>
      h("input", { name, type: "number", min: 0, step: "any", required: true, defaultValue: view.run.limits[name] }),
    );
    const go = h("button.primary", {}, "Resume");
    const onsubmit = (event) => {
      event.preventDefault();
      const changed = fields.filter((field) => field.value !== field.defaultValue);
      const limits = Object.fromEntries(changed.map((field) => [field.name, field.valueAsNumber]));
      view.act(go, "resume", changed.length ? { limits } : {});
    };
    return h("form.row", { onsubmit }, fields.map((field) => h("label.row.muted", {}, field.name, field)), go);
  }

  function draw(status) {
    const open = status === "running" || status === "paused";
    const retry = button("primary", "Retry what is not done", () => view.act(retry, "retry"));
    fill(
      element,
      status === "paused" && resumeForm(),
      status && !open && status !== "completed" && view.subject?.kind === "fleet" && retry,
      open && button("plain", "Cancel", confirmCancel),
    );
  }

  const redraw = onChange(draw);
  return { element, paint: () => redraw(view.run.result?.status, view.run.limits, view.subject) };
}
