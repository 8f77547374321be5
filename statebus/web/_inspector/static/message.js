// One row of the transcript. A draft and the message that it becomes are the same element.

import { createBlock, updateBlock } from "./blocks.js";
import { stepper } from "./branches.js";
import { fill, h, pill, reconcile, redraw } from "./dom.js";
import { moment } from "./format.js";
import { createCard, updateCard } from "./tool-card.js";

export const createMessage = () =>
  h("article", { class: "message" }, h("header"), h("div", { class: "blocks" }));

export function updateMessage(element, { message, blocks, isDraft, isQueued }, context) {
  const isPinned = context.pinned.includes(message.id);
  redraw(element, [message, isDraft, isPinned, context.inspection], () => {
    const { role, source, timestamp } = message;
    element.dataset.role = role;
    element.classList.toggle("draft", Boolean(isDraft));
    fill(
      element.firstChild,
      h("b", {}, source.kind === "tool" ? "tool" : role),
      source.model && h("span", {}, source.model),
      message.interrupted && pill("interrupted", "warn"),
      message.erased && pill("erased", "warn"),
      isQueued && pill("queued", "idle"),
      isPinned && pill("pinned", "idle"),
      message.alternatives && stepper(message, context.inspection),
      h("time", { datetime: timestamp }, moment(timestamp)),
    );
  });
  reconcile(element.lastChild, blocks, {
    key: (block, index) => `${index} ${block.type}`,
    create: (block) => (block.type === "tool_use" ? createCard() : createBlock(block)),
    update: (child, block) => {
      if (block.type === "tool_use") updateCard(child, block, context);
      else updateBlock(child, block, Boolean(isDraft) && block === blocks.at(-1));
    },
  });
}
