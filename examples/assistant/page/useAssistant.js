import { useChat } from "@ai-sdk/react";
import { DefaultChatTransport } from "ai";
import { useEffect, useMemo, useState } from "react";
import { openSession } from "/chat/client.js";
import { explain, getJson, request } from "./request.js";
import { useLive } from "./useLive.js";

/** `sendMessage` resolves only after the reply, so this tells the sender when its post is taken. */
class Transport extends DefaultChatTransport {
  sendMessages(options) {
    // Leaving the chat must not lose a message on its way. The reply is still closed then.
    const posted = super.sendMessages({ ...options, abortSignal: undefined });
    options.metadata.onPost(posted);
    return posted;
  }
}
const transport = new Transport({ api: "/chat/ai-sdk", fetch: request });

/** `sendMessage` takes a FileList, and only a DataTransfer can make one. */
function fileList(files) {
  const transfer = new DataTransfer();
  for (const file of files) transfer.items.add(file);
  return transfer.files;
}

/**
 * `useChat`, kept in step with the session. It hears only the replies that it asks for, while the
 * session's `view` hears everything: other tabs, the queue, approvals and crashes.
 */
export function useAssistant(id) {
  const chat = useChat({ id, transport, throttle: 40 });
  const session = useMemo(() => openSession(id), [id]);
  const view = useLive(id, () => openSession(id));
  const [problem, setProblem] = useState(null);
  const [loaded, setLoaded] = useState({});
  const [editing, setEditing] = useState(null);
  const path = encodeURIComponent(id);
  const isStreaming = chat.status === "submitted" || chat.status === "streaming";
  const isBusy = isStreaming || Boolean(view.run_id) || view.inbox.length > 0;
  const lacksRun = (messages) => !messages.some((message) => message.id === view.run_id);

  // Between streams, load the messages again whenever the session moves, and join any reply.
  useEffect(() => {
    if (isStreaming || view.connection !== "live") return;
    let isCurrent = true;
    async function load() {
      if (!isCurrent) return;
      const found = await getJson(`/chat/ai-sdk/${path}/messages`).then(
        (all) => ({ all }),
        (error) => ({ error }),
      );
      if (!isCurrent) return;
      setLoaded(found);
      const isRunning = view.run_id && view.status !== "waiting";
      if (found.error || isRunning) setTimeout(load, 2000); // Unless a stream has begun by then.
      if (found.error) return;
      const messages = found.all.filter(({ metadata }) => !metadata.queued);
      chat.setMessages(messages);
      if (isRunning && !lacksRun(messages)) chat.resumeStream();
    }
    load();
    return () => void (isCurrent = false);
  }, [isStreaming, view.connection, view.run_id, view.status, view.draft?.id ?? view.seq]);

  // A stream cannot bring a user's message, so leave one that answers a message this tab lacks.
  const isBehind = chat.status === "streaming" && view.run_id && lacksRun(chat.messages);
  useEffect(() => void (isBehind && chat.stop()), [isBehind]);

  // With these ids, the server refuses to cut off turns that this tab has not shown.
  const seen = chat.messages.map((message) => message.id);
  const newest = chat.messages.findLast(({ role }) => role === "user")?.id;
  const post = (start) =>
    new Promise((onPost) => start({ body: { seen }, metadata: { onPost } })).catch((error) => {
      chat.setMessages(chat.messages); // As they were before the attempt.
      throw error;
    });

  /** An action resolves to whether it worked. If not, `problem` says why. */
  const action =
    (act) =>
    async (...args) => {
      setProblem(null);
      return act(...args).then(
        () => true,
        (error) => (setProblem(explain(error)), false),
      );
    };

  return {
    messages: chat.messages,
    view,
    isBusy,
    editing,
    setEditing,
    problem: problem ?? (loaded.error && view.connection === "live" && explain(loaded.error)),
    dismiss: () => setProblem(null),
    send: action(async (text, files = []) => {
      if (loaded.all && !isBusy)
        return post((options) =>
          chat.sendMessage({ text: text || undefined, files: fileList(files) }, options),
        );
      const attachments = await Promise.all(files.map((file) => session.upload(file)));
      return session.send(text, { attachments });
    }),
    edit: action(({ id: messageId, parts }, text) => {
      const files = parts.filter((part) => part.type === "file");
      return post((options) => chat.sendMessage({ text, files, messageId }, options));
    }),
    regenerate: action((messageId) =>
      post((options) => chat.regenerate({ messageId, ...options })),
    ),
    switchTo: action((messageId) => session.switchTo(messageId, { last_seen: newest })),
    withdraw: action(async (messageId) => {
      if (!(await session.withdraw(messageId)))
        throw new Error("That message has already started.");
    }),
    approve: action(session.approve),
    deny: action(session.deny),
    // `chat.stop()` would only close the connection, and the run would go on.
    stop: action(() => session.cancel(view.run_id)),
  };
}
