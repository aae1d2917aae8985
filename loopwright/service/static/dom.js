// Elements are built from nodes, never from markup, so users' text can only ever be text.

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== null && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const h = (tag, attributes = {}, ...children) =>
  build(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const template = (id) =>
  document.getElementById(id).content.firstElementChild.cloneNode(true);

// Replace only the children that changed, so that a click or a selection survives an update.
// An element that has a state of its own stays for as long as its `data-keep` is the same.
export function show(parent, ...children) {
  const fresh = children.flat(Infinity).filter(Boolean);
  fresh.forEach((child, place) => {
    const old = parent.childNodes[place];
    if (!old) parent.append(child);
    else if (old.isEqualNode(child) || (child.dataset?.keep && child.dataset.keep === old.dataset?.keep)) return;
    else if (child.children?.length && isSameShell(old, child)) {
      show(old, [...child.childNodes]);
    } else old.replaceWith(child);
  });
  while (parent.childNodes.length > fresh.length) parent.lastChild.remove();
}

const isSameShell = (a, b) => a.cloneNode(false).isEqualNode(b.cloneNode(false));

// A heading that starts with ">" is for numbers, which are set to the right.
// On a narrow screen each row becomes a block, whose cells are labelled from `data-label`.
export function table(headings, rows, kind = null) {
  const align = (place) => ({ class: headings[place].startsWith(">") ? "number" : null });
  const labels = headings.map((text) => text.replace(">", ""));
  const head = labels.map((text, place) => h("th", align(place), text));
  const body = rows.map((cells) =>
    h("tr", {}, cells.map((cell, i) => h("td", { ...align(i), "data-label": labels[i] || null }, cell))));
  return h("div", { class: "scroll" },
    h("table", { class: kind }, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body)));
}

export const card = (title, ...children) =>
  h("section", { class: "card" }, title && h("h2", {}, title), children);

export const tiles = (pairs) =>
  h("div", { class: "tiles" }, pairs.map(([label, value, note]) =>
    h("div", { class: "tile" }, h("span", {}, label), h("strong", {}, value), h("small", {}, note))));

export const isNarrow = () => matchMedia("(max-width: 700px)").matches;

export const badge = (text, kind = text) => h("span", { class: `badge ${kind}` }, text);
export const muted = (...text) => h("span", { class: "muted" }, text);
export const empty = (text) => h("p", { class: "empty" }, text);
export const link = (route, ...text) => h("a", { href: `#/${route}` }, text);

export const titled = (title, subtitle) =>
  h("div", { class: "titled" }, title, h("small", {}, subtitle));

export function meter(share, label) {
  const bar = h("progress", { max: 1, value: Math.min(share, 1).toFixed(3) });
  return h("span", { class: "meter" }, bar, h("span", {}, label));
}
