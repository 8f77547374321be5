// Tokens, cost, children, files, tasks, variables and metadata, as of the view on show.

import { contentOf, file } from "./blocks.js";
import { byId, code, fill, h, redraw } from "./dom.js";
import { count, dollars, json, number, words } from "./format.js";
import { linkTo } from "./route.js";

/** More rows than this would make each change slow to draw. */
const MOST = 500;

export function drawState({ view, totals }) {
  redraw(byId("cost"), [totals.cost], (box) => fill(box, totals.cost && cost(totals.cost)));
  redraw(byId("children"), [view.children], (box) => {
    const ids = Object.values(view.children);
    box.parentNode.hidden = !ids.length;
    drawRows(box, ids, (id) => h("p", {}, h("a", { href: linkTo(id) }, id)));
  });
  redraw(byId("files"), [JSON.stringify(totals.files), view.session_id], (box) => {
    box.parentNode.hidden = !totals.file_count;
    drawRows(box, totals.files ?? [], file, totals.file_count);
  });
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

function drawRows(box, items, draw, total = items.length) {
  const rows = items.slice(-MOST).map(draw);
  const hint =
    total > rows.length ? `${number(total - rows.length)} older ones are not shown.` : "";
  fill(box, (hint || !rows.length) && h("p", { class: "hint" }, hint || "None"), rows);
}

function cost({ calls, unpriced, dollars: priced }) {
  const total = (amount, note) => [
    h("p", { class: "total" }, h("b", {}, amount)),
    h("p", { class: "hint" }, note),
  ];
  if (!calls) return total("unknown", "No usage was reported.");
  if (!unpriced) return total(dollars(priced), `${count(calls, "model call")}, at list prices.`);
  const rest = unpriced < calls ? ` The rest cost ${dollars(priced)}.` : "";
  return total("unknown", `No price for ${number(unpriced)} of ${count(calls, "call")}.${rest}`);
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
