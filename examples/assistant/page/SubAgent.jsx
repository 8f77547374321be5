import { useEffect, useState } from "react";
import { openSession, textOf } from "/chat/client.js";
import { Notice } from "./controls.jsx";
import { Markdown } from "./Markdown.jsx";
import { explain, getJson } from "./request.js";
import { useLive } from "./useLive.js";

/** A sub-agent has a session of its own. It is followed while it runs, and then fetched once. */
export function SubAgent({ id, isRunning }) {
  const live = useLive(id, () => openSession(id), isRunning);
  const [{ final, error }, setLoaded] = useState({});
  useEffect(() => {
    if (isRunning) return;
    const url = `/chat/sessions/${encodeURIComponent(id)}`;
    getJson(url).then(
      (final) => setLoaded({ final }),
      (error) => setLoaded({ error }),
    );
  }, [id, isRunning]);

  const { messages, draft } = final ?? live;
  const replies = messages.concat(draft ?? []).filter(({ role }) => role === "assistant");
  return (
    <section className="sub-agent" aria-label="Sub-agent">
      <h3>Sub-agent</h3>
      {/* After a crash the answer goes on in a new reply, perhaps in the middle of a sentence. */}
      <Markdown>{replies.map((reply) => textOf(reply)).join("")}</Markdown>
      {error && <Notice>{explain(error)}</Notice>}
    </section>
  );
}
