// One request: its figures, what went wrong, and its conversation, steps and JSON as tabs.

import { get, recall, remember } from "./api.js";
import { Conversation } from "./conversation.js";
import { badge, duration, highlighted, html, pluginName, sides, update } from "./dom.js";
import { rowContent } from "./list.js";
import { Steps, messageView } from "./steps.js";

const isClient = (who) => who === "client" || who === "(plugin)";
const TABS = { conversation: "Conversation", steps: "Steps", json: "JSON" };
const CAUSES = { moved: "it went to another replica", evicted: "the server had evicted it" };

export class Detail {
  #actions;
  #trace = null;
  #turns = { version: null, sides: null };
  #terms = [];
  #isGone = false;
  #fault = null;
  #title = html("div.title");
  #facts = html("dl.facts");
  #outcome = html("p.outcome", { role: "status" });
  #findings = html("div.findings");
  #further = html("div.further");
  #edit = html("button", { id: "edit", click: () => this.#editAndSend() }, "Edit and send");
  #copy = html("button", { id: "copy", click: () => this.#copyCurl() }, "Copy as curl");
  #tabs = html("div.tabs", { role: "tablist", keydown: (event) => this.#moveTab(event) });
  #conversation = new Conversation();
  #steps = new Steps();
  #panels = { conversation: this.#conversation.node, steps: this.#steps.node, json: html("div.json") };

  /** `choose` is called with the id of another request, and `edit` with a draft of this one. */
  constructor(id, actions) {
    [this.id, this.#actions] = [id, actions];
    for (const [name, label] of Object.entries(TABS)) {
      const attributes = { id: `tab-${name}`, role: "tab", click: () => this.#openTab(name) };
      this.#tabs.append(html("button", attributes, label, html("small")));
      Object.assign(this.#panels[name], { role: "tabpanel", ariaLabel: label });
    }
    const head = html("div.head", {}, this.#title, this.#edit, this.#copy);
    const above = [head, this.#outcome, this.#facts, this.#findings, this.#further];
    this.node = html("article", {}, above, this.#tabs, Object.values(this.#panels));
  }

  get isRunning() {
    return this.#trace?.summary.outcome === null && !this.#trace.summary.is_silent && !this.#isGone && !this.#fault;
  }

  /** `rows` are all those of the list, and `terms` what is searched for. */
  async refresh(rows, terms) {
    const row = rows.find(({ id }) => id === this.id);
    const hasChanged = !this.#trace?.is_final && !this.#isGone && !this.#fault;
    if (hasChanged) await this.#fetch();
    if (this.#fault) return this.#showNotice("This request cannot be shown", this.#fault);
    if (!this.#trace) return this.#showNotice("This request is no longer kept");
    this.#isGone ||= this.#trace.is_final && !hasChanged && !row;
    this.#trace.summary.is_silent = row?.is_silent || this.#isGone;
    this.#showHead(rows);
    if (hasChanged || terms.join("\n") !== this.#terms.join("\n")) {
      this.#terms = terms;
      this.#openTab(recall("tab", "conversation"));
    }
  }

  noteSilence() {
    if (!this.#trace) return;
    this.#trace.summary.is_silent = true;
    this.#showTitle();
    this.#openTab(recall("tab", "conversation"));
  }

  async #fetch() {
    try {
      const trace = await get(`exchanges/${this.id}`);
      const version = [trace.versions, trace.summary.attempts, trace.summary.previous, trace.is_final].join();
      if (version !== this.#turns.version) this.#turns = { version, sides: await get(`exchanges/${this.id}/conversation`) };
      this.#trace = trace;
    } catch (error) {
      if (error.status === 404) this.#isGone = true;
      else if (error.status === 500) this.#fault = error.message;
      else throw error;
    }
  }

  #showNotice(title, text) {
    update(this.node, [title], () => html("div.notice", {}, html("h2", {}, title), text && html("p", {}, text)));
  }

  #showTitle() {
    const { outcome, status, is_silent, method, path } = this.#trace.summary;
    update(this.#title, [{ outcome, status, is_silent }, `${method} ${path}`], (item) =>
      typeof item === "string" ? html("h2", {}, item) : badge(item),
    );
  }

  #showHead(rows) {
    const trace = this.#trace;
    const { summary, not_replayable } = trace;
    this.#showTitle();
    const hindrance = this.#isGone ? "The proxy no longer keeps this request." : null;
    [this.#edit.disabled, this.#edit.title] = [Boolean(hindrance ?? not_replayable), hindrance ?? not_replayable ?? ""];
    [this.#copy.disabled, this.#copy.title] = [this.#isGone, hindrance ?? ""];
    const relatives = {
      "Made for": rows.find(({ id }) => id === summary.parent),
      "Last turn": rows.find(({ id }) => id === summary.previous),
      "Next turn": rows.findLast(({ previous }) => previous === this.id),
    };
    const links = Object.entries(relatives).flatMap(([name, row]) => (row ? [[name, "Open", row.id]] : []));
    update(this.#facts, [...facts(summary), ...links], ([name, value, id]) => {
      const link = id && html("button.link", { "aria-label": name, click: () => this.#actions.choose(id) }, value);
      return html("div", {}, html("dt", {}, name), html("dd", {}, link || value));
    });
    update(this.#findings, [...problems(trace), ...(trace.finding ? [trace.finding] : [])], (item) =>
      item.cause ? missView(item) : problemView(item),
    );
    const further = rows.filter(({ parent }) => parent === this.id).toReversed();
    update(this.#further, further.length ? ["Further requests that plugins made", ...further] : [], (row) =>
      row.id ? html("button.exchange", { click: () => this.#actions.choose(row.id) }, rowContent(row, [])) : html("h3", {}, row),
    );
    const changed = trace.sections.flatMap(({ steps }) => steps).filter((step) => step.what.startsWith("on_") && step.changes.length);
    const plugins = new Set(changed.map(({ who }) => who)).size;
    this.#tabs.querySelector("#tab-steps small").textContent = plugins ? `${plugins} ${plugins > 1 ? "plugins" : "plugin"} changed it` : "";
  }

  #openTab(open) {
    remember("tab", open);
    for (const [name, panel] of Object.entries(this.#panels)) {
      panel.hidden = name !== open;
      Object.assign(this.#tabs.querySelector(`#tab-${name}`), { ariaSelected: name === open, tabIndex: name === open ? 0 : -1 });
    }
    if (open === "conversation") this.#conversation.show(this.#turns, this.#trace, this.#terms);
    else if (open === "steps") this.#steps.show(this.#trace);
    else {
      update(this.#panels.json, bodies(this.#trace).map((each) => [...each, this.#terms]), ([title, message, terms]) =>
        html("section", {}, html("h3", {}, title, html("code", {}, message.line)), messageView(message, (text) => highlighted(text, terms))),
      );
    }
  }

  #moveTab(event) {
    const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    const tabs = [...this.#tabs.children];
    if (!step) return;
    const next = tabs.at((tabs.indexOf(event.target) + step) % tabs.length);
    next.focus();
    next.click();
  }

  #say(kind, ...text) {
    this.#outcome.className = `outcome ${kind}`;
    this.#outcome.replaceChildren(...text);
  }

  async #editAndSend() {
    await get(`exchanges/${this.id}/draft`).then(this.#actions.edit, (error) => this.#say("bad", `It cannot be edited: ${error.message}`));
  }

  async #copyCurl() {
    try {
      const { command, caveats } = await get(`exchanges/${this.id}/curl`);
      const isCopied = await navigator.clipboard.writeText(command).then(() => true, () => false);
      const said = [isCopied ? "Copied." : "The browser would not copy it, so here it is.", ...caveats].join(" ");
      this.#say(isCopied && !caveats.length ? "good" : "warn", said, isCopied ? "" : html("pre", {}, command));
    } catch (error) {
      this.#say("bad", `Not copied: ${error.message}`);
    }
  }
}

function facts(summary) {
  const { input_tokens: read, cached_tokens: cached, output_tokens: written } = summary;
  return Object.entries({
    Model: summary.model,
    Backend: summary.backend,
    Key: summary.key,
    "Tokens in": read?.toLocaleString(),
    Cached: cached !== null && `${cached.toLocaleString()}${read ? ` (${Math.floor((100 * cached) / read)}%)` : ""}`,
    "Tokens out": written && (summary.estimated ? "~" : "") + written.toLocaleString(),
    "First token": summary.ttft && duration(summary.ttft),
    Duration: duration(summary.seconds),
    Id: summary.id,
  }).filter(([, value]) => value);
}

function problems({ summary, sections, replies, is_shortened }) {
  const all = sections.flatMap(({ title, steps }) =>
    steps
      .filter(({ who, verdict }) => !isClient(who) && (verdict === "failed" || verdict === "refused"))
      .map(({ who, what, verdict, note }) => ({
        kind: verdict === "failed" ? "bad" : "warn",
        who,
        what: what.startsWith("on_") ? `${verdict} in ${what}` : what === "receives" ? "got a broken stream" : verdict,
        where: title.startsWith("Attempt") ? title.split(":")[0].toLowerCase() : "",
        note,
      })),
  );
  // A stream that breaks is both its attempt's failure and the reply's.
  const found = all.filter(({ note }, place) => !place || note !== all[place - 1].note || all[place].where);
  const add = (kind, what, note) => found.push({ kind, what, note });
  if (!found.length && replies.client.error) add(summary.outcome === "rejected" ? "warn" : "bad", `The client got ${summary.status}`, replies.client.error);
  if (summary.outcome === "lost") add("bad", "Lost", "The worker that served this request ended before the request did.");
  if (is_shortened) add("warn", "Shortened", "This request was too large to keep whole.");
  return found;
}

function problemView({ kind, who, what, where, note }) {
  return html(`div.finding.${kind}`, {}, html("h3", {}, who && pluginName(who), html("span", {}, what, where && ` on ${where}`)), html("p", {}, note));
}

function missView({ cause, text, who, before, after }) {
  const names = { client: "the client", "(proxy)": "the proxy", "(plugin)": "the plugin that asked" };
  const blame = who ? [names[who] ? html("span", {}, names[who]) : pluginName(who), html("span", {}, "changed the prompt")] : html("span", {}, CAUSES[cause]);
  const title = html("h3", {}, html("span", {}, "Cache miss:"), blame);
  const said = html("p", {}, `${text[0].toUpperCase()}${text.slice(1)}.`);
  return html("div.finding.warn.miss", {}, title, said, (before ?? after) !== null && sides(before, after));
}

/** The request and the reply, on both sides of the proxy. */
function bodies({ sections }) {
  const steps = sections.flatMap((section) => section.steps).filter((step) => step.message);
  const last = (holds) => steps.findLast(holds)?.message;
  return Object.entries({
    "The client sent": steps[0].message,
    "The backend got": last(({ who, what }) => !isClient(who) && what === "gets"),
    "The chain received": last(({ what }) => what === "receives"),
    "The client got": last(({ who, what }) => isClient(who) && what !== "sends"),
  }).filter(([, message]) => message);
}
