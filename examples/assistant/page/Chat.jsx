import { Clock, Menu, X } from "lucide-react";
import { useEffect, useRef } from "react";
import { textOf } from "/chat/client.js";
import { Composer } from "./Composer.jsx";
import { IconButton, Notice } from "./controls.jsx";
import { Message } from "./Message.jsx";
import { useAssistant } from "./useAssistant.js";
import { Welcome } from "./Welcome.jsx";

export function Chat({ id, user }) {
  const chat = useAssistant(id);
  const { messages, view } = chat;
  const title = view.metadata.title ?? "New chat";
  const isNew =
    view.connection === "live" && !view.message_count && !messages.length && !chat.isBusy;
  const scroller = useRef();
  useEffect(() => void (document.title = `${title} · Assistant`), [title]);

  function send(text, files) {
    scroller.current.scrollTop = 0; // It is a reversed column, so 0 is the end, and stays the end.
    return chat.send(text, files);
  }

  return (
    <main className="chat">
      <header>
        <IconButton icon={Menu} label="Show chats" className="menu" popoverTarget="sidebar" />
        <h1>{title}</h1>
        <span role="status">
          {view.connection === "reconnecting" && (
            <span className="badge waiting">Reconnecting…</span>
          )}
        </span>
      </header>
      <div className="scroller" ref={scroller}>
        {isNew && <Welcome user={user} onChoose={send} />}
        <div
          className="column"
          role="log"
          aria-label="Messages"
          aria-busy={chat.isBusy}
          hidden={isNew}
        >
          {/* Keyed by place, so that a version's switcher keeps the keyboard's focus. */}
          {messages.map((message, n) => (
            <Message key={n} message={message} chat={chat} />
          ))}
          {chat.isBusy && view.status !== "waiting" && <p className="working">Working…</p>}
          {!chat.isBusy &&
            (view.status === "error" || view.messages.at(-1)?.source.kind === "user") && (
              <Unanswered chat={chat} />
            )}
          {view.connection === "refused" && <Notice>This chat is not yours to open.</Notice>}
        </div>
      </div>
      <div className="column dock">
        {chat.problem && <Notice onDismiss={chat.dismiss}>{chat.problem}</Notice>}
        <Queue chat={chat} />
        <Composer
          isBusy={chat.isBusy}
          canStop={Boolean(view.run_id)}
          onSend={send}
          onStop={chat.stop}
        />
      </div>
    </main>
  );
}

function Unanswered({ chat }) {
  const { status, error } = chat.view;
  return (
    <Notice>
      {status === "error" ? `The reply failed. ${error}` : "This message has no reply."}
      <button className="link" onClick={() => chat.regenerate()}>
        Try again
      </button>
    </Notice>
  );
}

function Queue({ chat }) {
  const queued = chat.view.inbox.filter(
    ({ id }) => !chat.messages.some((shown) => shown.id === id),
  );
  return (
    <ul className="queue" aria-label="Queued messages">
      {queued.map((message) => (
        <li key={message.id}>
          <Clock />
          <small>Queued</small>
          <span className="title">{textOf(message) || "Files"}</span>
          <IconButton icon={X} label="Withdraw" onClick={() => chat.withdraw(message.id)} />
        </li>
      ))}
    </ul>
  );
}
