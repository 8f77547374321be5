// The store's durable subscribers. No event tells of their progress, so an open tab asks again.

import { coalesced, inspect, sleep } from "./api.js";
import { byId, fill, h, pill, redraw } from "./dom.js";
import { ago, count, number } from "./format.js";
import { explain } from "./notices.js";
import { linkTo } from "./route.js";

const panel = byId("subscribers");
const isInView = () => panel.offsetParent && !document.hidden;

export const drawSubscribers = coalesced(async () => {
  while (isInView()) {
    const began = Date.now();
    const answer = await inspect("subscribers").catch((error) => ({ trouble: explain(error) }));
    const { subscribers = [], trouble = "The store has no durable subscribers." } = answer;
    const rows = subscribers.map(({ idle, ...info }) => ({ ...info, seen: seen(info, idle) }));
    redraw(panel, [JSON.stringify(rows), trouble], () =>
      fill(panel, rows.length ? rows.map(subscriber) : h("p", { class: "hint" }, trouble)),
    );
    // Counting the lag looks at every session, so a large store is asked less often.
    await sleep(1500 + 5 * (Date.now() - began));
  }
});

const seen = ({ workers }, idle) => (workers ? "now" : ago(Date.now() - idle * 1000));

function subscriber({ name, workers, seen, lag, parked, parked_count }) {
  const figures = { lag: count(lag, "event"), workers: number(workers), "last seen": seen };
  const unshown = parked_count - parked.length;
  return h(
    "section",
    {},
    h("header", {}, h("h2", {}, name), health(lag, parked_count)),
    h(
      "dl",
      { class: "figures" },
      Object.entries(figures).map(([term, value]) => [h("dt", {}, term), h("dd", {}, value)]),
    ),
    parked.map(parkedEvent),
    unshown > 0 && h("p", { class: "hint" }, `${number(unshown)} more are not shown.`),
  );
}

function health(lag, parked) {
  if (parked) return pill(`${number(parked)} parked`, "bad");
  return lag ? pill("behind", "warn") : pill("up to date", "good");
}

function parkedEvent({ session_id, seq, error }) {
  const place = `${session_id}, ${seq === null ? "the notice of its removal" : `seq ${seq}`}`;
  const link = h("a", { href: linkTo(session_id, { seq }) }, place);
  return h("div", { class: "parked" }, link, h("pre", {}, error));
}
