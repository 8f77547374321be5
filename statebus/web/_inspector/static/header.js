// The session's name and status, Stop, and what stands in for a transcript that has no rows.

import { byId, fill, h, once, redraw, setText } from "./dom.js";
import { count, number, statusOf } from "./format.js";
import { report } from "./notices.js";
import { linkTo } from "./route.js";

/** `listed` is the open session as the list has it, which knows whether its process is alive. */
export function drawHeader(inspection, listed) {
  const view = inspection?.view;
  const isAbandoned = listed?.abandoned && listed.cursor === view?.cursor;
  const [status, tone] = statusOf({ status: view?.status, abandoned: isAbandoned });
  const known = Boolean(view?.cursor);
  const { title } = view?.metadata ?? {};
  const name = (typeof title === "string" && title.trim()) || inspection?.id;
  setText(document.querySelector("title"), name ? `${name} · statebus` : "statebus inspector");
  setText(byId("title"), name ?? "Inspector");
  redraw(byId("subtitle"), [inspection, view?.metadata], (line) =>
    fill(line, name !== inspection?.id && h("span", {}, inspection.id), view && origin(view)),
  );
  setText(byId("facts"), known ? facts(view) : "");
  byId("status").hidden = !known;
  byId("status").dataset.tone = tone;
  setText(byId("status"), status);
  byId("status").title = isAbandoned ? "The process that ran this turn has stopped." : "";
  byId("stop").hidden = !(view?.turn_id ?? view?.run_id) || !inspection.isLive;
  byId("stop").onclick = once(() => inspection.session.cancel().catch(report));
}

function facts({ message_count, token_count, inbox }) {
  const queued = inbox.length ? [`${number(inbox.length)} queued`] : [];
  return [count(message_count, "message"), ...queued, count(token_count, "token")].join(" · ");
}

/** A fork of a child has its metadata, but is no child. */
function origin({ metadata: { forked_from, parent_session } }) {
  const [kind, id] = forked_from ? ["fork", forked_from.session_id] : ["child", parent_session];
  if (typeof id !== "string") return null;
  return h("span", {}, `${kind} of `, h("a", { href: linkTo(id, { seq: forked_from?.seq }) }, id));
}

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
  if (view.message_count || view.draft || view.inbox.length || view.cut_off?.length) return null;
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
