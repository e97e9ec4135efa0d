// Chooses the view from the URL's fragment, and asks for the token when the server wants one.
//
// A view is a function of the URL's parameters and of a signal, which aborts when the user leaves the view. A third
// argument has the parameters as `URLSearchParams`, for those that may be repeated. A view returns its nodes at once,
// and fills them from `poll` in api.js. A new view needs an entry in `VIEWS` and a link in index.html, and a new file
// must be listed in ../page.rs.

import { get, hasToken, poll, useToken } from "./api.js";
import { empty, field, fill, h, heading, problem } from "./dom.js";
import { fleetView } from "./fleet.js";
import { keysView, keyView } from "./keys.js";
import { messagesView } from "./messages.js";
import { replayView, replaysView } from "./replays.js";
import { runView } from "./run.js";
import { runsView } from "./runs.js";
import { schedulesView } from "./schedules.js";
import { sessionView } from "./session.js";
import { startView } from "./start.js";
import { waitsView } from "./waits.js";

/** By the first part of the path: the `view`, the view of `one` thing if an id follows, and the link to mark. */
const VIEWS = new Map([
  ["runs", { view: runsView, one: runView }],
  ["sessions", { one: sessionView, under: "runs" }],
  ["waits", { view: waitsView }],
  ["schedules", { view: schedulesView }],
  ["keys", { view: keysView, one: keyView }],
  ["replays", { view: replaysView, one: replayView }],
  ["fleet", { view: fleetView }],
  ["messages", { view: messagesView }],
  ["start", { view: startView }],
]);
const main = document.querySelector("main");
let currentView = new AbortController();

function show(content) {
  fill(main, content);
  document.title = `${main.querySelector("h1")?.textContent ?? "Not found"} · Muster`;
}

function markLink(name) {
  const links = document.querySelector(".top nav");
  for (const link of links.children) {
    const isCurrent = link.hash === `#/${name}`;
    link.ariaCurrent = isCurrent ? "page" : null;
    // On a phone the links scroll sideways.
    if (isCurrent) links.scrollLeft = link.offsetLeft - (links.clientWidth - link.offsetWidth) / 2;
  }
}

function route() {
  currentView.abort();
  currentView = new AbortController();
  const { signal } = currentView;
  const [, name, id, search] = /^#?\/?([^/?]*)\/?([^?]*)(.*)$/.exec(location.hash);
  const entry = VIEWS.get(name || "runs");
  const view = id ? entry?.one : entry?.view;
  markLink(entry?.under ?? (name || "runs"));
  try {
    const pairs = new URLSearchParams(search);
    const parameters = { ...Object.fromEntries(pairs), id: decodeURIComponent(id) };
    if (view) show(view(parameters, signal, pairs));
    else show(empty("There is no such page.", h("a", { href: "#/runs" }, "See the runs")));
  } catch (error) {
    show(problem(error));
  }
  refreshHeader(signal);
}

function refreshHeader(signal) {
  const system = document.getElementById("system");
  const open = document.getElementById("open-waits");
  const wake = poll(signal, h("div"), async () => {
    system.textContent ||= (await get("targets", signal)).system;
    const { total } = await get("waits?limit=1", signal);
    Object.assign(open, { textContent: total, hidden: total === 0 });
  });
  addEventListener("settled", wake, { signal });
}

function askForToken() {
  if (currentView.signal.aborted) return;
  currentView.abort();
  const token = h("input", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*", autocomplete: "current-password" });
  const onsubmit = (event) => {
    event.preventDefault();
    useToken(token.value.trim());
    route();
  };
  show(
    h("form.card.gate", { onsubmit },
      heading("Sign in"),
      hasToken() && problem({ message: "That token is wrong." }),
      field("Token", token, "The server's MUSTER_TOKEN. It is kept until this tab is closed."),
      h("button.primary", "Sign in")),
  );
  token.focus();
}

// The fragment names the view, so this link cannot be an ordinary anchor.
document.getElementById("skip").addEventListener("click", (event) => {
  event.preventDefault();
  main.focus();
});
// The second click of a double click would send a signal twice, or settle a wait that has just appeared.
addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.closest(":is(.wait, .schedule, dialog) button")) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });
addEventListener("unauthorized", askForToken);
addEventListener("hashchange", () => {
  route();
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
});
route();
