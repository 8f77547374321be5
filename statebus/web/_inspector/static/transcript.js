// The transcript. Only a window of its rows is in the page, and scrolling moves that window.

import { drawCutOff } from "./branches.js";
import { byId, reconcile, redraw, setText } from "./dom.js";
import { count } from "./format.js";
import { createMessage, updateMessage } from "./message.js";
import { report } from "./notices.js";
import { rowsOf } from "./rows.js";

const WINDOW = 90;
const STEP = 30;
/** Pixels from an edge at which the window moves on. */
const NEAR = 400;

const [scroller, list, earlier, later] = ["transcript", "messages", "earlier", "later"].map(byId);

let inspection = null;
let rows = [];
let [start, end] = [0, 0];
/** The transcript index at which the window starts, or null while it follows the end. */
let held = null;
let lastTop = 0;
let loading = false;
let revealing = null;

export function drawTranscript(current) {
  if (current !== inspection) held = null;
  inspection = current;
  const view = inspection?.view;
  const seq = view && view === inspection.past ? inspection.seq : null;
  redraw(list, [inspection, seq], () => (held = null));
  redraw(scroller, [view, inspection?.isLive, inspection?.approvable], draw);
  const sought = inspection?.takeSought() ?? null;
  if (sought !== null) reveal(sought, true);
}

function draw() {
  const anchor =
    held !== null && [...list.children].find((row) => row.offsetTop >= scroller.scrollTop);
  const before = anchor && anchor.offsetTop;
  placeRows();
  if (held === null) scroller.scrollTop = scroller.scrollHeight;
  else if (anchor?.isConnected) scroller.scrollTop += anchor.offsetTop - before;
  lastTop = scroller.scrollTop;
  byId("latest").hidden = held === null;
}

function placeRows() {
  const view = inspection?.view;
  const paired = view ? rowsOf(view) : { rows: [] };
  rows = paired.rows;
  if (view?.draft) {
    const { draft, message_count } = view;
    rows = [
      ...rows,
      { message: draft, blocks: draft.content, index: message_count, isDraft: true },
    ];
  }
  start = held === null ? -1 : rows.findIndex((row) => row.index >= held);
  if (start < 0) [held, start] = [null, Math.max(rows.length - WINDOW, 0)];
  end = Math.min(start + WINDOW, rows.length);
  const context = view && {
    results: paired.results,
    openCalls: new Map(view.open_calls.map(({ call, status }) => [call.key, status])),
    progress: new Map(Object.entries(view.tool_progress)),
    pinned: view.pinned,
    children: new Map(Object.entries(view.children)),
    inspection,
  };
  reconcile(list, rows.slice(start, end), {
    key: (row) => row.message.id,
    create: createMessage,
    update: (element, row) => updateMessage(element, row, context),
  });
  drawCutOff(end === rows.length ? view?.cut_off : null, inspection);
  reconcile(byId("inbox"), view && end === rows.length ? view.inbox : [], {
    key: (message) => message.id,
    create: createMessage,
    update: (element, message) =>
      updateMessage(element, { message, blocks: message.content, isQueued: true }, context),
  });
  label(earlier, rows[start]?.index ?? 0, "earlier message");
  label(later, end < rows.length ? view.message_count - rows[end].index : 0, "later message");
}

function label(button, amount, noun) {
  button.hidden = !amount;
  setText(button, count(amount, noun));
}

async function showEarlier() {
  if (loading || earlier.hidden) return;
  held = rows[start].index;
  if (start < STEP && inspection.view.first_index) {
    loading = true;
    await inspection.loadBackTo(inspection.view.first_index - 100).catch(report);
    loading = false;
    draw();
  }
  if (held !== null) moveTo(Math.max(start - STEP, 0));
}

function showLater() {
  if (end < rows.length) moveTo(Math.min(start + STEP, rows.length - WINDOW));
}

function moveTo(row) {
  held = rows[row].index;
  draw();
}

/** Bring the message at an index into view, or for a result, the card of its call. */
async function reveal(index, isMarked) {
  const asked = (revealing = { inspection });
  await inspection.loadBackTo(index - STEP).catch(report);
  if (asked !== revealing || asked.inspection !== inspection) return;
  placeRows();
  const [key] = rowsOf(inspection.view).answers.get(index) ?? [];
  const holds = (row) => (key ? row.blocks.some((block) => block.key === key) : row.index >= index);
  const place = rows.findIndex(holds);
  if (place < 0) return;
  moveTo(Math.max(Math.min(place - STEP, rows.length - WINDOW), 0));
  const row = list.children[place - start];
  const card = [...row.querySelectorAll(".tool")].find(({ dataset }) => dataset.key === key);
  if (card) card.firstChild.open = true;
  for (const other of list.children) other.classList.toggle("sought", isMarked && other === row);
  scroller.scrollTop = index ? row.offsetTop - scroller.clientHeight / 4 : 0;
  lastTop = scroller.scrollTop;
  if (end === rows.length && scroller.scrollHeight - lastTop - scroller.clientHeight < 1)
    showLatest();
}

export const showFirst = () => inspection && reveal(0, false);

export function showLatest() {
  revealing = null;
  held = null;
  draw();
}

function scrolled() {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  if (!clientHeight || !rows.length || scrollTop === lastTop) return;
  const below = scrollHeight - scrollTop - clientHeight;
  const wentUp = scrollTop < lastTop;
  lastTop = scrollTop;
  if (below < 24 && end === rows.length) held = null;
  else if (wentUp) held = rows[start].index;
  byId("latest").hidden = held === null;
  if (held !== null && wentUp && scrollTop < NEAR) showEarlier();
  else if (below < NEAR) showLater();
}

scroller.addEventListener("scroll", scrolled, { passive: true });
earlier.addEventListener("click", showEarlier);
later.addEventListener("click", showLater);
byId("latest").addEventListener("click", showLatest);
const keepEnd = () => held === null && draw();
new ResizeObserver(keepEnd).observe(scroller);
// A picture has no height until it has loaded.
scroller.addEventListener("load", keepEnd, { capture: true });
