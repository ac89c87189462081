// The list of requests, with its search and filters.

import { recall, remember } from "./api.js";
import { $, apiName, arrange, badge, clock, counted, duration, highlighted, html, onEdit, setText, update } from "./dom.js";

const SWITCHES = {
  failed: (row) => row.is_failure,
  retried: (row) => row.attempts > 1,
  missed: (row) => row.miss,
};
const CHOICES = { key: (row) => [row.key], model: (row) => [row.model], backend: (row) => row.backends };
const MISSES = { changed: "prompt changed", moved: "other replica", evicted: "evicted" };

export class List {
  #fields = $("filters").elements;
  #filters = recall("filters", {});
  #choose;
  #all = [];
  #unread = 0;
  #visible = [];
  #terms = [];
  #selected = null;
  /** A row's node lasts while its request runs, or it would lose a click that is under way. */
  #nodes = new Map();

  /** `choose` is called with a request's id, and `changed` when the search needs the server. */
  constructor({ choose, changed }) {
    this.#choose = choose;
    const refilter = () => {
      remember("filters", this.#filters);
      this.show(this.#all, this.#unread);
      changed();
    };
    onEdit($("filters"), ({ target }) => {
      this.#filters[target.name] = target.type === "checkbox" ? target.checked : target.value;
      refilter();
    });
    $("show-all").addEventListener("click", () => {
      this.#filters = {};
      this.#fillIn();
      refilter();
    });
    $("filters").addEventListener("submit", (event) => event.preventDefault());
    $("list").addEventListener("keydown", (event) => this.#move(event));
    this.#fillIn();
  }

  get query() {
    return this.#filters.search ?? "";
  }

  get newest() {
    return this.#visible.find((row) => !row.isNested)?.id;
  }

  /** The terms that the next rows were searched for. */
  searched(terms) {
    this.#terms = terms;
  }

  show(rows, unread) {
    [this.#all, this.#unread] = [rows, unread];
    this.#offerChoices();
    this.#visible = nested(rows.filter((row) => this.#passes(row)));
    this.#nodes = new Map(this.#visible.map((row) => [row.id, this.#node(row)]));
    arrange($("list"), this.#nodes.values());
    this.mark(this.#selected);
    const isFiltered = Object.values(this.#filters).some(Boolean);
    const matches = isFiltered ? `${this.#visible.length.toLocaleString()} of ` : "";
    setText($("count"), matches + counted(rows.length, "request") + (unread ? `, ${unread} to come` : ""));
    $("show-all").hidden = !isFiltered;
  }

  mark(id) {
    this.#selected = id;
    for (const [each, node] of this.#nodes) {
      if (node.ariaSelected !== String(each === id)) node.ariaSelected = each === id;
    }
    $("list").setAttribute("aria-activedescendant", this.#nodes.get(id)?.id ?? "");
  }

  #fillIn() {
    for (const name of Object.keys(SWITCHES)) this.#fields[name].checked = Boolean(this.#filters[name]);
    this.#fields.search.value = this.query;
  }

  #offerChoices() {
    for (const [name, valuesOf] of Object.entries(CHOICES)) {
      const chosen = this.#filters[name] ?? "";
      const values = [...new Set([...this.#all.flatMap(valuesOf), chosen].filter(Boolean))].sort();
      update(this.#fields[name], ["", ...values], (value) => html("option", { value }, value || name[0].toUpperCase() + name.slice(1)));
      this.#fields[name].classList.toggle("chosen", Boolean(chosen));
      if (this.#fields[name].value !== chosen) this.#fields[name].value = chosen;
    }
  }

  #passes(row) {
    const chosen = this.#filters;
    return (
      row.match !== null &&
      Object.entries(SWITCHES).every(([name, holds]) => !chosen[name] || holds(row)) &&
      Object.entries(CHOICES).every(([name, valuesOf]) => !chosen[name] || valuesOf(row).includes(chosen[name]))
    );
  }

  #node(row) {
    const attributes = { id: `row-${row.id}`, role: "option", click: () => this.#choose(row.id) };
    const node = this.#nodes.get(row.id) ?? html("div.exchange", attributes);
    node.classList.toggle("nested", row.isNested);
    update(node, [[row, this.#terms]], () => rowContent(row, this.#terms));
    return node;
  }

  #move(event) {
    if (event.key === "Enter" && this.#selected) {
      this.#choose(this.#selected);
      return $("detail").focus();
    }
    const at = this.#visible.findIndex((row) => row.id === this.#selected);
    const last = this.#visible.length - 1;
    const places = { ArrowDown: at + 1, ArrowUp: at - 1, PageDown: at + 10, PageUp: at - 10, Home: 0, End: last };
    const next = this.#visible[Math.max(0, Math.min(places[event.key], last))];
    if (!next) return;
    event.preventDefault();
    this.#choose(next.id, false);
    this.#nodes.get(next.id).scrollIntoView({ block: "nearest" });
  }
}

/** A plugin's further requests go below their parent, in the order in which they were made. */
function nested(rows) {
  const ids = new Set(rows.map((row) => row.id));
  const children = Map.groupBy(rows.toReversed(), (row) => (ids.has(row.parent) ? row.parent : null));
  const under = (id) => (children.get(id) ?? []).flatMap((row) => [{ ...row, isNested: true }, ...under(row.id)]);
  return (children.get(null) ?? []).toReversed().flatMap((row) => [{ ...row, isNested: false }, ...under(row.id)]);
}

export function rowContent(row, terms) {
  const where = row.method === "POST" && row.api !== "other" ? apiName(row.api) : `${row.method} ${row.path}`;
  const flags = [
    row.asked_by && html("span.flag", {}, `by ${row.asked_by.split("/").at(-1)}`),
    row.attempts > 1 && html("span.flag.warn", {}, counted(row.attempts, "attempt")),
    row.miss && html("span.flag.warn", { title: "Cache miss" }, MISSES[row.miss]),
    row.has_late_fault && html("span.flag.bad", {}, "on_finish failed"),
  ];
  const said = row.match ? highlighted(row.match, terms) : (row.error ?? row.preview);
  return html(
    "div.content",
    {},
    html("p", {}, badge(row), html("span.where", {}, row.model, html("small", {}, where)), html("span.time", {}, duration(row.seconds))),
    html("p", {}, html(`span.preview.${!row.match && row.error ? "error" : ""}`, {}, said), html("span.time", {}, clock(row.started))),
    html("p.figures", {}, row.key && html("span.key", {}, row.key), html("span.tokens-used", {}, tokens(row)), flags),
  );
}

function tokens({ input_tokens: read, output_tokens: written, estimated }) {
  const short = (count) => (count < 1000 ? count : `${(count / 1000).toFixed(count < 100000 ? 1 : 0)}k`);
  return [read !== null && `${short(read)} in`, written && `${estimated ? "~" : ""}${short(written)} out`]
    .filter(Boolean)
    .join(", ");
}
