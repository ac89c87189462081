// A request and its reply as turns, with what the conversation's last request already had folded away.

import { recall, remember } from "./api.js";
import { apiName, counted, highlighted, html, update } from "./dom.js";

/** Without a last request to compare with, this many turns stay open at each end. */
const [FIRST, LAST] = [2, 3];
const AT_LIMIT = ["length", "max_tokens", "max_output_tokens"];

export class Conversation {
  #switch = html("div.switch", { role: "group", "aria-label": "Side of the proxy" });
  #sides = { client: new Side("client"), backend: new Side("backend") };
  #columns = html("div.columns", {}, this.#sides.client.node, this.#sides.backend.node);
  #shown;
  node = html("div.conversation", {}, this.#switch, this.#columns);

  constructor() {
    for (const name of ["client", "backend", "both"]) {
      const click = () => {
        remember("side", name);
        this.show(...this.#shown);
      };
      this.#switch.append(html("button", { id: `side-${name}`, click }));
    }
  }

  show({ version, sides }, trace, terms) {
    this.#shown = [{ version, sides }, trace, terms];
    const { client, backend } = sides;
    const said = (name) => JSON.stringify([sides[name].turns, sides[name].tools, sides[name].settings, trace.replies[name].turns]);
    const differ = Boolean(backend) && (client.api !== backend.api || said("client") !== said("backend"));
    const chosen = differ ? recall("side", "client") : "client";
    const inApi = ({ api } = {}) => (client.api === backend?.api ? "" : ` (${apiName(api)})`);
    const labels = { client: `Client's side${inApi(client)}`, backend: `Backend's side${inApi(backend)}`, both: "Both" };
    this.#switch.hidden = !differ;
    this.#columns.classList.toggle("both", chosen === "both");
    for (const [name, label] of Object.entries(labels)) {
      Object.assign(this.#switch.querySelector(`#side-${name}`), { textContent: label, ariaPressed: name === chosen });
    }
    for (const [name, side] of Object.entries(this.#sides)) {
      side.node.hidden = chosen !== name && chosen !== "both";
      if (!side.node.hidden) side.show(labels[name], version, sides[name], trace, terms);
    }
  }
}

class Side {
  #name;
  #title = html("h3.side-title");
  #request = html("div");
  #reply = html("div");
  /** What the user has opened or closed, which outlasts the nodes. */
  #opened = new Map();
  #terms = [];
  node = html("div.side", {}, this.#title, this.#request, this.#reply);

  constructor(name) {
    this.#name = name;
  }

  show(title, version, request, { summary, replies }, terms) {
    [this.#title.textContent, this.#terms] = [title, terms];
    update(this.#request, [[version, terms]], () => this.#requestView(request));
    const { outcome, is_silent } = summary;
    update(this.#reply, [[replies[this.#name], outcome, is_silent, terms]], ([reply]) => this.#replyView(reply, summary));
  }

  #requestView({ settings, tools, turns, repeated, raw }) {
    const old = repeated && new Set(repeated);
    const isNew = (path) => Boolean(old) && !old.has(path);
    const pathsOf = ({ paths, blocks }) => [...paths, ...blocks.flatMap(({ result }) => result?.path || [])];
    const isFolded = (turn, place) =>
      old ? !pathsOf(turn).some(isNew) : turns.length > FIRST + LAST + 2 && place >= FIRST && place < turns.length - LAST;
    const runs = [];
    turns.forEach((turn, place) => {
      // A turn that has what is searched for comes out of its fold.
      const folds = isFolded(turn, place) && !this.#holdsTerm(turn.blocks);
      if (folds && runs.at(-1)?.folds) runs.at(-1).turns.push(turn);
      else runs.push({ folds, turns: [turn] });
    });
    const view = (turn) => this.#turn(turn, turn.paths[0], turn.paths[0], pathsOf(turn).some(isNew));
    const fold = ({ turns }) => {
      const count = counted(new Set(turns.flatMap(pathsOf)).size, "message");
      return this.#fold("earlier", `fold ${turns[0].paths[0]}`, old ? `${count}, as in the last request` : `${count} more`, () => turns.map(view));
    };
    return html(
      "div",
      {},
      settings.length > 0 && html("p.settings", {}, settings.map(([name, value]) => html("span", { title: value }, `${name} `, html("b", {}, highlighted(value, this.#terms))))),
      tools.length > 0 && this.#tools(tools),
      runs.map((run) => (run.folds ? fold(run) : view(run.turns[0]))),
      raw && this.#turn({ role: "body", blocks: [{ kind: "other", name: "This is not a JSON object", text: raw }] }, "raw"),
    );
  }

  #tools(tools) {
    const tool = ({ name, description, definition }) =>
      this.#fold("tool", `tool ${name}`, [html("code", {}, highlighted(name, this.#terms)), html("span", {}, description.slice(0, 200))], () => [
        html("p.text", {}, highlighted(description, this.#terms)),
        html("pre", {}, highlighted(definition, this.#terms)),
      ], this.#holdsTerm([description, definition]));
    const label = [html("b", {}, counted(tools.length, "tool")), html("span", {}, tools.map(({ name }) => name).join(", "))];
    return this.#fold("tools-offered", "tools", label, () => tools.map(tool), this.#holdsTerm(tools));
  }

  #replyView({ turns, stop, error, raw }, { outcome, is_silent }) {
    const endings = { null: is_silent ? "" : turns.length ? "Still coming…" : "Still running…", cancelled: "The client hung up" };
    const isBroken = ["failed", "rejected", "lost"].includes(outcome) && turns.length > 0;
    const ending = endings[outcome] ?? (isBroken ? "The reply broke off" : AT_LIMIT.includes(stop) && "It ran into the limit on output");
    const rest = [error && { kind: "error", text: error }, raw && { kind: "other", name: "", text: raw }].filter(Boolean);
    const all = [...turns, ...(rest.length ? [{ blocks: rest }] : [])];
    const place = (number) => [turns.length > 1 && `choice ${number}`, stop].filter(Boolean).join(" · ");
    const views = all.map(({ blocks }, number) => this.#turn({ role: "reply", blocks }, `reply ${number}`, place(number)));
    return html("div", {}, views, ending && html("p.ending", {}, ending));
  }

  #turn({ role, blocks }, key, place, isNew) {
    const head = html("h4", {}, html("span.role", {}, role), isNew && html("span.flag.new", {}, "new"), html("code", {}, place));
    const lines = { system: 6, developer: 6, reply: 60 }[role] ?? 14;
    const views = blocks.map((block, number) => this.#block(block, `${key} ${number}`, lines));
    return html("section.turn", { "data-role": role }, head, views.length ? views : html("p.hint", {}, "Empty"));
  }

  #block(block, key, lines) {
    const { kind, name, text, image } = block;
    switch (kind) {
      case "call": {
        const rows = block.arguments.map(([name, value]) => [html("dt", {}, name), html("dd", {}, this.#text("pre", value, `${key} ${name}`, 8))]);
        const call = html("div.call", {}, html("h5", { title: block.id }, highlighted(name, this.#terms)), html("dl", {}, rows), text && this.#text("pre", text, key, 8));
        return html("div.tool-use", {}, call, block.result && this.#block(block.result, `${key} result`));
      }
      case "result": {
        const views = block.blocks.map((each, number) => this.#block(each, `${key} ${number}`, 8));
        const title = html("h5", { title: block.id }, block.is_error ? "error" : "result", html("code", {}, block.path));
        return html(`div.result.${block.is_error ? "bad" : ""}`, {}, title, views.length ? views : html("p.hint", {}, "Empty"));
      }
      case "image":
        // Only an image that came in the request is drawn. An address stays text, and is not fetched.
        return image
          ? html("figure", {}, html("img", { src: image, alt: "An image in the conversation" }), html("figcaption", {}, text))
          : html("p.address", {}, "An image, not shown: ", html("code", {}, text));
      case "reasoning":
        return html("div.reasoning", {}, html("h5", {}, "reasoning"), text ? this.#text("p.text", text, key, 5) : html("p.hint", {}, "Not readable"));
      case "other":
        return html("div.other", {}, name && html("h5", {}, name), this.#text("pre", text, key, 14));
      default:
        return this.#text(kind === "error" ? "p.text.bad" : "p.text", text, key, lines);
    }
  }

  /** A long text shows its first lines, and a button for the rest. */
  #text(selector, text, key, lines) {
    const start = text.slice(0, lines * 160).split("\n").slice(0, lines).join("\n");
    const rest = text.slice(start.length);
    if (rest.length < 160 && rest.split("\n").length < 4) return html(selector, {}, highlighted(text, this.#terms));
    const [shown, button] = [html(selector), html("button.link.more", { click: () => fill(button.ariaExpanded !== "true") })];
    const fill = (isWhole, isChosen = true) => {
      if (isChosen) this.#opened.set(key, isWhole);
      shown.replaceChildren(...[highlighted(isWhole ? text : `${start} …`, this.#terms)].flat());
      const size = text.includes("\n") ? counted(text.split("\n").length, "line") : counted(text.length, "character");
      Object.assign(button, { textContent: isWhole ? "Show less" : `Show all ${size}`, ariaExpanded: isWhole });
    };
    fill(this.#opened.get(key) ?? this.#holdsTerm(rest), false);
    return html("div", {}, shown, button);
  }

  /** Its content is made only when it is opened, as an agent's history may be megabytes. */
  #fold(kind, key, label, content, startsOpen = false) {
    const fill = () => node.open && node.children.length === 1 && node.append(html("div", {}, content()));
    const summary = html("summary", { click: () => this.#opened.set(key, !node.open) }, label);
    const node = html(`details.fold.${kind}`, { open: this.#opened.get(key) ?? startsOpen, toggle: fill }, summary);
    fill();
    return node;
  }

  #holdsTerm(value) {
    if (!this.#terms.length || !value) return false;
    if (typeof value === "string") return this.#terms.some((term) => value.toLowerCase().includes(term));
    const isShown = ([name]) => !["kind", "image", "path"].includes(name);
    return typeof value === "object" && Object.entries(value).filter(isShown).some(([, each]) => this.#holdsTerm(each));
  }
}
