// A tool call: its status, input and result, and the buttons that answer a request for approval.

import { contentOf } from "./blocks.js";
import { code, fill, h, pill, redraw } from "./dom.js";
import { json, words } from "./format.js";
import { report } from "./notices.js";

const TONES = {
  success: "good",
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
    h("div", { class: "actions" }),
  );

/** `session` is given only in the present, where a call can be answered. */
export function updateCard(card, call, { results, openCalls, session }) {
  const result = results.get(call.key);
  const status = openCalls.get(call.key) ?? (result ? outcomeOf(result) : "streaming");
  redraw(card, [call, result, status, session], () => {
    const [details, actions] = card.children;
    const [summary, facts] = details.children;
    // What is to be approved must be in full view.
    if (status !== card.dataset.status && [status, card.dataset.status].includes("asking")) {
      details.open = status === "asking";
    }
    card.dataset.status = status;
    const tone = TONES[status] ?? (result && status !== "not_run" ? "warn" : "idle");
    fill(summary, h("b", {}, call.name), h("code", {}, gist(call)), pill(words(status), tone));
    fill(facts, fact("Input", code(inputOf(call))), result && fact("Result", contentOf(result)));
    if (actions.contains(document.activeElement)) summary.focus({ preventScroll: true });
    actions.hidden = !(status === "asking" && session);
    fill(actions, !actions.hidden && buttons(call, session));
  });
}

const outcomeOf = (result) => (result.is_error ? (result.error_type ?? "error") : "success");
const fact = (name, value) => [h("dt", {}, name), h("dd", {}, value)];

/** Arguments that are still streaming, or are not JSON, exist only as text. */
const isRaw = (call) => call.arguments && !Object.keys(call.input).length;
const inputOf = (call) => (isRaw(call) ? call.arguments : json(call.input));

function gist(call) {
  const pairs = Object.entries(call.input).map(([key, value]) => `${key}=${JSON.stringify(value)}`);
  return (isRaw(call) ? call.arguments : pairs.join(" ")).slice(0, 200);
}

function buttons({ key }, session) {
  // The second click of a double click would be refused, and show as an error.
  const answer = (verb) => (event) => event.detail > 1 || session[verb](key).catch(report);
  return [
    h("span", {}, "Let this call run?"),
    h("button", { onclick: answer("deny") }, "Deny"),
    h("button", { class: "primary", onclick: answer("approve") }, "Approve"),
  ];
}
