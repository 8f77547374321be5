// The blocks of a message other than tool calls.

import { clipped, code, fill, h, redraw } from "./dom.js";
import { json, words } from "./format.js";
import { prose } from "./prose.js";

const PICTURE = /^data:image\/(png|jpeg|gif|webp);base64,/;
const LONG_PROSE = 40000;

export function createBlock({ type }) {
  if (type === "text" || type === "image") return h("div");
  const label = { thinking: "Thinking", tool_result: "Result of an earlier call" }[type];
  const options = { class: type === "thinking" && type };
  return h("details", options, h("summary", {}, label ?? words(type)), h("div"));
}

/** Thinking is unfolded while it grows, and folds away when the answer begins. */
export function updateBlock(element, block, isGrowing) {
  if (block.type === "thinking") redraw(element, [isGrowing], () => (element.open = isGrowing));
  const body = element.localName === "details" ? element.lastChild : element;
  redraw(body, [block], () => fill(body, contentOf(block)));
}

export function contentOf(block) {
  switch (block.type) {
    case "text":
      return clipped(block.text, LONG_PROSE, prose);
    case "thinking":
      return clipped(block.thinking, LONG_PROSE, (text) => h("p", {}, text));
    case "image":
      return image(block);
    case "tool_result":
      if (typeof block.content === "string") return code(block.content);
      return block.content.map((part) =>
        part.type === "text" ? code(part.text) : contentOf(part),
      );
    default:
      return code(json(block));
  }
}

/** Loading an image from its URL would tell that host of the reader, so only inline ones show. */
function image({ url, data, media_type }) {
  const src = data ? `data:${media_type};base64,${data}` : (url ?? "");
  if (PICTURE.test(src)) return h("img", { src, alt: "An image in the message" });
  return h("p", { class: "hint" }, `Image, not loaded: ${src.slice(0, 300)}`);
}
