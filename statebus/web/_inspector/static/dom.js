// Building the page. Strings become text nodes here and nothing parses HTML, so data stays data.

export const byId = (id) => document.getElementById(id);

/** Make an element. `on…` options are listeners; options and children that are false are left out. */
export function h(tag, options = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(options)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  fill(element, ...children);
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(2).filter((child) => child || child === 0));
}

/** Writing the same text again would clear a selection, and make a screen reader repeat it. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

const drawn = new WeakMap();

/** Call `draw` only if one of `inputs` is not what it was when the element was last drawn. */
export function redraw(element, inputs, draw) {
  const before = drawn.get(element);
  if (before?.length === inputs.length && inputs.every((input, n) => input === before[n])) return;
  drawn.set(element, inputs);
  draw(element);
}

const keyed = new WeakMap();

/**
 * Give `parent` one child for each item. A child whose key stays is updated where it is, and so
 * keeps its focus, its selection and what was unfolded in it.
 */
export function reconcile(parent, items, { key, create, update }) {
  const before = keyed.get(parent) ?? new Map();
  const after = new Map();
  items.forEach((item, index) => {
    const name = key(item, index);
    const child = before.get(name) ?? create(item);
    update?.(child, item);
    after.set(name, child);
  });
  for (const [name, child] of before) if (!after.has(name)) child.remove();
  let next = parent.firstChild;
  for (const child of after.values()) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
  keyed.set(parent, after);
}

/** Show `draw(text)`. Laying out megabytes would freeze the page, so a long text waits for a click. */
export function clipped(text, limit, draw) {
  if (text.length <= limit) return draw(text);
  const expand = () => fill(box, h("pre", {}, text));
  const more = h(
    "button",
    { onclick: expand },
    `Show all ${text.length.toLocaleString()} characters`,
  );
  const box = h("div", {}, draw(`${text.slice(0, limit)}…`), more);
  return box;
}

export const code = (text) => clipped(text, 6000, (part) => h("pre", {}, part));

/** A click listener that passes over the second click of a double click. */
export const once = (act) => (event) => void (event.detail > 1 || act());

/** A word of state. `tone` is idle, good, busy, warn or bad. */
export const pill = (text, tone) => h("span", { class: "pill", "data-tone": tone }, text);
