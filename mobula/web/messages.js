// A team's mail as a sequence diagram, and the form in which a person writes to a member.

import { appender, fill, h, keepAtEnd, onChange, panel } from "./dom.js";
import { levelBadge } from "./format.js";

export function messages(view) {
  const { run, work } = view;
  const [heads, rows] = [h("div.heads"), h("div.mails")];
  const scroller = h("div.scroll", {}, h("div.diagram", {}, heads, rows));
  const form = composer(view);
  let members = [];
  let append;

  const layOut = onChange(() => {
    members = [...work.sessions];
    scroller.style.setProperty("--lanes", members.length + 1);
    const outside = h("div.head.outside", {}, h("strong", {}, "you"), h("small.muted", {}, "and the runtime"));
    fill(heads, outside, members.map(head));
    append = appender(fill(rows), arrow);
    form.offer(members);
  });

  function head(member) {
    const level = h("span");
    const ceiling = h("small.muted", {}, `ceiling ${member.ceiling}`);
    const onclick = () => view.set({ selected: member });
    const element = h("button.head", { onclick }, h("strong", {}, member.name), level, ceiling);
    const draw = onChange((taint, status, selected) => {
      fill(level, levelBadge(taint));
      element.dataset.status = element.title = status;
      element.ariaPressed = selected;
    });
    element.paint = () => draw(member.level, member.ended ?? (member.busy ? "active" : "idle"), member === view.shown);
    return element;
  }

  function arrow({ session_id: id, data, classification }) {
    const [receiver, sender] = [run.sessions.get(id), run.sessions.get(data.sender)];
    const [from, to] = [members.indexOf(sender) + 1, members.indexOf(receiver) + 1];
    const body = data.kind === "message" ? data.text.slice(data.text.indexOf("\n") + 1) : data.text;
    const hidden = run.stored.get(body.match(/^\[(sealed:\w+) /)?.[1]);
    const byPerson = data.kind === "task" || data.key;
    const said = hidden ? `Sealed: ${hidden.level} text` : body.slice(0, 300);
    const element = h(
      "button.mail",
      {
        "data-level": hidden?.level ?? classification,
        "aria-label": `${sender?.name ?? (byPerson ? "you" : "the runtime")} to ${receiver.name}: ${said}`,
        title: said,
        onclick: () => view.set({ selected: receiver }),
      },
      h("span", {}, said),
    );
    element.classList.toggle("back", to < from);
    element.classList.toggle("sealed", Boolean(hidden));
    element.style.setProperty("--from", Math.min(from, to));
    element.style.setProperty("--span", Math.abs(to - from) || 0.5);
    return element;
  }

  /** Over HTTP a message names only a role, and goes to the newest team that has it. */
  function reachable() {
    const newest = [...run.works.values()].findLast((each) => each.kind === "team" && each.status === "running");
    return work.status === "running" && run.result?.status !== "paused" && (view.workId || work === newest);
  }

  const legend = h("div.legend", {}, "An arrow has the colour of its text's level");
  return {
    element: panel("messages", "Messages", legend, scroller, form.element),
    paint() {
      layOut(work.sessions.size);
      for (const element of heads.children) element.paint?.();
      keepAtEnd(scroller, () => append(work.mail));
      form.element.hidden = !reachable();
    },
  };
}

function composer(view) {
  const role = h("select", { "aria-label": "To" });
  const typed = h("input", { placeholder: "Write to a member", "aria-label": "Message", required: true });
  const send = h("button.primary", {}, "Send");
  async function onsubmit(event) {
    event.preventDefault();
    if (await view.act(send, "message", { role: role.value, text: typed.value })) typed.value = "";
  }
  const option = ({ name, kind }) => h("option", { value: name, selected: kind === "lead" }, name);
  return {
    element: h("form.row.composer", { onsubmit }, role, typed, send),
    offer: (members) => fill(role, members.map(option)),
  };
}
