// The list of sessions, kept fresh by asking every second.

import { coalesced, listSessions } from "./api.js";
import { byId, h, reconcile, setText } from "./dom.js";
import { ago, count, secondsSince } from "./format.js";
import { linkTo } from "./route.js";

const PAGE = 100;
const filter = byId("filter");

export class SessionList {
  /** Null until the first answer. */
  sessions = null;
  /** What the last request failed with, if it did. */
  failure = null;

  #pages = 1;
  #hasMore = false;
  #changed;

  constructor(changed) {
    this.#changed = changed;
    filter.addEventListener("input", changed);
    byId("finder").addEventListener("submit", (event) => this.#openMatch(event));
    byId("more-sessions").addEventListener("click", () => this.refresh(this.#pages++));
    setInterval(() => document.hidden || this.failure?.status === 403 || this.refresh(), 1000);
    this.refresh();
  }

  refresh = coalesced(async () => {
    try {
      const found = new Map();
      let next = null;
      for (let page = 0; page < this.#pages && (next || !page); page++) {
        const answer = await listSessions(PAGE, next);
        for (const info of answer.sessions) found.set(info.id, info);
        next = answer.next;
      }
      [this.sessions, this.#hasMore, this.failure] = [[...found.values()], Boolean(next), null];
    } catch (error) {
      this.failure = error;
    }
    this.#changed();
  });

  draw(openId) {
    const shown = this.#matches();
    reconcile(byId("sessions"), shown, {
      key: (info) => info.id,
      create: ({ id }) =>
        h("li", {}, h("a", { href: linkTo(id), title: id }, h("b", {}, id), h("small"))),
      update: (item, info) => {
        item.className = secondsSince(info.updated_at) < 3 ? "fresh" : "";
        item.firstChild.setAttribute("aria-current", info.id === openId);
        setText(
          item.querySelector("small"),
          `${count(info.seq, "event")} · ${ago(info.updated_at)}`,
        );
      },
    });
    byId("more-sessions").hidden = !this.#hasMore;
    byId("no-sessions").hidden = shown.length > 0 || !this.sessions;
    const hint = filter.value ? "None of these matches. Enter opens that exact id." : "None yet.";
    setText(byId("no-sessions"), hint);
  }

  #matches() {
    const wanted = filter.value.toLowerCase();
    return (this.sessions ?? []).filter(({ id }) => id.toLowerCase().includes(wanted));
  }

  #openMatch(event) {
    event.preventDefault();
    const matches = this.#matches().map(({ id }) => id);
    const id = matches.includes(filter.value) ? filter.value : (matches[0] ?? filter.value);
    if (id) location.hash = linkTo(id);
  }
}
