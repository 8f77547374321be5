// Tokens, tasks, variables and metadata, as of the view on show.

import { contentOf } from "./blocks.js";
import { byId, code, fill, h, redraw } from "./dom.js";
import { json, number, words } from "./format.js";

/** More rows than this would make each change slow to draw. */
const MOST = 500;

export function drawState(view) {
  redraw(byId("tokens"), [view.tokens_by_role, view.usage, view.context_size], (box) =>
    fill(box, tokens(view)),
  );
  redraw(byId("tasks"), [view.tasks], (box) =>
    drawRows(box, view.tasks, (t) => task(t, view.tasks)),
  );
  for (const name of ["variables", "metadata"]) {
    redraw(byId(name), [view[name]], (box) => drawRows(box, Object.entries(view[name]), entry));
  }
  redraw(byId("summary"), [view.summary], (section) => {
    section.hidden = !view.summary;
    fill(section, h("h2", {}, "Summary"), view.summary?.content.map(contentOf));
  });
}

function drawRows(box, items, draw) {
  const hint =
    items.length > MOST ? `${number(items.length - MOST)} older ones are not shown.` : "";
  const rows = items.slice(-MOST).map(draw);
  fill(box, (hint || !rows.length) && h("p", { class: "hint" }, hint || "None"), rows);
}

function tokens({ token_count, tokens_by_role, usage, context_size }) {
  const roles = Object.entries(tokens_by_role).filter(([, amount]) => amount);
  const shares = roles.map(([role, amount]) => {
    const share = h("i", { "data-series": role });
    share.style.flexGrow = amount;
    return share;
  });
  const spent = Object.entries({
    "last prompt": context_size,
    "input, all calls": usage.input_tokens,
    "output, all calls": usage.output_tokens,
    "read from cache": usage.cache_read_tokens,
  }).filter(([, amount]) => amount);
  const figure = (name, amount, role) => [
    h("dt", { "data-series": role }, name),
    h("dd", {}, number(amount)),
  ];
  return [
    h("p", { class: "total" }, h("b", {}, number(token_count)), " in the transcript"),
    h("div", { class: "shares" }, shares),
    h(
      "dl",
      { class: "figures" },
      roles.map(([role, amount]) => figure(role, amount, role)),
    ),
    h(
      "dl",
      { class: "figures" },
      spent.map(([name, amount]) => figure(name, amount)),
    ),
  ];
}

function task({ title, status, owner, blocked_by, description }, all) {
  const blockers = blocked_by.map((id) => all.find((other) => other.id === id)?.title ?? id);
  const notes = [description, owner, blockers.length && `after ${blockers.join(", ")}`];
  return h(
    "div",
    { class: "task", "data-status": status },
    h("i", { role: "img", "aria-label": words(status), title: words(status) }),
    h("span", {}, title),
    notes.some(Boolean) && h("small", {}, notes.filter(Boolean).join(" · ")),
  );
}

const entry = ([key, value]) => h("div", { class: "entry" }, h("code", {}, key), code(json(value)));
