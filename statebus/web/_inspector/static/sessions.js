// The list of sessions, which the server pushes, or in its place what a search has found.

import { watchSessions } from "./api.js";
import { byId, reconcile, setText } from "./dom.js";
import { Search } from "./search.js";
import { Previews, createRow, updateRow } from "./session-row.js";

const PAGE = 100;
const TYPING_PAUSE = 200;
const [field, box] = [byId("filter"), byId("list")];
const statuses = [...byId("statuses").children];

export class SessionList {
  /** Null until the first answer. */
  sessions = null;
  connection = "connecting";

  #limit = PAGE;
  #status = "";
  #hasMore = false;
  #unsubscribe = null;
  #search = null;
  #typing;
  /** The rows as they were last drawn. */
  #drawn = [];
  #isPointedAt = false;
  #previews;
  #changed;

  constructor(changed) {
    this.#changed = changed;
    this.#previews = new Previews(changed);
    field.addEventListener("input", () => {
      clearTimeout(this.#typing);
      this.#typing = setTimeout(() => this.#find(), field.value ? TYPING_PAUSE : 0);
    });
    byId("finder").addEventListener("submit", (event) => this.#openBest(event));
    for (const button of statuses) button.onclick = () => this.#keep(button.value);
    byId("more-sessions").onclick = () => {
      this.#limit += PAGE;
      this.connect();
    };
    box.onpointerenter = box.onpointerleave = ({ type }) => {
      this.#isPointedAt = type === "pointerenter";
      changed();
    };
    setInterval(changed, 30000); // The rows say how long ago they were written.
    this.connect();
  }

  get storeIsEmpty() {
    return this.sessions?.length === 0 && !this.#status;
  }

  /** Watch the page that is now wanted, unless the tab is hidden. */
  connect() {
    this.#unsubscribe?.();
    if (document.hidden) return;
    const watch = watchSessions(this.#limit, this.#status || null);
    let isFirst = true;
    this.#unsubscribe = watch.subscribe(() => {
      const { connection, sessions, next } = watch.getSnapshot();
      this.connection = connection;
      if (connection === "live") {
        if (!isFirst) this.#search?.refresh();
        else if (!this.#search) this.#drawn = [];
        [this.sessions, this.#hasMore, isFirst] = [sessions, Boolean(next), false];
      }
      this.#changed();
    });
  }

  draw(openId) {
    const search = this.#search;
    const rows = (this.#drawn = this.#steadied(search?.sessions ?? this.sessions ?? []));
    const context = { openId, previews: this.#previews, words: search?.words };
    this.#previews.want(rows);
    reconcile(byId("sessions"), rows, {
      key: (info) => info.id,
      create: createRow,
      update: (row, info) => updateRow(row, info, context),
    });
    for (const button of statuses) button.ariaPressed = button.value === this.#status;
    byId("coverage").hidden = !search;
    setText(byId("coverage"), search?.coverage ?? "");
    byId("more-sessions").hidden = Boolean(search) || !this.#hasMore;
    byId("no-sessions").hidden = Boolean(search) || rows.length > 0 || !this.sessions;
    setText(byId("no-sessions"), this.#status ? "None has this status." : "None yet.");
  }

  /** Under the pointer, rows change where they stand, so that a click gets what it aimed at. */
  #steadied(wanted) {
    if (!this.#isPointedAt) return wanted;
    const now = new Map(wanted.map((info) => [info.id, info]));
    const left = (info) => ({ ...info, hits: null, hasLeft: true });
    const kept = this.#drawn.map((info) => now.get(info.id) ?? left(info));
    for (const { id } of kept) now.delete(id);
    // A search finds older and older sessions, which can join the end.
    return this.#search || !kept.length ? [...kept, ...now.values()] : kept;
  }

  #keep(status) {
    [this.#status, this.#limit] = [status, PAGE];
    this.connect();
    this.#find();
  }

  #find() {
    clearTimeout(this.#typing);
    this.#search?.drop();
    this.#search = field.value.trim() ? new Search(field.value, this.#status, this.#changed) : null;
    this.#drawn = [];
    box.scrollTop = 0;
    this.#changed();
  }

  async #openBest(event) {
    event.preventDefault();
    this.#find();
    const link = await this.#search?.best();
    if (link) location.hash = link;
  }
}
