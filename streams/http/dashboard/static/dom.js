// DOM helpers. All content enters the page through them as text nodes, and is never parsed as markup.

export const getById = (id) => document.getElementById(id);

/** Create an element from a `selector` such as "span.note". Null, undefined and false `children` are omitted. */
export function createElement(selector, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const node = document.createElement(tagName);
  node.classList.add(...classNames);
  node.append(...children.filter((child) => child != null && child !== false));
  return node;
}

/** It ignores the second click of a double-click, which may hit a button that the first one moved under the pointer. */
export function createButton(selector, onClick, ...children) {
  const node = createElement(selector, ...children);
  node.addEventListener("click", (event) => event.detail <= 1 && onClick());
  return node;
}

export function createSvg(tagName, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tagName);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** Set `--name` on `node` and return `node`. The Content Security Policy forbids a style attribute, but allows this. */
export function setCssVariable(node, name, value) {
  node.style.setProperty(`--${name}`, value);
  return node;
}

/** Show in `node` that `source` could not be read, or nothing if there is no `error`. */
export function renderReadError(node, source, error) {
  node.textContent = error ? `${source} cannot be read, so this may be out of date. ${error}` : "";
}

const renderedContent = new WeakMap();

/** Render a row for each of `values`. An unchanged `list` is not rebuilt, and a changed one keeps its focused index. */
export function renderList(list, values, createRow, emptyText) {
  const content = JSON.stringify([values, emptyText]);
  if (renderedContent.get(list) === content) return;
  renderedContent.set(list, content);
  const focusedIndex = [...list.children].findIndex((row) => row.contains(document.activeElement));
  list.replaceChildren(...values.map((value, index) => createElement("li", createRow(value, index))));
  if (!values.length && emptyText) list.append(createElement("li.empty", emptyText));
  list.children[Math.min(focusedIndex, values.length - 1)]?.querySelector("button")?.focus({ preventScroll: true });
}
