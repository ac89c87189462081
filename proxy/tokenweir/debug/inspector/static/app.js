// Which request is shown, the state of the proxy, and the polling that keeps both current.

import { call, get, recall, remember } from "./api.js";
import { Detail } from "./detail.js";
import { $, clock, counted, html, setText, update } from "./dom.js";
import { List } from "./list.js";
import { SendBox } from "./sendbox.js";

const POLL_MS = 400;
const GOOD_NEWS_MS = 30000;
const NOTHING = { exchanges: [], keys: [], down: [], notices: [], skipped: 0, unread: 0 };

let overview = NOTHING;
/** The `Detail` that is shown. */
let shown = null;
let isSilent = false;
let lastReload = { time: null, seenAt: 0 };
let wake = () => {};

const list = new List({ choose, changed: () => wake() });
const sendBox = new SendBox({ began: choose });
const isFollowing = () => $("follow").getAttribute("aria-pressed") === "true";

function follow(state) {
  $("follow").setAttribute("aria-pressed", state);
  remember("follow", state);
}

/** In a narrow window, the list and the request take turns. */
function showPane(name) {
  document.body.dataset.pane = name;
  remember("pane", name);
}

function select(id) {
  if (id === (shown?.id ?? null)) return;
  shown = id && new Detail(id, { choose, edit: (draft) => sendBox.edit(draft) });
  remember("selected", id);
  list.mark(id);
  wake();
}

function choose(id, opens = true) {
  follow(false);
  select(id);
  if (opens) showPane("detail");
}

function takeToken() {
  const token = location.hash.slice(1);
  // Out of the address bar, where a screenshot or a bookmark would catch it.
  history.replaceState(null, "", location.pathname);
  if (!token || token === sessionStorage.getItem("token")) return;
  sessionStorage.setItem("token", token);
  forgetRun();
  sendBox.forgetRun();
  follow(true);
  wake();
}

function forgetRun() {
  overview = NOTHING;
  select(null);
  showPane("list");
  showOverview();
}

function showNotice(title, text) {
  if ($("detail").querySelector(".notice h2")?.textContent === title) return;
  $("detail").replaceChildren(html("div.notice", {}, html("h2", {}, title), html("p", {}, text)));
}

function showState(kind, text) {
  $("state").className = kind;
  setText($("state"), text);
}

function banners() {
  const { down, reload, silent_workers, skipped } = overview;
  const refused = reload?.reload === "refused";
  if (reload && reload.time !== lastReload.time) lastReload = { time: reload.time, seenAt: Date.now() };
  // A refusal stays until a reload is accepted. The log keeps both.
  const isNews = refused || (reload && Date.now() - lastReload.seenAt < GOOD_NEWS_MS);
  return [
    isSilent && ["bad", "tokenweir is not answering. It has stopped or is frozen, and this is the last that it said."],
    silent_workers && ["bad", `${counted(silent_workers, "worker")} did not answer, so some requests may be missing.`],
    ...down.map(([backend, url]) => ["bad", `Backend ${backend} is down at ${url}.`]),
    isNews && [refused ? "bad" : "good", `${clock(reload.time)} ${refused ? reload.text : "The config was reloaded."}`],
    skipped && ["warn", `${counted(skipped, "request")} went unrecorded, as too many ran at once.`],
  ].filter(Boolean);
}

function showOverview() {
  const rows = overview.exchanges.map((row) => (isSilent ? { ...row, is_silent: true } : row));
  list.show(rows, overview.unread);
  update($("banners"), banners(), ([kind, text]) => html(`p.${kind}`, {}, text));
  const warnings = overview.notices.filter(({ level }) => level !== "INFO").length;
  setText($("show-log"), warnings ? `Log (${warnings})` : "Log");
  update($("notices"), overview.notices, ({ time, level, text }) =>
    html(`p.${level.toLowerCase()}`, {}, html("span.time", {}, clock(time)), html("span", {}, text)),
  );
  return rows;
}

async function refresh() {
  overview = await get(`exchanges?q=${encodeURIComponent(list.query)}`);
  isSilent = false;
  showState("live", "Live");
  setText($("proxy"), `${overview.url}/v1`);
  sendBox.offer(overview);
  list.searched(overview.terms);
  const rows = showOverview();
  // A reply that is still coming, or a page under the pointer, is being read.
  const isHeld = shown && (shown.isRunning || $("detail").matches(":hover"));
  if (isFollowing() && !isHeld) select(list.newest ?? shown?.id ?? null);
  setText($("follow"), isFollowing() && isHeld && shown.id !== list.newest ? "Follow (waiting)" : "Follow");
  const detail = shown;
  if (!detail) {
    return showNotice(
      rows.length ? "Pick a request" : "No requests yet",
      `Point a client at ${overview.url}/v1, or send a request from here.`,
    );
  }
  await detail.refresh(rows, overview.terms);
  if (detail === shown && !detail.node.isConnected) {
    $("detail").replaceChildren(detail.node);
    $("detail").scrollTop = 0;
  }
}

function noteSilence() {
  isSilent = true;
  showState("down", "Not answering");
  showOverview();
  shown?.noteSilence();
}

async function poll() {
  for (;;) {
    const woken = new Promise((resolve) => (wake = resolve));
    try {
      if (!document.hidden) await refresh();
    } catch (error) {
      if (error.status === 401 || error.status === 403) {
        isSilent = false;
        forgetRun();
        showPane("detail");
        showState("down", "Locked");
        showNotice("Open the whole link", `${error.message} Each run has a new one.`);
      } else noteSilence();
    }
    await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, POLL_MS))]);
  }
}

$("follow").addEventListener("click", () => {
  follow(!isFollowing());
  if (isFollowing()) select(list.newest ?? null);
});
for (const sign of ["pointerdown", "wheel", "keydown", "focusin"]) {
  $("detail").addEventListener(sign, () => shown && follow(false), { passive: true });
}
$("back").addEventListener("click", () => {
  showPane("list");
  $("list").focus();
});
$("show-log").addEventListener("click", () => $("log").showModal());
$("clear").addEventListener("click", () => $("confirm").showModal());
$("erase").addEventListener("click", async () => {
  await call("exchanges", { method: "DELETE" }).then(forgetRun, noteSilence);
  follow(true);
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, textarea, select")) return;
  event.preventDefault();
  showPane("list");
  $("search").focus();
});
addEventListener("silence", noteSilence);
addEventListener("hashchange", takeToken);
document.addEventListener("visibilitychange", () => wake());

follow(recall("follow", true));
showPane(recall("pane", "list"));
select(recall("selected", null));
takeToken();
poll();
