import { isToolUIPart } from "ai";
import { ChevronLeft, ChevronRight, FileText, Pencil, RefreshCw } from "lucide-react";
import { useState } from "react";
import { IconButton, submitOnEnter } from "./controls.jsx";
import { Markdown } from "./Markdown.jsx";
import { Tool } from "./Tool.jsx";

export function Message({ message, chat }) {
  const isUsers = message.role === "user";
  const text = message.parts.map((part) => (part.type === "text" ? part.text : "")).join("");
  if (chat.editing?.id === message.id) return <Editor message={message} chat={chat} />;

  return (
    <article className={message.role} aria-label={isUsers ? "You" : "Assistant"}>
      {joinTexts(message.parts).map((part, n) => {
        if (part.type === "file") return <File key={n} file={part} />;
        if (isToolUIPart(part)) return <Tool key={part.toolCallId} part={part} chat={chat} />;
        if (part.type !== "text") return null;
        return isUsers ? (
          <p key={n} className="bubble">
            {part.text}
          </p>
        ) : (
          <Markdown key={n}>{part.text}</Markdown>
        );
      })}
      <footer>
        <Switcher message={message} chat={chat} />
        <IconButton
          icon={isUsers ? Pencil : RefreshCw}
          label={isUsers ? "Edit" : "Regenerate"}
          disabled={chat.isBusy}
          onClick={() =>
            isUsers ? chat.setEditing({ id: message.id, text }) : chat.regenerate(message.id)
          }
        />
        {message.metadata?.interrupted && <small>Cut short</small>}
      </footer>
    </article>
  );
}

/** After a crash a reply goes on in a new step, perhaps in the middle of a sentence. */
function joinTexts(parts) {
  const joined = [];
  for (const part of parts.filter(({ type }) => type !== "step-start")) {
    const goesOn = part.type === "text" && joined.at(-1)?.type === "text";
    joined.push(goesOn ? { ...part, text: joined.pop().text + part.text } : part);
  }
  return joined;
}

function Switcher({ message, chat }) {
  const { alternatives: ids = [], alternativeIndex: at = 0 } = message.metadata ?? {};
  const count = Math.max(ids.length, at + 1); // A reply is among them only once it is stored.
  if (count < 2) return null;
  const step = (to, icon, label) => (
    <IconButton
      icon={icon}
      label={label}
      disabled={!ids[to] || chat.isBusy}
      onClick={() => chat.switchTo(ids[to])}
    />
  );
  return (
    <span className="switcher" role="group" aria-label="Versions">
      {step(at - 1, ChevronLeft, "Previous version")}
      {at + 1} / {count}
      {step(at + 1, ChevronRight, "Next version")}
    </span>
  );
}

function Editor({ message, chat }) {
  const { editing, setEditing } = chat;
  async function submit(event) {
    event.preventDefault();
    if (!editing.text.trim()) return;
    setEditing(null);
    if (!(await chat.edit(message, editing.text))) setEditing(editing);
  }
  return (
    <form
      className="card editor"
      onSubmit={submit}
      onKeyDown={({ key }) => key === "Escape" && setEditing(null)}
    >
      <textarea
        aria-label="Edited message"
        autoFocus
        value={editing.text}
        onFocus={({ target }) => (target.selectionStart = target.value.length)}
        onChange={({ target }) => setEditing({ ...editing, text: target.value })}
        onKeyDown={submitOnEnter}
      />
      <div className="buttons">
        <button type="button" className="button" onClick={() => setEditing(null)}>
          Cancel
        </button>
        <button className="button primary">Save and send</button>
      </div>
    </form>
  );
}

function File({ file: { url, filename = "File", mediaType } }) {
  if (/^image\/(png|jpeg|gif|webp)$/.test(mediaType))
    return <img className="picture" src={url} alt={filename} />;
  return (
    <a className="file" href={url} download={filename}>
      <FileText />
      <span className="title">{filename}</span>
    </a>
  );
}
