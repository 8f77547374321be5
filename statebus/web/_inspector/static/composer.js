// The box to chat in, which the demo has and a plain inspector has not.

import { byId, fill, h, once, redraw } from "./dom.js";
import { report } from "./notices.js";
import { linkTo } from "./route.js";
import { showLatest } from "./transcript.js";

const [form, field] = [byId("composer"), byId("text")];
/** A new session gets its mark only after its first message, and must not lose the box between. */
const accepted = new WeakSet();

let inspection = null;

/** Returns whether the open session takes messages. */
export function drawComposer(current, chat) {
  inspection = current;
  const live = inspection?.live;
  if (chat && live?.cursor && (!live.seq || chat.mark in live.metadata)) accepted.add(inspection);
  form.hidden = !accepted.has(inspection) || !inspection.isLive;
  byId("new").hidden = !chat;
  redraw(byId("suggestions"), [chat], (box) =>
    fill(
      box,
      chat?.suggestions.map((text) =>
        h("button", { type: "button", onclick: once(() => send(text)) }, text),
      ),
    ),
  );
  return !form.hidden;
}

async function send(text) {
  showLatest();
  try {
    await inspection.session.send(text);
  } catch (error) {
    field.value = [text, field.value].filter(Boolean).join("\n");
    report(error);
  }
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (field.value.trim()) send(field.value);
  field.value = "";
});

field.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});

byId("new").onclick = once(() => (location.hash = linkTo(`chat-${Date.now().toString(36)}`)));
