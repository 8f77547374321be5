// A tool call: its status, input and result, and the buttons that answer a request for approval.

import { contentOf, erased } from "./blocks.js";
import { code, fill, h, once, pill, redraw, setText } from "./dom.js";
import { json, words } from "./format.js";
import { report } from "./notices.js";
import { linkTo } from "./route.js";

const TONES = {
  done: "idle",
  running: "busy",
  submitted: "busy",
  streaming: "busy",
  asking: "warn",
  timeout: "warn",
  outcome_unknown: "warn",
  error: "bad",
  invalid_arguments: "bad",
  denied: "bad",
};

export const createCard = () =>
  h(
    "div",
    { class: "tool" },
    h("details", {}, h("summary"), h("dl")),
    h("p", { class: "progress" }),
    h("p", { class: "child" }),
    h("div", { class: "actions" }),
  );

export function updateCard(card, call, { results, openCalls, progress, children, inspection }) {
  const result = results.get(call.key);
  const status = openCalls.get(call.key) ?? (result ? outcomeOf(result) : "streaming");
  const child = children.get(call.key);
  // Only in the present can a call be answered.
  const session = inspection.isLive ? inspection.session : null;
  const canApprove = status === "asking" && inspection.canApprove(call.key);
  card.dataset.key = call.key;
  setText(card.querySelector(".progress"), progress.get(call.key) ?? "");
  redraw(card.querySelector(".child"), [child], (line) =>
    fill(line, child && ["Child session ", h("a", { href: linkTo(child) }, child)]),
  );
  redraw(card, [call, result, status, session, canApprove], () => {
    const [details, actions] = [card.firstChild, card.lastChild];
    const [summary, facts] = details.children;
    // What is to be approved must be in full view.
    if (status !== card.dataset.status && [status, card.dataset.status].includes("asking")) {
      details.open = status === "asking";
    }
    card.dataset.status = status;
    const tone = TONES[status] ?? (result && status !== "not_run" ? "warn" : "idle");
    fill(summary, h("b", {}, call.name), h("code", {}, gist(call)), pill(words(status), tone));
    const input = call.erased ? erased() : code(inputOf(call));
    fill(facts, fact("Input", input), result && fact("Result", contentOf(result)));
    if (actions.contains(document.activeElement)) summary.focus({ preventScroll: true });
    actions.hidden = !(status === "asking" && session) || canApprove === null;
    fill(actions, !actions.hidden && buttons(call, session, canApprove));
  });
}

/** Many formats have no flag for an error, so the lack of one does not show that a call worked. */
const outcomeOf = (result) => (result.is_error ? (result.error_type ?? "error") : "done");
const fact = (name, value) => [h("dt", {}, name), h("dd", {}, value)];

/** Arguments that are still streaming, or are not JSON, exist only as text. */
const isRaw = (call) => call.arguments && !Object.keys(call.input).length;
const inputOf = (call) => (isRaw(call) ? call.arguments : json(call.input));

function gist(call) {
  if (call.erased) return "(erased)";
  const pairs = Object.entries(call.input).map(([key, value]) => `${key}=${JSON.stringify(value)}`);
  return (isRaw(call) ? call.arguments : pairs.join(" ")).slice(0, 200);
}

function buttons({ key }, session, canApprove) {
  const answer = (verb) => once(() => session[verb](key).catch(report));
  return [
    h(
      "span",
      {},
      canApprove ? "Let this call run?" : "Its run has ended, so this call cannot run.",
    ),
    h("button", { onclick: answer("deny") }, "Deny"),
    canApprove && h("button", { class: "primary", onclick: answer("approve") }, "Approve"),
  ];
}
