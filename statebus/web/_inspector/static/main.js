// Ties the parts together. Whatever changes asks for a frame, which draws from the current data.

import { inspect } from "./api.js";
import { drawComposer } from "./composer.js";
import { byId } from "./dom.js";
import { number } from "./format.js";
import { drawBlank, drawHeader } from "./header.js";
import { Inspection } from "./inspection.js";
import { drawLog } from "./log.js";
import { dismiss, notice, report } from "./notices.js";
import { showPane } from "./panes.js";
import { currentRoute, linkTo } from "./route.js";
import { SessionList } from "./sessions.js";
import { drawState } from "./state-panel.js";
import { drawSubscribers } from "./subscribers.js";
import { drawTimeline } from "./timeline.js";
import { drawTranscript, showFirst, showLatest } from "./transcript.js";

let frame = null;
let inspection = null;
let chat = null;
const list = new SessionList(changed);

function changed() {
  frame ??= requestAnimationFrame(draw);
}

function draw() {
  frame = null;
  if (!inspection && list.sessions?.length) {
    history.replaceState(null, "", linkTo(list.sessions[0].id));
    followRoute();
  }
  document.body.classList.toggle("no-session", !inspection);
  document.body.classList.toggle("no-state", !inspection?.view.cursor);
  list.draw(inspection?.id);
  drawNotices();
  const listed = list.sessions?.find(({ id }) => id === inspection?.id);
  drawHeader(inspection, listed);
  drawBlank(inspection, list.storeIsEmpty, drawComposer(inspection, chat));
  drawTranscript(inspection);
  drawSubscribers();
  if (!inspection) return;
  drawState(inspection);
  drawLog(inspection);
  drawTimeline(inspection);
}

function drawNotices() {
  const { seq = null, branch = null, view, chart, unreadable } = inspection ?? {};
  notice("connection", connectionTrouble());
  const damage = chart?.damage && !(unreadable && seq === null);
  notice("damage", damage && `The log is damaged: ${chart.damage}`, { tone: "bad" });
  notice("error", view?.error && `The last turn raised ${view.error}`, { tone: "bad" });
  const back = { tone: "good", label: "Back to live", action: () => inspection.goTo(null) };
  notice("past", seq !== null && `This is the session as it was at seq ${number(seq)}.`, back);
  const leave = { label: "Back to the transcript", action: () => inspection.goTo(inspection.seq) };
  const isCutOff = branch !== null && view.branch?.is_cut_off;
  notice("branch", isCutOff && "This branch is cut off.", leave);
}

function connectionTrouble() {
  const connection = inspection && !inspection.unreadable && inspection.live.connection;
  if (list.connection === "refused") {
    return "The inspector was restarted and has a new token. Open the link that it printed.";
  }
  if ([list.connection, connection].includes("reconnecting")) {
    return "The connection was lost, to the inspector or to its store. Trying again…";
  }
  return connection === "refused" ? "This is not a valid session id." : null;
}

function followRoute() {
  const { session, seq, branch, message } = currentRoute();
  if (session !== inspection?.id) {
    inspection?.close();
    inspection = session ? new Inspection(session, changed) : null;
    dismiss();
    showPane("transcript");
  }
  if (inspection && (seq !== inspection.seq || branch !== inspection.branch)) {
    inspection.goTo(seq, branch);
  }
  if (inspection) inspection.sought = message;
  changed();
}

const SHORTCUTS = {
  "/": () => {
    showPane("sessions");
    byId("filter").focus();
  },
  "[": () => inspection?.seek(inspection.position - 1),
  "]": () => inspection?.seek(inspection.position + 1),
  l: () => inspection?.goTo(null),
  home: showFirst,
  end: showLatest,
};

addEventListener("keydown", (event) => {
  const typing = event.target.closest("textarea, dialog, input:not([type=range])");
  // AltGr, which many keyboards need for a bracket, counts as Control and Alt together.
  const chord = event.metaKey || (event.ctrlKey && !event.altKey);
  const shortcut = !typing && !chord && SHORTCUTS[event.key?.toLowerCase()];
  const hasOwnEnds = /^(Home|End)$/.test(event.key) && event.target.closest("aside, input");
  if (!shortcut || hasOwnEnds) return;
  event.preventDefault();
  shortcut();
});

// A browser has six connections for a server, so tabs that nobody sees give theirs back.
document.addEventListener("visibilitychange", () => {
  inspection?.connect(!document.hidden);
  list.connect();
});
byId("tabs").addEventListener("click", changed);
addEventListener("resize", changed);
addEventListener("hashchange", followRoute);
followRoute();
inspect("options").then((options) => {
  chat = options.chat;
  changed();
}, report);
