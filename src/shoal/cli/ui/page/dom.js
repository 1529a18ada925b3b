// Building elements. Nothing here parses HTML, so what comes from a job stays text.

const SVG = new Set(["svg", "g", "path", "line", "text", "circle"]);

const nodes = (children) =>
  children.flat(Infinity).filter(Boolean).map((child) => (child instanceof Node ? child : new Text(child)));

export function h(tag, attributes = {}, ...children) {
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value); // The page's policy forbids the attribute.
    else if (value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...nodes(children));
  return element;
}

// Takes new elements, and changes only what differs, so that focus, a selection or a click survives.
export function fill(parent, ...children) {
  const fresh = nodes(children);
  fresh.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old.cloneNode().isEqualNode(node.cloneNode())) fill(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
  while (parent.childNodes.length > fresh.length) parent.lastChild.remove();
}

// A column is its heading, or its heading and its cells' class.
export function table(columns, rows) {
  const heads = columns.map((column) => [column].flat());
  const row = (tag, cells) => h("tr", {}, cells.map((cell, i) => h(tag, { class: heads[i][1] ?? false }, cell)));
  const head = h("thead", {}, row("th", heads.map(([text]) => text)));
  return h("div", { class: "scroll" }, h("table", {}, head, h("tbody", {}, rows.map((cells) => row("td", cells)))));
}

export const card = (title, ...content) => h("section", { class: "card", "aria-label": title }, h("h2", {}, title), content);
export const badge = (status) => h("span", { class: `badge ${status.toLowerCase()}` }, status);
export const button = (label, onclick, attributes) => h("button", { type: "button", onclick, ...attributes }, label);
export const empty = (...words) => h("p", { class: "empty" }, words);
export const code = (text) => h("code", {}, text);

export function onResize(element, signal, redraw) {
  let width = 0;
  const observer = new ResizeObserver(() => {
    if (width !== (width = element.clientWidth)) requestAnimationFrame(redraw);
  });
  observer.observe(element);
  signal.addEventListener("abort", () => observer.disconnect());
}
