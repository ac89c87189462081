// When each piece of a stream's text came from the backend, and when it left for the client.

import { duration, html, svg } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [900, 132, 46, 28, 10, 22];

export class Timeline {
  #chart = html("div.chart");
  #readout = html("span.readout");
  #text = html("div.tokens");
  #more = html("p.hint", {}, "The stream went on. Only its start is recorded.");
  #cursor = svg("line", { class: "cursor", y1: TOP, y2: HEIGHT - BOTTOM, visibility: "hidden" });
  #tokens = [];
  #chips = [];
  #marked = null;
  #seconds = 1;

  constructor() {
    const legend = [html("span.in", {}, "into the chain"), html("span.out", {}, "to the client")];
    const title = html("h3", {}, "Timeline", html("span.legend", {}, legend), this.#readout);
    const card = html("div.card.timeline", {}, this.#chart, this.#text, this.#more);
    this.node = html("section", {}, title, card);
    this.#text.addEventListener("mouseover", ({ target }) => this.#mark(this.#chips.indexOf(target)));
    card.addEventListener("mouseleave", () => this.#mark(-1));
  }

  show({ tokens_in, tokens_out, has_more_tokens, summary }) {
    this.node.hidden = !tokens_in.length && !tokens_out.length;
    this.#more.hidden = !has_more_tokens;
    if (this.node.hidden) return;
    this.#seconds = summary.seconds;
    this.#showText(tokens_out);
    this.#draw(tokens_in, tokens_out, summary.ttft);
  }

  #showText(tokens) {
    // Text that has been shown changes only when it turns out to be the start of a secret.
    if (this.#tokens.some((token, place) => token[2] !== tokens[place][2])) {
      this.#text.replaceChildren();
      this.#chips = [];
    }
    const text = this.#text;
    const isAtEnd = this.#chips.length && text.scrollTop + text.clientHeight >= text.scrollHeight - 4;
    this.#tokens = tokens;
    for (const [, part, said] of tokens.slice(this.#chips.length)) {
      let row = [...text.children].find((each) => each.dataset.part === part);
      if (!row) text.append((row = html("p", { "data-part": part })));
      this.#chips.push(row.appendChild(html("span", {}, said)));
    }
    if (isAtEnd) text.scrollTop = text.scrollHeight;
  }

  #x(seconds) {
    return LEFT + (seconds / this.#seconds) * (WIDTH - LEFT - RIGHT);
  }

  #draw(entered, left, ttft) {
    const most = Math.max(entered.length, left.length);
    const y = (count) => HEIGHT - BOTTOM - (count / most) * (HEIGHT - TOP - BOTTOM);
    const stairs = (tokens, name) => {
      const steps = tokens.map(([at], n) => `H${this.#x(at).toFixed(1)}V${y(n + 1).toFixed(1)}`);
      return svg("path", { class: name, d: `M${LEFT} ${y(0)}${steps.join("")}H${WIDTH - RIGHT}` });
    };
    const upright = (name, x) => svg("line", { class: name, x1: x, x2: x, y1: TOP, y2: y(0) });
    const label = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor }, text);
    const grid = ticks(this.#seconds).flatMap((at) => [
      upright("grid", this.#x(at)),
      label(this.#x(at), HEIGHT - 6, "middle", at ? duration(at).replace(/\.0+ /, " ") : "0"),
    ]);
    const first = ttft === null ? [] : [upright("first", this.#x(ttft))];
    const chart = svg(
      "svg",
      {
        viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
        role: "img",
        "aria-label": `${entered.length} pieces of text in and ${left.length} out, over time`,
        mousemove: (event) => {
          const box = chart.getBoundingClientRect();
          const x = ((event.clientX - box.left) / box.width) * WIDTH;
          this.#mark(left.findLastIndex(([at]) => this.#x(at) <= x), true);
        },
      },
      grid, first, stairs(entered, "in"), stairs(left, "out"), this.#cursor,
      label(LEFT - 8, TOP + 4, "end", String(most)), label(LEFT - 8, y(0) + 4, "end", "0"),
    );
    this.#chart.replaceChildren(chart);
  }

  #mark(place, reveal = false) {
    this.#marked?.classList.remove("marked");
    this.#marked = this.#chips[place];
    this.#cursor.setAttribute("visibility", this.#marked ? "visible" : "hidden");
    this.#readout.textContent = "";
    if (!this.#marked) return;
    const [at, , said] = this.#tokens[place];
    const gap = place ? `, ${duration(at - this.#tokens[place - 1][0])} after the last` : "";
    this.#readout.textContent = `${JSON.stringify(said.slice(0, 24))} at ${duration(at)}${gap}`;
    this.#marked.classList.add("marked");
    if (reveal) this.#text.scrollTop = this.#marked.offsetTop - this.#text.clientHeight / 2;
    for (const end of ["x1", "x2"]) this.#cursor.setAttribute(end, this.#x(at));
  }
}

/** Round times from 0 to `most`. */
function ticks(most) {
  const power = 10 ** Math.floor(Math.log10(most / 8));
  const step = [1, 2, 5, 10].map((n) => n * power).find((each) => most / each <= 8);
  return Array.from({ length: Math.floor(most / step) + 1 }, (_, n) => n * step);
}
