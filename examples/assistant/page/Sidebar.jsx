import { LogOut, Search, Sparkles, SquarePen } from "lucide-react";
import { useEffect, useState } from "react";
import { searchSessions } from "/chat/client.js";
import { IconButton, Notice } from "./controls.jsx";
import { explain } from "./request.js";

const STATUSES = { running: "Working", waiting: "Needs you", error: "Failed" };

/** On a narrow screen it is a popover, which the chat's header opens. */
export function Sidebar({ user, list, current, onNew, onMore, onSignOut }) {
  const [query, setQuery] = useState("");
  const close = ({ target, currentTarget }) =>
    target.closest("a, .icon") && currentTarget.togglePopover(false);
  return (
    <aside id="sidebar" popover="auto" onClick={close}>
      <header>
        <Sparkles className="logo" />
        <strong>Assistant</strong>
        <IconButton icon={SquarePen} label="New chat" onClick={onNew} />
      </header>
      <label className="search">
        <Search />
        <input
          type="search"
          aria-label="Search chats"
          placeholder="Search chats"
          value={query}
          onChange={(event) => setQuery(event.target.value)}
        />
      </label>
      {query.trim() ? (
        <Hits query={query} />
      ) : (
        <Chats list={list} current={current} onMore={onMore} />
      )}
      <footer>
        <span className="avatar" aria-hidden>
          {user[0]}
        </span>
        <strong>{user}</strong>
        <IconButton icon={LogOut} label="Sign out" onClick={onSignOut} />
      </footer>
    </aside>
  );
}

function Chats({ list, current, onMore }) {
  // The list comes by last write, so chats that stream at once would keep changing places.
  const chats = list.sessions.toSorted((a, b) => new Date(b.created_at) - new Date(a.created_at));
  return (
    <nav aria-label="Chats">
      {chats.map(({ id, status, metadata }) => (
        <a key={id} href={`#${id}`} aria-current={id === current ? "page" : undefined}>
          <span className="title">{metadata.title}</span>
          {STATUSES[status] && <span className={`badge ${status}`}>{STATUSES[status]}</span>}
        </a>
      ))}
      {list.next && (
        <button className="button" onClick={onMore}>
          Show more
        </button>
      )}
      {list.connection === "live" && !list.sessions.length && <p>Your chats will appear here.</p>}
    </nav>
  );
}

function Hits({ query }) {
  const [{ hits, error }, setFound] = useState({});
  useEffect(() => {
    let isCurrent = true;
    const show = (found) => isCurrent && setFound(found);
    const timer = setTimeout(
      () =>
        searchSessions(query).then(
          (hits) => show({ hits }),
          (error) => show({ error }),
        ),
      150,
    );
    return () => {
      isCurrent = false;
      clearTimeout(timer);
    };
  }, [query]);

  return (
    <nav aria-label="Search results">
      {hits?.map((hit) => (
        <a key={`${hit.session_id} ${hit.message_id}`} href={`#${hit.session_id}`} className="hit">
          <span className="title">{hit.metadata.title}</span>
          <small>{hit.snippet}</small>
        </a>
      ))}
      {hits?.length === 0 && <p>No message has all of these words.</p>}
      {error && <Notice>{explain(error)}</Notice>}
    </nav>
  );
}
