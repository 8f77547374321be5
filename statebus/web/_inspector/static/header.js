// The session's name and status, Stop, and what stands in for a transcript that has no rows.

import { byId, fill, h, redraw, setText } from "./dom.js";
import { count, number } from "./format.js";
import { report } from "./notices.js";

const TONES = { idle: "idle", running: "busy", waiting: "warn", error: "bad" };

export function drawHeader(inspection) {
  const view = inspection?.view;
  const known = Boolean(view?.cursor);
  const title = inspection ? `${inspection.id} · statebus` : "statebus inspector";
  setText(document.querySelector("title"), title);
  setText(byId("title"), inspection?.id ?? "Inspector");
  setText(byId("facts"), known ? facts(view) : "");
  byId("status").hidden = !known;
  byId("status").dataset.tone = TONES[view?.status] ?? "idle";
  setText(byId("status"), view?.status ?? "");
  byId("stop").hidden = !view?.turn_id || inspection.seq !== null;
  byId("stop").onclick = () => inspection.session.cancel().catch(report);
}

const facts = (view) =>
  `${count(view.message_count, "message")} · ${count(view.token_count, "token")}`;

export function drawBlank(inspection, storeIsEmpty, canChat) {
  const [title, text] = blankText(inspection, storeIsEmpty, canChat) ?? [];
  byId("blank").hidden = !title;
  redraw(byId("blank"), [inspection, title, text], (blank) => {
    const last = inspection?.unreadable && inspection.seq === null && inspection.head;
    const label = `Show the state at seq ${number(last)}`;
    const rescue = last > 0 && h("button", { onclick: () => inspection.goTo(last) }, label);
    fill(blank, h("h2", {}, title), h("p", {}, text), rescue);
  });
}

function blankText(inspection, storeIsEmpty, canChat) {
  if (!inspection) {
    return storeIsEmpty
      ? ["No sessions yet", "The first one opens here when your app writes to it."]
      : null;
  }
  const { view, seq } = inspection;
  if (inspection.unreadable && seq === null)
    return ["This session is damaged", inspection.chart.damage];
  if (!view.cursor) return view.connection === "connecting" ? ["Opening…", ""] : null;
  if (view.message_count || view.draft) return null;
  if (seq !== null)
    return ["No messages at this point", "Move the slider to the right to see them come."];
  if (canChat)
    return ["A new conversation", "Write below. The model is scripted; all else is real."];
  if (view.seq) return ["No messages", "This session has events, but nothing in its transcript."];
  return [
    "No such session",
    "It was deleted, or has not been written to yet. This page keeps watch.",
  ];
}
