// All that the page knows of the open session: its live view, a view of its past, and its chart.

import { coalesced, inspect, openSession } from "./api.js";
import { report } from "./notices.js";
import { rememberSeq } from "./route.js";

export class Inspection {
  /** The seq that is being looked at, or null to follow the log. */
  seq = null;
  past = null;
  chart = { seq: 0, points: [], damage: null };
  /** Counts snapshots. After one, the session may be another that has the same id. */
  epoch = 0;

  #changed;
  #unsubscribe = null;
  #charted = "";
  #closed = false;

  constructor(id, changed) {
    this.id = id;
    this.#changed = changed;
    this.session = openSession(id, ({ type }) => {
      if (type === "snapshot" && this.epoch++) this.#fetchPast();
    });
    this.connect(!document.hidden);
  }

  get live() {
    return this.session.getSnapshot();
  }

  /** What to draw. Until a view of the past has come, the one before it stays. */
  get view() {
    return (this.seq !== null && this.past) || this.live;
  }

  get head() {
    return this.epoch ? this.live.seq : this.chart.seq;
  }

  get position() {
    return this.seq ?? this.head;
  }

  /** The log is damaged, and so the session has no present state. */
  get unreadable() {
    return Boolean(this.chart.damage) && !this.epoch;
  }

  connect(wanted) {
    this.#unsubscribe?.();
    this.#unsubscribe = wanted ? this.session.subscribe(() => this.#moved()) : null;
  }

  close() {
    this.#closed = true;
    this.connect(false);
  }

  goTo(seq) {
    this.seq = seq;
    if (seq === null) this.past = null;
    rememberSeq(this.id, seq);
    this.#fetchPast();
    this.#changed();
  }

  /** Go to a seq that may be out of range. The end of a sound log means the present. */
  seek(seq) {
    const bounded = Math.max(0, Math.min(Math.round(seq), this.head));
    this.goTo(bounded === this.head && !this.unreadable ? null : bounded);
  }

  async loadEarlier() {
    const { past, id } = this;
    if (this.view !== past) return void (await this.session.loadEarlier());
    const page = await inspect("state", { id, seq: past.seq, before: past.first_index });
    if (this.past === past) this.past = { ...page, messages: [...page.messages, ...past.messages] };
  }

  #moved() {
    const mark = `${this.epoch} ${this.live.token_count} ${this.live.connection}`;
    if (mark !== this.#charted) this.#fetchChart();
    this.#charted = mark;
    this.#changed();
  }

  #fetchChart = coalesced(async () => {
    if (this.#closed) return;
    // A failure here is a lost connection, which has a notice of its own.
    this.chart = await inspect("chart", { id: this.id }).catch(() => this.chart);
    if (this.unreadable) this.connect(false);
    this.#changed();
  }, 300);

  #fetchPast = coalesced(async () => {
    const { id, seq } = this;
    if (seq === null || this.#closed) return;
    try {
      const past = await inspect("state", { id, seq });
      if (this.seq !== null) this.past = past;
    } catch (error) {
      if (this.#closed) return;
      report(error);
      if (this.seq === seq) this.goTo(this.past?.seq ?? null);
    }
    this.#changed();
  });
}
