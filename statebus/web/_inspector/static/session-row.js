// A session in the list: its title or its first words, its status, and what a search found in it.

import { coalesced, inspect } from "./api.js";
import { fill, h, pill, redraw, setText } from "./dom.js";
import { ago, statusOf } from "./format.js";
import { linkTo } from "./route.js";

/** The ids go in a URL, whose length is limited. */
const MOST_IDS = 20;
const MOST_LENGTH = 4000;

/** The first words of sessions that have no title. An edit or an erasure can change them. */
export class Previews {
  #known = new Map();
  #wanted = [];
  #changed;

  constructor(changed) {
    this.#changed = changed;
  }

  of = (id) => this.#known.get(id)?.text;

  want(sessions) {
    this.#wanted = sessions.filter(({ title }) => !title);
    if (this.#stale().length) this.#fetch();
  }

  #stale = () => this.#wanted.filter(({ id, cursor }) => this.#known.get(id)?.cursor !== cursor);

  #fetch = coalesced(async () => {
    for (const stale = this.#stale(); stale.length;) {
      let length = 0;
      const fits = ({ id }, n) => !n || (n < MOST_IDS && (length += id.length) < MOST_LENGTH);
      const some = stale.splice(0, stale.filter(fits).length);
      const query = some.map(({ id }) => ["id", id]);
      // After a failure, the next drawing asks again. This asks for none, so it cannot loop.
      const answer = await inspect("previews", query).catch(() => null);
      if (!answer) return;
      some.forEach(({ id, cursor }, n) =>
        this.#known.set(id, { cursor, text: answer.previews[n] }),
      );
      this.#changed();
    }
  }, 250);
}

export function createRow({ id }) {
  const link = h("a", { href: linkTo(id), title: id }, h("b"), h("span"), h("small"), h("time"));
  return h("li", {}, link, h("div", { class: "hits" }));
}

export function updateRow(row, info, { openId, previews, words }) {
  const [link, hits] = row.children;
  const [name, status, id, time] = link.children;
  const [word, tone] = statusOf(info);
  row.className = info.hasLeft ? "left" : "";
  link.setAttribute("aria-current", info.id === openId);
  name.className = info.is_child ? "child" : "";
  setText(name, info.title || previews.of(info.id) || info.id);
  setText(id, info.id);
  setText(time, ago(info.updated_at));
  redraw(status, [word], () => fill(status, word && pill(word, tone)));
  redraw(hits, [JSON.stringify(info.hits), words], () =>
    fill(
      hits,
      info.hits?.map(({ index, role, snippet }) => {
        const href = linkTo(info.id, { message: index });
        return h("a", { href }, h("span", {}, h("i", {}, role), " ", marked(snippet, words)));
      }),
    ),
  );
}

/** Splitting leaves the words at the odd places. The line begins shortly before the first match. */
function marked(text, words) {
  const split = (line) => line.split(/([\p{L}\p{N}]+)/u);
  const wanted = new Set(split(words.toLowerCase()).filter((_, n) => n % 2));
  const pieces = split(text);
  const isWanted = (piece) => wanted.has(piece.toLowerCase());
  const start = Math.max(pieces.findIndex(isWanted) - 8, 0);
  const shown = pieces
    .slice(start)
    .map((piece) => (isWanted(piece) ? h("mark", {}, piece) : piece));
  return start > 1 ? ["…", ...shown] : [pieces.slice(0, start).join(""), ...shown];
}
