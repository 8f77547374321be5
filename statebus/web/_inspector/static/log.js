// The page of the event log around the slider, and the selected event in full.

import { coalesced, inspect } from "./api.js";
import { byId, code, fill, h, reconcile, redraw, setText } from "./dom.js";
import { json } from "./format.js";

const [list, scroller] = [byId("events"), byId("log-scroll")];

let inspection = null;
let page = { events: [] };

export function drawLog(current) {
  inspection = current;
  if (!scroller.offsetParent) return;
  const { epoch, position, head, seq, past } = inspection;
  if (page.inspection !== inspection || page.epoch !== epoch) page = { events: [] };
  const first = page.events[0]?.seq ?? Infinity;
  const last = page.events.at(-1)?.seq ?? -1;
  const covered = Math.max(position, 1) >= first && position <= last;
  if (!covered) redraw(scroller, [inspection, epoch, position, head], fetchPage);

  const event = seq !== null && past?.event;
  byId("event").hidden = !event;
  redraw(byId("event"), [event], (box) => fill(box, event && code(json(ownFieldsFirst(event)))));
  byId("log-earlier").hidden = !(first > 1 && last > 0);
  byId("log-earlier").onclick = () => inspection.seek(first - 1);
  byId("log-later").hidden = seq === null || last < 0 || last >= head;
  byId("log-later").onclick = () => inspection.seek(last + 1);
  redraw(list, [page, position], () => drawRows(position));
  redraw(byId("log"), [seq, scroller.clientHeight, scroller.clientWidth], revealSelected);
}

const ownFieldsFirst = ({ session_id, seq, at, cursor, ...own }) => ({ ...own, seq, at, cursor });
const selectedRow = () => list.querySelector('[aria-current="true"]');
const revealSelected = () => selectedRow()?.scrollIntoView({ block: "nearest" });

const fetchPage = coalesced(async () => {
  const asked = { inspection, epoch: inspection.epoch };
  const query = { id: inspection.id, seq: inspection.position, head: inspection.head };
  // A lost connection and a damaged log have notices of their own.
  const answer = await inspect("log", query).catch(() => null);
  if (!answer || asked.inspection !== inspection) return;
  page = { ...asked, ...answer };
  drawLog(inspection);
}, 150);

function drawRows(position) {
  const hadFocus = list.contains(document.activeElement);
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  const kept = list.lastChild;
  const runs = runsOf(page.events);
  const selected = runs.findLast((run) => run.first <= position);
  reconcile(list, runs, {
    key: (run) => run.first,
    create: () => h("li", {}, h("button", {}, h("span"), h("b"), h("span"))),
    update: ({ firstChild: button }, run) => {
      const [seq, type, gist] = button.children;
      setText(seq, String(run.first));
      setText(type, run.seq > run.first ? `${run.type} ×${run.seq - run.first + 1}` : run.type);
      setText(gist, run.gist);
      button.className = run.first > position ? "ahead" : "";
      button.setAttribute("aria-current", run === selected);
      button.tabIndex = run === (selected ?? runs[0]) ? 0 : -1;
      button.onclick = () => inspection.goTo(run.seq);
    },
  });
  // New events must not pull the list away from someone who has scrolled back in it.
  if (inspection.seq !== null || wasAtEnd || !kept?.isConnected) revealSelected();
  if (hadFocus) selectedRow()?.focus({ preventScroll: true });
}

/** The pieces of a reply would crowd out all else, so each run of them is one row. */
function runsOf(events) {
  const runs = [];
  for (const event of events) {
    const run = runs.at(-1);
    if (event.type === "reply_delta" && run?.type === event.type) {
      Object.assign(run, { seq: event.seq, gist: (run.gist + event.gist).slice(0, 100) });
    } else runs.push({ ...event, first: event.seq });
  }
  return runs;
}

list.addEventListener("keydown", (event) => {
  const row = event.target.closest("li");
  const next = { ArrowUp: row.previousSibling, ArrowDown: row.nextSibling }[event.key];
  if (!next) return;
  event.preventDefault();
  next.firstChild.click();
});
