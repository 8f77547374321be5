// One search of the whole store: by id and title, which is quick, and by the words of messages.

import { coalesced, inspect, sleep } from "./api.js";
import { count } from "./format.js";
import { explain } from "./notices.js";
import { linkTo } from "./route.js";

const TOOL = /(?:^|\s)tool:(\S+)/;

export class Search {
  #named = null;
  #said = null;
  #trouble = null;
  #isDropped = false;
  #naming;
  #saying;
  #queries;
  #changed;

  constructor(text, status, changed) {
    this.text = text;
    this.words = text.replace(TOOL, " ");
    const tool = TOOL.exec(text)?.[1] ?? "";
    this.#queries = { named: { q: text, status }, said: { q: this.words, tool, status } };
    this.#changed = changed;
    this.#ask();
  }

  #ask() {
    const fail = (error) => (this.#trouble = explain(error));
    this.#trouble = null;
    this.#naming = this.#findNamed().catch(fail).then(this.#changed);
    this.#saying = this.#findSaid().catch(fail).then(this.#changed);
  }

  async #findNamed() {
    this.#named = await inspect("named", this.#queries.named);
  }

  /** The server reads more logs with each request, and so stops when this does. */
  async #findSaid() {
    do {
      this.#said = await inspect("search", this.#queries.said);
      this.#changed();
    } while (this.#said.unread && !this.#isDropped);
  }

  /** Search again after a write, which may have been an erasure. A slow search rests longer. */
  refresh = coalesced(async () => {
    await Promise.all([this.#naming, this.#saying]);
    if (this.#isDropped) return;
    const began = Date.now();
    this.#ask();
    await Promise.all([this.#naming, this.#saying]);
    await sleep(1000 + 5 * (Date.now() - began));
  });

  drop() {
    this.#isDropped = true;
  }

  /** Those found by name come first, and the exact id first of all. */
  get sessions() {
    if (!this.#named) return [];
    const found = [...this.#named.sessions, ...(this.#said?.sessions ?? [])];
    return [...new Map(found.map((info) => [info.id, info])).values()];
  }

  /** Says how far the search has got, and what it lacks. */
  get coverage() {
    const [named, said] = [this.#named, this.#said];
    if (this.#trouble) return `The search failed: ${this.#trouble}`;
    if (said?.unread) return `Searching… ${count(said.unread, "older session")} still to read.`;
    if (!named || !said) return "Searching…";
    const found = count(this.sessions.length, "session");
    let text = named.more || said.more ? `The newest ${found}.` : `${found}.`;
    if (!this.sessions.length) text = "Nothing matches. Words must be whole. Enter opens that id.";
    return said.damage ? `${text} Not all could be read: ${said.damage}` : text;
  }

  /** Where Enter leads, or null if this search has been replaced meanwhile. */
  async best() {
    await this.#naming;
    if (!this.#named?.sessions.length) await this.#saying;
    const [first] = this.sessions;
    if (this.#isDropped) return null;
    if (this.#named?.sessions.length) return linkTo(first.id);
    return first ? linkTo(first.id, { message: first.hits[0].index }) : linkTo(this.text);
  }
}
