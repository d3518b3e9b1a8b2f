// What waits for a person: a tool call, a text to declassify, a plan or a question.

import { h } from "./dom.js";
import { levelBadge } from "./format.js";
import { exactly } from "./text.js";

const PLAN_EXITS = {
  interactive: "Carry it out",
  autopilot: "Carry it out alone",
  autopilot_fleet: "Carry it out with a fleet",
  exit_only: "Stop here",
};

export function requests(view) {
  const element = h("div.requests", { "aria-live": "polite" });
  const cards = new Map();
  return {
    element,
    paint() {
      for (const [id, shown] of cards) {
        if (view.run.requests.has(id)) continue;
        shown.remove();
        cards.delete(id);
      }
      for (const [id, request] of view.run.requests) {
        if (!cards.has(id)) cards.set(id, element.appendChild(card(view, request)));
      }
      element.hidden = !cards.size;
    },
  };
}

function card(view, { id, kind, summary, details, session, level }) {
  const hint = kind === "question" ? "Your answer" : "If you deny it, say why (optional)";
  const typed = h("input", { placeholder: hint, "aria-label": hint });
  const choice = (style, label, approved, answer) => {
    const onclick = () => view.act(button, "approve", { id, approved, answer: answer ?? typed.value });
    const button = h(`button.${style}`, { onclick }, label);
    return button;
  };
  const deny = (label = "Deny") => choice("plain", label, false);
  const { asks, shown, answers } = {
    tool: () => ({
      asks: [`wants to call ${details.tool}`, levelBadge(level)],
      shown: JSON.stringify(details.arguments, null, 2),
      answers: [typed, choice("primary", "Approve", true, ""), deny()],
    }),
    declassify: () => ({
      asks: ["asks to declassify this text from", levelBadge(details.from), "to", levelBadge(details.to)],
      shown: details.text,
      answers: [typed, choice("primary", "Declassify", true, ""), deny()],
    }),
    plan: () => ({
      asks: ["has a plan", levelBadge(level)],
      shown: summary,
      answers: [
        typed,
        ...details.actions.map((action) =>
          choice(action === details.recommended_action ? "primary" : "plain", PLAN_EXITS[action], true, action),
        ),
        deny("Send it back"),
      ],
    }),
    question: () => ({
      asks: ["has a question", levelBadge(level)],
      shown: summary,
      answers: [
        ...details.choices.map((option) => choice("plain", option, true, option)),
        ...(details.allow_freeform ? [typed, choice("primary", "Answer", true)] : []),
        deny("Skip"),
      ],
    }),
  }[kind]();
  const who = h("button.link", { onclick: () => view.set({ selected: session }) }, session.name);
  return h(
    "section.request",
    { "aria-label": `Request ${id}` },
    h("div.row", {}, who, asks.map((part) => (typeof part === "string" ? h("span", {}, part) : part))),
    exactly(shown),
    details.reason && h("p.muted", {}, `Reason: ${details.reason}`),
    h("div.row", {}, answers),
  );
}
