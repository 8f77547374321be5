// The strips above the transcript: a lost connection, a refusal, a damaged log.

import { byId, fill, h, redraw } from "./dom.js";

const strips = new Map();

/** Show, change or (with no text) remove the notice of this name. */
export function notice(name, text, { tone = "warn", label, action } = {}) {
  if (!text) {
    strips.get(name)?.remove();
    strips.delete(name);
    return;
  }
  if (!strips.has(name))
    strips.set(name, byId("notices").appendChild(h("div", { class: "notice" })));
  redraw(strips.get(name), [text, tone], (strip) => {
    strip.dataset.tone = tone;
    fill(strip, h("p", {}, text), label && h("button", { onclick: action }, label));
  });
}

export const dismiss = () => notice("failure", null);

/** Say that something which the user asked for has failed. */
export function report(error) {
  notice("failure", explain(error), { tone: "bad", label: "Dismiss", action: dismiss });
}

export const explain = (error) => (error.status ? error.message : "The server did not answer.");
