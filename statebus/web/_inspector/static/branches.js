// The ways into branches that are cut off. They only look, and never switch the session.

import { byId, fill, h, redraw } from "./dom.js";

const look = (inspection, id) => () => inspection.goTo(inspection.seq, id);

/** Steps through the messages that have stood in this one's place. */
export function stepper({ id, alternatives }, inspection) {
  const place = alternatives.indexOf(id);
  const step = (by, label, glyph) => {
    const other = alternatives[place + by];
    const options = { "aria-label": label, disabled: other === undefined };
    return h("button", { ...options, onclick: look(inspection, other) }, glyph);
  };
  return h(
    "span",
    { class: "stepper" },
    step(-1, "Previous alternative", "‹"),
    h("span", {}, `${place + 1} of ${alternatives.length}`),
    step(1, "Next alternative", "›"),
  );
}

/** `ids` have stood after what is now the last message. */
export function drawCutOff(ids, inspection) {
  byId("cut-off").hidden = !ids?.length;
  redraw(byId("cut-off"), [ids, inspection], (box) =>
    fill(
      box,
      "Cut off here:",
      ids?.map((id, n) => h("button", { onclick: look(inspection, id) }, `Branch ${n + 1}`)),
    ),
  );
}
