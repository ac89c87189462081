// Strings only ever become text nodes. The page's policy forbids every way to parse them as HTML.

export const $ = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  for (const child of children.flat(3)) if (child || child === 0) node.append(child);
  return node;
}

/** `html("p.note", {title}, ...children)`. A function among the attributes is a listener. */
export function html(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.filter(Boolean).join(" ");
  return filled(node, attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

const shown = new WeakMap();

/** One child for each item. Those whose item is as it was stay, with their focus and selection. */
export function update(parent, items, render) {
  const before = shown.get(parent) ?? new Map();
  const after = new Map();
  for (const item of items) {
    let key = JSON.stringify(item);
    while (after.has(key)) key += "+";
    after.set(key, before.get(key) ?? render(item));
  }
  shown.set(parent, after);
  arrange(parent, after.values());
}

/** As `replaceChildren`, but a node that is in its place already is left alone. */
export function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  [...wanted].forEach((node, place) => {
    if (parent.children[place] !== node) parent.insertBefore(node, parent.children[place] ?? null);
  });
}

export function duration(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(seconds < 10 ? 2 : 1)} s`;
  return `${(seconds * 1000).toFixed(seconds < 0.001 ? 2 : seconds < 0.01 ? 1 : 0)} ms`;
}

export const clock = (time) => new Date(time * 1000).toLocaleTimeString([], { hour12: false });

export const counted = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;

const API_NAMES = { responses: "Responses", messages: "Messages" };
export const apiName = (api) => API_NAMES[api] ?? api;

/** Not every way to choose an option sends an `input` event. */
export function onEdit(form, listener) {
  for (const type of ["input", "change"]) form.addEventListener(type, listener);
}

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function badge({ outcome, status, is_silent }) {
  // Nothing can be said to be running in a process that does not answer.
  const state = outcome ?? (is_silent ? "unknown" : "live");
  const label = state === "cancelled" ? "hung up" : (status ?? state);
  return html(`span.badge.${state}`, { title: outcome }, String(label));
}

/** A plugin's path. If there is no room, its folders give way and not its name. */
export function pluginName(path) {
  const cut = path.lastIndexOf("/") + 1;
  return html("span.who", { title: path }, cut > 0 && html("span.folder", {}, path.slice(0, cut)), html("span.name", {}, path.slice(cut)));
}

export function highlighted(text, terms) {
  if (!terms.length) return text;
  const pattern = new RegExp(`(${terms.map((term) => term.replace(/[$()*+.?[\\\]^{|}]/g, "\\$&")).join("|")})`, "i");
  const pieces = text.split(pattern);
  // A common letter would make a node of every other character.
  if (pieces.length > 2000) return text;
  return pieces.map((piece, place) => (place % 2 ? html("mark.found", {}, piece) : piece));
}

/** What was and what is, with the part that differs marked. Either may be null. */
export function sides(before, after) {
  const [start, end] = before !== null && after !== null ? sharedEnds(before, after) : [];
  const side = (name, sign, text) => {
    const stop = text?.length - end;
    const marked = () => [text.slice(0, start), html("mark", {}, text.slice(start, stop)), text.slice(stop)];
    return text !== null && html(name, { "data-sign": sign }, start + end > 2 ? marked() : text);
  };
  return html("div.sides", {}, side("del", "−", before), side("ins", "+", after));
}

/** The lengths of the start and the end that two texts share, in whole words. */
function sharedEnds(one, other) {
  const [a, b] = [one, other].map((text) => text.match(/[\p{L}\p{N}]+|./gsu) ?? []);
  let [start, end] = [0, 0];
  const most = Math.min(a.length, b.length);
  while (start < most && a[start] === b[start]) start++;
  while (start + end < most && a.at(-1 - end) === b.at(-1 - end)) end++;
  return [a.slice(0, start).join("").length, a.slice(a.length - end).join("").length];
}
