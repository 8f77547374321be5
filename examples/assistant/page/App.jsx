import { generateId } from "ai";
import { Sparkles } from "lucide-react";
import { useEffect, useState } from "react";
import { watchSessions } from "/chat/client.js";
import { Chat } from "./Chat.jsx";
import { Notice } from "./controls.jsx";
import { explain, getJson, sendJson } from "./request.js";
import { Sidebar } from "./Sidebar.jsx";
import { useLive } from "./useLive.js";

export function App() {
  const [user, setUser] = useState();
  const [problem, setProblem] = useState(null);
  const report = (error) => setProblem(explain(error));
  const check = () => getJson("/user").then(setUser, report);
  const recheck = () => getJson("/user").then(setUser, () => {}); // Another tab may have changed it.
  useEffect(() => {
    check();
    window.onfocus = recheck;
  }, []);

  function change(method, user) {
    setProblem(null);
    history.replaceState(null, "", "/");
    sendJson(method, "/user", { user }).then(check, report);
  }

  return (
    <>
      {user && <Home key={user} user={user} recheck={recheck} onSignOut={() => change("DELETE")} />}
      {user === null && <SignIn onChoose={(name) => change("PUT", name)} />}
      {problem && (
        <Notice className="toast" onDismiss={() => setProblem(null)}>
          {problem}
        </Notice>
      )}
    </>
  );
}

function SignIn({ onChoose }) {
  return (
    <main className="sign-in">
      <Sparkles className="logo" />
      <h1>Assistant</h1>
      <p>This sign-in is a stand-in, with no password. Each user sees only their own chats.</p>
      {["alice", "bob"].map((name) => (
        <button key={name} className="button" onClick={() => onChoose(name)}>
          Continue as {name}
        </button>
      ))}
    </main>
  );
}

function Home({ user, recheck, onSignOut }) {
  const newId = () => `${user}.${generateId()}`;
  const [id, setId] = useState(() => location.hash.slice(1) || newId());
  const [limit, setLimit] = useState(50);
  const list = useLive(`${limit} chats of ${user}`, () => watchSessions({ limit }));

  useEffect(() => history.replaceState(null, "", `#${id}`), [id]);
  useEffect(() => {
    window.onhashchange = () => setId(location.hash.slice(1) || newId());
  }, []);
  // The server ends the stream after a sign-out in any tab.
  useEffect(() => void recheck(), [list.connection]);

  return (
    <div className="home">
      <Sidebar
        user={user}
        list={list}
        current={id}
        onNew={() => (location.hash = newId())}
        onMore={() => setLimit(limit + 50)}
        onSignOut={onSignOut}
      />
      <Chat key={id} id={id} user={user} />
    </div>
  );
}
