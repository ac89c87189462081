// A request's way through the proxy: each step with what it changed, and a stream's timeline.

import { counted, duration, html, pluginName, sides, update } from "./dom.js";
import { Timeline } from "./timeline.js";

export class Steps {
  #timeline = new Timeline();
  #sections = html("div");
  #cards = [];
  #opened = new Map();
  node = html("div.steps", {}, this.#sections, this.#timeline.node);

  show(trace) {
    trace.sections.forEach(({ title, steps }, number) => {
      if (!this.#cards[number]) {
        this.#cards[number] = html("div.card");
        this.#sections.append(html("section", {}, html("h3", {}, title), this.#cards[number]));
      }
      const keyed = steps.map((step, place) => [`${number}.${place}`, step]);
      update(this.#cards[number], keyed, ([key, step]) => this.#step(key, step));
    });
    this.#timeline.show(trace);
  }

  #step(key, { who, what, note, verdict, seconds, changes, has_more_changes, message }) {
    const isHook = what.startsWith("on_");
    const said = [isHook && verdict, message?.line, note].filter(Boolean).join(" · ");
    const isQuiet = isHook && !verdict && !changes.length;
    const count = has_more_changes ? `over ${counted(changes.length, "change")}` : counted(changes.length, "change");
    const cells = [
      pluginName(who),
      html("span.what", {}, what),
      html("span.said", {}, said || (changes.length ? count : isHook && what !== "on_finish" ? "no change" : "")),
      html("span.time", {}, seconds === null ? "" : duration(seconds)),
    ];
    const kind = `step.${verdict ?? ""}.${isQuiet ? "quiet" : ""}`;
    if (!changes.length && !message) return html(`div.${kind}`, {}, html("div.row", {}, cells));
    const rows = changes.map(({ path, before, after }) => [html("code.path", {}, path), sides(before, after)]);
    return html(
      `details.${kind}`,
      { open: this.#opened.get(key) ?? changes.length > 0, toggle: ({ target }) => this.#opened.set(key, target.open) },
      html("summary.row", {}, cells),
      changes.length > 0 && html("div.changes", {}, rows),
      has_more_changes && html("p.hint", {}, "… and more"),
      message && messageView(message),
    );
  }
}

export function messageView({ headers, body }, decorate = (text) => text) {
  const lines = headers.map(([name, value]) => `${name}: ${value}`).join("\n");
  return html("div.message", { tabindex: 0 }, lines && html("pre.headers", {}, decorate(lines)), body && html("pre", {}, decorate(body)));
}
