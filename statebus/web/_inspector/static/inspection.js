// All that the page knows of the open session: its live view, a view of its past, and its chart.

import { coalesced, inspect, openSession } from "./api.js";
import { report } from "./notices.js";
import { rememberPlace } from "./route.js";

export class Inspection {
  /** The seq that is being looked at, or null to follow the log. */
  seq = null;
  /** The id of a message whose branch is being looked at, or null. */
  branch = null;
  /** The view at that seq and in that branch. */
  past = null;
  /** The index of a message that is to be brought into view. */
  sought = null;
  chart = { seq: 0, points: [], damage: null };
  /** With no turn or run going on, the server says which calls can still be approved. */
  approvable = null;
  /** Counts snapshots. After one, the session may be another that has the same id. */
  epoch = 0;

  #changed;
  #unsubscribe = null;
  #charted = "";
  #closed = false;
  /** What `past` was asked for with. */
  #shown = null;

  constructor(id, changed) {
    this.id = id;
    this.#changed = changed;
    this.session = openSession(id, ({ type }) => {
      if (type !== "snapshot") return;
      if (this.epoch++ && this.live.seq < (this.seq ?? 1)) this.#settle(null, null); // It was deleted.
      this.#fetchPast();
    });
    this.connect(!document.hidden);
  }

  get live() {
    return this.session.getSnapshot();
  }

  get isLive() {
    return this.seq === null && this.branch === null;
  }

  /** What to draw. Until a view of the past has come, the one before it stays. */
  get view() {
    return this.past ?? this.live;
  }

  /** The cost and the files that go with the view. */
  get totals() {
    return this.past ?? this.chart;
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

  goTo(seq, branch = null) {
    this.#settle(seq, branch);
    this.#fetchPast();
  }

  #settle(seq, branch) {
    [this.seq, this.branch] = [seq, branch];
    if (this.isLive) this.past = this.#shown = null;
    rememberPlace(this.id, { seq, branch });
    this.#changed();
  }

  /** Go to a seq that may be out of range. The end of a sound log means the present. */
  seek(seq) {
    const bounded = Math.max(0, Math.min(Math.round(seq), this.head));
    this.goTo(bounded === this.head && !this.unreadable ? null : bounded);
  }

  /** Give `sought` once, when the view that it belongs to has come. */
  takeSought() {
    const { sought } = this;
    if (!(this.isLive ? this.epoch : this.past)) return null;
    this.sought = null;
    return sought;
  }

  /** Null means that it is not known yet. */
  canApprove(key) {
    const { turn_id, run_id } = this.live;
    return Boolean(turn_id ?? run_id) || (this.approvable?.includes(key) ?? null);
  }

  async loadBackTo(index) {
    let first = Infinity;
    // A request that brings nothing ends this too.
    while (Math.max(index, 0) < this.view.first_index && this.view.first_index < first) {
      first = this.view.first_index;
      await this.#loadEarlier(Math.min(first - index, 1000));
    }
  }

  async #loadEarlier(limit) {
    const { past } = this;
    if (!past) return void (await this.session.loadEarlier(limit));
    const { branch } = this.#shown;
    const page = await this.#stateAt(past.seq, branch, { before: past.first_index, limit });
    if (this.past === past) this.past = { ...page, messages: [...page.messages, ...past.messages] };
  }

  #stateAt(seq, branch, page) {
    return inspect("state", { id: this.id, seq, ...(branch === null ? {} : { branch }), ...page });
  }

  #moved() {
    const { token_count, message_count, usage, connection, turn_id, run_id } = this.live;
    const mark = JSON.stringify([this.epoch, token_count, message_count, usage, connection]);
    if (mark !== this.#charted) {
      this.#fetchChart();
      if (this.seq === null) this.#fetchPast();
    }
    this.#charted = mark;
    const isAsking = this.live.open_calls.some(({ status }) => status === "asking");
    if (isAsking && !(turn_id ?? run_id)) this.#fetchApprovable();
    else this.approvable = null;
    this.#changed();
  }

  #fetchApprovable = coalesced(async () => {
    if (this.#closed) return;
    const { cursor } = this.live;
    const answer = await inspect("approvable", { id: this.id }).catch(() => null);
    if (answer && cursor === this.live.cursor) this.approvable = answer.keys;
    this.#changed();
  });

  #fetchChart = coalesced(async () => {
    if (this.#closed) return;
    // A failure here is a lost connection, which has a notice of its own.
    this.chart = await inspect("chart", { id: this.id }).catch(() => this.chart);
    if (this.unreadable) {
      this.connect(false);
      this.#fetchPast();
    }
    this.#changed();
  }, 300);

  #fetchPast = coalesced(async () => {
    const { seq, branch, epoch } = this;
    if (this.isLive || this.#closed || !(epoch || this.unreadable)) return;
    const isWanted = () => !this.#closed && this.seq === seq && this.branch === branch;
    try {
      const past = await this.#stateAt(this.position, branch);
      if (this.isLive || this.branch !== branch) return;
      if (past.branch && branch !== this.#shown?.branch) this.sought = past.branch.index;
      const isCutOff = past.branch?.is_cut_off;
      [this.past, this.#shown] = [past, { seq, branch: isCutOff ? branch : null, epoch }];
      if (past.branch && !isCutOff && isWanted()) this.#settle(seq, null);
    } catch (error) {
      if (!isWanted()) return;
      report(error);
      // Fall back on what is at hand, and ask for nothing: that could fail too, again and again.
      const kept = this.#shown?.epoch === this.epoch ? this.#shown : { seq: null, branch: null };
      this.#settle(kept.seq, kept.branch);
    }
    this.#changed();
  });
}
