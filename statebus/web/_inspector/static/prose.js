// The little Markdown that models mostly write: paragraphs, lists, headings, code, bold and links.
// Anything else, HTML and images among it, is shown as it was typed.

import { h } from "./dom.js";

const CODE = /`([^`]+)`/;
const BOLD = /\*\*(?=[^\s*])((?:[^*]|\*(?!\*))+)(?<=\S)\*\*/;
const LINK = /(?<!!)\[([^[\]]+)\]\((https?:\/\/[^\s()]+)\)/;
const INLINE = new RegExp([CODE, BOLD, LINK].map((part) => part.source).join("|"), "g");
const ITEM = /^(?:[-*]|(\d{1,9})\.) (.*)/;
const HEADING = /^#{1,6} (.*)/;
const FENCE = /^\s*```/;

export function prose(text) {
  const root = h("div", { class: "prose" });
  let open = null;
  const begin = (element) => (open = root.appendChild(element));
  for (const line of text.split(/\r?\n/)) {
    const item = ITEM.exec(line);
    if (FENCE.test(line)) open = open?.localName === "pre" ? null : begin(h("pre"));
    else if (open?.localName === "pre") open.append(`${line}\n`);
    else if (!line.trim()) open = null;
    else if (item) {
      const list = item[1] ? "ol" : "ul";
      if (open?.localName !== list) begin(h(list, { start: item[1] }));
      open.append(h("li", {}, inline(item[2])));
    } else if (HEADING.test(line)) {
      begin(h("p", { class: "heading" }, inline(HEADING.exec(line)[1])));
      open = null;
    } else if (open?.localName === "p") open.append("\n", ...inline(line));
    else begin(h("p", {}, inline(line)));
  }
  return root;
}

function inline(line) {
  const parts = [];
  let at = 0;
  for (const match of line.matchAll(INLINE)) {
    const [whole, literal, bold, label, href] = match;
    parts.push(line.slice(at, match.index));
    if (literal) parts.push(h("code", {}, literal));
    else if (bold) parts.push(h("strong", {}, inline(bold)));
    else parts.push(h("a", { href, title: href, target: "_blank", rel: "noreferrer" }, label));
    at = match.index + whole.length;
  }
  return [...parts, line.slice(at)];
}
