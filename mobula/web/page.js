// The page around the view: the token, the list of runs, and which of them is open.

import { fill, h, onChange } from "./dom.js";
import { words } from "./format.js";
import { Server, Unauthorised } from "./http.js";
import { Run } from "./run.js";
import { mount } from "./view.js";

const LIST_MS = 2000;
const MOST_RUNS = 200; // in the list; an older one opens by its address

const [list, main] = [document.querySelector("#runs"), document.querySelector("main")];
const when = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", hour: "numeric", minute: "numeric" });
const fragment = () => new URLSearchParams(location.hash.slice(1));
const server = () => new Server(sessionStorage.getItem("token") ?? "");
const addressOf = (runId) => (runId ? `#${new URLSearchParams({ run: runId })}` : location.pathname);
let runs = null;
let leave = () => {};

const drawList = onChange((_, open) => {
  const link = ({ run_id: id, status, title, started_at: started }) =>
    h(
      "a",
      { href: addressOf(id), "data-status": status, "aria-current": id === open, title: `${id}: ${status}` },
      h("strong", {}, title || id),
      h("small", {}, `${words(status)} · ${when.format(new Date(started))}`),
    );
  fill(list, runs.slice(0, MOST_RUNS).map(link));
});

const show = onChange((screen, runId, token) => {
  leave();
  leave = () => {};
  document.title = runId ? `${runId} · mobula` : "mobula";
  if (screen === "token") return fill(main, tokenForm(token));
  if (!runId) return fill(main, noRuns());
  const [run, root, stop] = [new Run(), h("div"), new AbortController()];
  fill(main, root);
  const unmount = mount(root, run, (name, body) => server().act(runId, name, body));
  server().follow(runId, run, stop.signal);
  leave = () => {
    stop.abort();
    unmount();
  };
});

function noRuns() {
  const how = h("p", {}, "Start one with ", h("code", {}, "mobula run"), ", in Python or over HTTP, to see it here.");
  return h("div.empty", {}, h("h1", {}, "No runs yet"), how);
}

function tokenForm(tried) {
  const typed = h("input", { type: "password", "aria-label": "Token", required: true, pattern: "\\s*[!-~]+\\s*" });
  function onsubmit(event) {
    event.preventDefault();
    sessionStorage.setItem("token", typed.value.trim());
    refresh();
  }
  return h(
    "div.empty",
    {},
    h("h1", {}, tried ? "That is not the server's token" : "This page needs the server's token"),
    h("p", {}, "Open the link that ", h("code", {}, "mobula serve"), " printed, or paste the token here."),
    h("form.row", { onsubmit }, typed, h("button.primary", {}, "Open")),
  );
}

async function refresh() {
  if (fragment().has("token")) {
    sessionStorage.setItem("token", fragment().get("token"));
    history.replaceState(null, "", addressOf(fragment().get("run"))); // so that a copied address holds no token
  }
  const token = sessionStorage.getItem("token");
  try {
    if (!token) throw new Unauthorised();
    runs = await server().runs();
  } catch (error) {
    if (error instanceof Unauthorised) show("token", null, token);
    return; // an open run says by itself that the server is away
  }
  if (!fragment().has("run") && runs.length) history.replaceState(null, "", addressOf(runs[0].run_id));
  route();
}

function route() {
  if (!runs || fragment().has("token")) return refresh();
  drawList(JSON.stringify(runs), fragment().get("run"));
  show("run", fragment().get("run"), sessionStorage.getItem("token"));
}

async function poll() {
  if (!document.hidden || !runs) await refresh();
  setTimeout(poll, LIST_MS);
}

addEventListener("hashchange", route);
poll();
