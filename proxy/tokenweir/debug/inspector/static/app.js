// The list of exchanges, the send box, and the polling that keeps them current.

import { Detail } from "./detail.js";
import { badge, duration, html, update } from "./dom.js";

const POLL_MS = 400;
const $ = (id) => document.getElementById(id);
const ask = { role: "user", content: "Say hello in five words." };
const SAMPLES = {
  "/v1/chat/completions": { stream: true, messages: [ask] },
  "/v1/completions": { stream: true, max_tokens: 64, prompt: "Once upon a time" },
  "/v1/responses": { stream: true, input: ask.content },
  "/v1/messages": { stream: true, max_tokens: 256, messages: [ask] },
  "/v1/embeddings": { input: "Hello" },
  "/v1/models": null,
};

let overview = { exchanges: [], keys: [], skipped: 0 };
let selected = null;
let sending = null;
let sample = "";
let wake = () => {};

function takeToken() {
  // Out of the address bar, where a screenshot or a bookmark would catch it.
  if (location.hash) sessionStorage.setItem("token", location.hash.slice(1));
  history.replaceState(null, "", location.pathname);
  wake();
}

async function call(path, options = {}) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("token")}` };
  const response = await fetch(`api/${path}`, { ...options, headers });
  if (response.ok) return response;
  throw Object.assign(new Error((await response.json()).error), { status: response.status });
}

const isPressed = (id) => $(id).getAttribute("aria-pressed") === "true";
const press = (id, state) => $(id).setAttribute("aria-pressed", state);

function select(id) {
  if (id !== selected?.id) selected = id ? { id, view: new Detail(edit), isFinal: false } : null;
  wake();
}

function visible() {
  const words = $("filter").value.toLowerCase().split(/\s+/);
  return overview.exchanges.filter(({ id, path, model, backend, key, status, outcome, prompt }) => {
    const text = [id, path, model, backend, key, status, outcome, prompt].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  });
}

function choose(id) {
  press("follow", false);
  select(id);
}

function row(summary) {
  const time = new Date(summary.started * 1000).toLocaleTimeString([], { hour12: false });
  // A running exchange's row is replaced at each poll, which would swallow a click.
  const pick = () => choose(summary.id);
  return html(
    "button.exchange",
    { "data-id": summary.id, pointerdown: pick, click: pick },
    badge(summary),
    html("span.where", {}, summary.model ?? "", html("small", {}, summary.path)),
    html("span.time", {}, duration(summary.seconds)),
    html("span.prompt", {}, summary.prompt),
    html("span.time", {}, time),
  );
}

function showList() {
  update($("list"), visible(), row);
  for (const each of $("list").children) {
    each.setAttribute("aria-current", each.dataset.id === selected?.id);
  }
}

function showNotice(title, text) {
  if ($("detail").querySelector(".notice h2")?.textContent === title) return;
  $("detail").replaceChildren(html("div.notice", {}, html("h2", {}, title), html("p", {}, text)));
}

function showState(kind, text) {
  $("state").className = kind;
  if ($("state").textContent !== text) $("state").textContent = text;
}

async function showSelected() {
  const shown = selected;
  if (!shown) {
    showNotice("No exchange to show", `Point a client at ${overview.url}/v1, or send a request from here.`);
  } else if (!shown.isFinal) {
    const trace = await (await call(`exchanges/${shown.id}`)).json();
    if (shown !== selected) return;
    shown.isFinal = trace.summary.outcome !== null;
    shown.view.show(trace);
    if (!shown.view.node.isConnected) $("detail").replaceChildren(shown.view.node);
  }
}

async function refresh() {
  overview = await (await call("exchanges")).json();
  const skipped = overview.skipped ? ` · ${overview.skipped} not recorded, as too many ran at once` : "";
  showState("live", `Live${skipped}`);
  if (!$("proxy").textContent) offerSample();
  $("proxy").textContent = `${overview.url}/v1`;
  $("key").hidden = !overview.keys.length;
  update($("key"), [...overview.keys, ""], (name) =>
    html("option", { value: name }, name ? `as ${name}` : "no key"),
  );
  const newest = visible()[0]?.id;
  if (isPressed("follow") && newest !== selected?.id) select(newest);
  showList();
  await showSelected();
}

async function poll() {
  for (;;) {
    const woken = new Promise((resolve) => (wake = resolve));
    try {
      if (!document.hidden) await refresh();
    } catch (error) {
      if (error.status === 404) select(null);
      else if (error.status) {
        showState("down", "Locked");
        showNotice("Open the whole link", `${error.message} Each run has a new one.`);
        selected = null;
      } else showState("down", "tokenweir is not answering");
    }
    await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, POLL_MS))]);
  }
}

/** Unless the user has written something of their own. */
function offerSample() {
  const fields = SAMPLES[$("path").value];
  if (fields === undefined || $("body").value !== sample) return;
  const lines = Object.entries({ model: overview.model, ...fields }).map(
    ([name, value]) => `  "${name}": ${JSON.stringify(value).replace(/(":|",)/g, "$1 ")}`,
  );
  $("body").value = sample = fields ? `{\n${lines.join(",\n")}\n}` : "";
}

function edit(path, body) {
  [$("path").value, $("body").value] = [path, body];
  $("body").focus();
}

async function send(event) {
  event.preventDefault();
  if (sending) return sending.abort();
  const [path, body, headers, key] = ["path", "body", "headers", "key"].map((id) => $(id).value.trim());
  sending = new AbortController();
  [$("problem").textContent, $("submit").textContent] = ["", "Stop"];
  try {
    const order = JSON.stringify({ path, body, headers, key });
    const response = await call("send", { method: "POST", body: order, signal: sending.signal });
    $("filter").value = "";
    select(response.headers.get("Exchange-Id"));
    await response.text();
  } catch (error) {
    if (error.name !== "AbortError") $("problem").textContent = `Not sent: ${error.message}`;
  }
  sending = null;
  $("submit").textContent = "Send";
  wake();
}

function moveWithArrows(event) {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const rows = [...$("list").children];
  const next = rows[rows.findIndex((each) => each.dataset.id === selected?.id) + step];
  if (!step || !next) return;
  event.preventDefault();
  next.focus();
  choose(next.dataset.id);
}

$("paths").append(...Object.keys(SAMPLES).map((value) => html("option", { value })));
$("path").addEventListener("input", offerSample);
$("send").addEventListener("submit", send);
$("send").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !sending) send(event);
});
$("show-headers").addEventListener("click", () => {
  $("headers").hidden = isPressed("show-headers");
  press("show-headers", !$("headers").hidden);
});
$("filter").addEventListener("input", () => wake());
$("list").addEventListener("keydown", moveWithArrows);
$("follow").addEventListener("click", () => {
  press("follow", !isPressed("follow"));
  wake();
});
$("clear").addEventListener("click", async () => {
  await call("exchanges", { method: "DELETE" });
  press("follow", true);
  select(null);
});
addEventListener("hashchange", takeToken);
takeToken();
poll();
