// One exchange: its figures, its timeline, and each step with what it changed.

import { badge, duration, html, update } from "./dom.js";
import { Timeline } from "./timeline.js";

export class Detail {
  #title = html("div.title");
  #copy = html("button", { id: "copy", click: () => this.#copyCurl() }, "Copy as curl");
  #edit;
  #facts = html("dl.facts");
  #timeline = new Timeline();
  #sections = html("div");
  #cards = [];
  #opened = new Map();
  #trace;

  /** `edit` is called with the path and body of the client's request. */
  constructor(edit) {
    const click = () => edit(this.#request.line.replace(/^\S+ /, ""), this.#request.body);
    this.#edit = html("button", { id: "edit", click }, "Edit and send");
    const head = html("div.head", {}, this.#title, this.#edit, this.#copy);
    this.node = html("article", {}, head, this.#facts, this.#timeline.node, this.#sections);
  }

  get #request() {
    return this.#trace.sections[0].steps[0].message;
  }

  show(trace) {
    this.#trace = trace;
    const { outcome, status, method, path } = trace.summary;
    update(this.#title, [{ outcome, status }, `${method} ${path}`], (item) =>
      typeof item === "string" ? html("h2", {}, item) : badge(item),
    );
    this.#edit.disabled = !trace.is_request_whole;
    this.#edit.title = trace.is_request_whole ? "" : "Only part of this request is recorded.";
    update(this.#facts, facts(trace.summary), ([name, value]) =>
      html("div", {}, html("dt", {}, name), html("dd", {}, value)),
    );
    this.#timeline.show(trace);
    trace.sections.forEach(({ title, steps }, number) => {
      if (!this.#cards[number]) {
        this.#cards[number] = html("div.card");
        this.#sections.append(html("section", {}, html("h2", {}, title), this.#cards[number]));
      }
      const keyed = steps.map((step, place) => [`${number}.${place}`, step]);
      update(this.#cards[number], keyed, ([key, step]) => this.#step(key, step));
    });
  }

  #step(key, { who, what, note, verdict, seconds, changes, has_more_changes, message }) {
    const isHook = what.startsWith("on_");
    const said = [isHook && verdict, message?.line, note].filter(Boolean).join(" · ");
    const isQuiet = isHook && !verdict && !changes.length;
    const count = `${changes.length}${has_more_changes ? "+" : ""}`;
    const counted = changes.length ? `${count} change${count === "1" ? "" : "s"}` : "no change";
    const cells = [
      html("span.who", { title: who }, who),
      html("span.what", {}, what),
      html("span.said", {}, said || (isHook || changes.length ? counted : "")),
      html("span.time", {}, seconds === null ? "" : duration(seconds)),
    ];
    const kind = `step.${verdict ?? ""}.${isQuiet ? "quiet" : ""}`;
    if (!changes.length && !message) return html(`div.${kind}`, {}, html("div.row", {}, cells));
    const isAnswer = who === "client" && what === "gets" && !this.#trace.tokens_out.length;
    const isOpen = this.#opened.get(key) ?? (changes.length > 0 || isAnswer);
    return html(
      `details.${kind}`,
      { open: isOpen, toggle: ({ target }) => this.#opened.set(key, target.open) },
      html("summary.row", {}, cells),
      changes.length > 0 && html("div.changes", {}, changes.flatMap(changeRows)),
      has_more_changes && html("p.hint", {}, "… and more"),
      message && messageView(message),
    );
  }

  async #copyCurl() {
    let result = this.#trace.curl_lacks_body ? "Copied, without the body" : "Copied";
    await navigator.clipboard.writeText(this.#trace.curl).catch(() => (result = "Not allowed to copy"));
    this.#copy.textContent = result;
    setTimeout(() => (this.#copy.textContent = "Copy as curl"), 2000);
  }
}

function facts(summary) {
  const { input_tokens: read, output_tokens: written } = summary;
  const about = summary.estimated ? "~" : "";
  return Object.entries({
    Model: summary.model,
    Backend: summary.backend,
    Key: summary.key,
    "Tokens in": read?.toLocaleString(),
    "Tokens out": written && about + written.toLocaleString(),
    "First token": summary.ttft && duration(summary.ttft),
    Duration: duration(summary.seconds),
    Id: summary.id,
  }).filter(([, value]) => value);
}

function changeRows({ path, before, after }) {
  const [start, end] = before !== null && after !== null ? sharedEnds(before, after) : [];
  const side = (name, sign, text) => {
    const stop = text?.length - end;
    const marked = () => [text.slice(0, start), html("mark", {}, text.slice(start, stop)), text.slice(stop)];
    return text !== null && html(name, { "data-sign": sign }, start + end > 2 ? marked() : text);
  };
  const sides = html("div.sides", {}, side("del", "−", before), side("ins", "+", after));
  return [html("code.path", {}, path), sides];
}

/** The lengths of the start and the end that two texts share, in whole words. */
function sharedEnds(one, other) {
  const [a, b] = [one, other].map((text) => text.match(/[\p{L}\p{N}]+|./gsu));
  let [start, end] = [0, 0];
  const most = Math.min(a.length, b.length);
  while (start < most && a[start] === b[start]) start++;
  while (start + end < most && a.at(-1 - end) === b.at(-1 - end)) end++;
  return [a.slice(0, start).join("").length, a.slice(a.length - end).join("").length];
}

function messageView({ headers, body }) {
  const lines = headers.map(([name, value]) => `${name}: ${value}`).join("\n");
  return html("div.message", {}, lines && html("pre.headers", {}, lines), body && html("pre", {}, body));
}
