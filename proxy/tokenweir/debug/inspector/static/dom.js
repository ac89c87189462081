// Strings only ever become text nodes. The page's policy forbids every way to parse them as HTML.

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child || child === 0) node.append(child);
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
    const key = JSON.stringify(item);
    after.set(key, before.get(key) ?? render(item));
  }
  shown.set(parent, after);
  const wanted = new Set(after.values());
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  [...wanted].forEach((node, place) => {
    if (parent.children[place] !== node) parent.insertBefore(node, parent.children[place] ?? null);
  });
}

export function duration(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(seconds < 10 ? 2 : 1)} s`;
  return `${(seconds * 1000).toFixed(seconds < 0.001 ? 2 : seconds < 0.01 ? 1 : 0)} ms`;
}

export function badge({ outcome, status }) {
  const label = { cancelled: "hung up" }[outcome] ?? status ?? "live";
  return html(`span.badge.${outcome ?? "running"}`, { title: outcome }, String(label));
}
