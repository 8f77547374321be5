// The blocks of a message other than tool calls.

import { downloadUrl } from "./api.js";
import { clipped, code, fill, h, redraw } from "./dom.js";
import { indented, json, size, words } from "./format.js";
import { prose } from "./prose.js";
import { currentRoute } from "./route.js";

const PICTURE = /^data:image\/(png|jpeg|gif|webp);base64,/;
const LONG_PROSE = 40000;

export function createBlock({ type }) {
  if (["text", "image", "file_ref"].includes(type)) return h("div");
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
    case "file_ref":
      return [picture(block), file(block)];
    case "tool_result":
      if (block.erased) return erased();
      if (typeof block.content === "string") return code(indented(block.content));
      return block.content.flatMap((part) =>
        part.type === "text" ? code(indented(part.text)) : contentOf(part),
      );
    default:
      return code(json(block));
  }
}

export const erased = () => h("p", { class: "hint" }, "This was erased.");

function picture(block) {
  const src = downloadUrl(currentRoute().session, block);
  const shows = PICTURE.test(`data:${block.media_type};base64,`);
  return shows && h("img", { src, alt: "", loading: "lazy" });
}

export function file(block) {
  const href = downloadUrl(currentRoute().session, block);
  const link = h("a", { href, download: "" }, h("bdi", {}, block.name ?? "Unnamed file"));
  return h("p", { class: "file" }, link, h("span", {}, `${block.media_type}, ${size(block.size)}`));
}

/** Loading an image from its URL would tell that host of the reader, so only inline ones show. */
function image({ url, data, media_type }) {
  const src = data ? `data:${media_type};base64,${data}` : (url ?? "");
  if (PICTURE.test(src)) return h("img", { src, alt: "An image in the message" });
  return h("p", { class: "hint" }, `Image, not loaded: ${src.slice(0, 300)}`);
}
