// Runs the real clients for the tests. Each line of input is {code, tab, args}, and gets one line of
// output. The React hooks are the ones in docs/guides/ai-sdk.md, read from that page.
import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { Window } from "happy-dom";

const window = new Window({ url: "http://127.0.0.1/" });
Object.assign(globalThis, { window, document: window.document });
globalThis.navigator ??= window.navigator;
globalThis.requestAnimationFrame = (callback) => setTimeout(callback);
globalThis.cancelAnimationFrame = clearTimeout;

const { createElement, useState } = await import("react");
const { createRoot } = await import("react-dom/client");
const { AssistantRuntimeProvider } = await import("@assistant-ui/react");
const sdks = { 6: await import("ai6"), 7: await import("ai") };

const page = readFileSync(new URL("../../docs/guides/ai-sdk.md", import.meta.url), "utf8");
const source = [...page.matchAll(/```js\n(import [^]*?)```/g)]
  .map(([, code]) => code.replace(/from "(.*)"/g, (_, name) => `from "${import.meta.resolve(name)}"`))
  .join("");
const docs = await import(`data:text/javascript,${encodeURIComponent(`${source}//# sourceURL=ai-sdk.md`)}`);

const realFetch = globalThis.fetch;
const tabs = new Map();
const failures = [];
let origin;
globalThis.fetch = (url, init) => realFetch(new URL(url, origin), init);
process.on("unhandledRejection", (error) => failures.push(String(error?.stack ?? error)));

async function until(condition) {
  const deadline = Date.now() + 20_000;
  while (!condition()) {
    if (Date.now() > deadline) throw new Error(`still false: ${condition}`);
    await new Promise((resolve) => setTimeout(resolve, 5));
  }
}

/** A page that uses one of the hooks. `data` and `calls` list what its callbacks were given. */
async function open(name, id, kind, options) {
  const messages = await docs.loadMessages(id);
  const tab = { data: [], calls: [], root: createRoot(document.createElement("div")) };
  const plain = kind === "plain" ? { onData: (part) => tab.data.push(part.type) } : {};
  function onToolCall({ toolCall: { toolName, toolCallId } }) {
    tab.calls.push(toolName);
    if (options.output) tab.chat.addToolOutput({ tool: toolName, toolCallId, ...options.output });
  }
  function Chat() {
    const [count, setCount] = useState(0);
    const resume = options.resume ?? false;
    Object.assign(tab, { count, setCount });
    tab.chat = docs.useSession(id, messages, { onToolCall, resume, ...plain });
    return null;
  }
  function Assistant() {
    tab.runtime = docs.useSessionRuntime(id, messages);
    return createElement(AssistantRuntimeProvider, { runtime: tab.runtime });
  }
  tab.root.render(createElement(kind === "assistant-ui" ? Assistant : Chat));
  tabs.set(name, tab);
  await until(() => tab.chat ?? tab.runtime);
}

async function rendered(tab) {
  const count = tab.count + 1;
  tab.setCount(count);
  await until(() => tab.count === count);
}

async function close() {
  for (const tab of tabs.values()) tab.root.unmount();
  tabs.clear();
  return failures.splice(0);
}

/** The SDK's chat with no framework, in either version. */
function bareChat(version, id, messages, fetch) {
  const { AbstractChat, DefaultChatTransport } = sdks[version];
  const state = {
    status: "ready",
    messages: structuredClone(messages),
    snapshot: structuredClone,
    pushMessage: (message) => state.messages.push(structuredClone(message)),
    popMessage: () => state.messages.pop(),
    replaceMessage: (index, message) => (state.messages[index] = structuredClone(message)),
  };
  const transport = new DefaultChatTransport({ api: "/chat/ai-sdk", fetch });
  return new (class extends AbstractChat {})({ id, state, transport });
}

/** Send a message, and then for each chunk of its stream lose the rest and resume. */
async function cutEverywhere(version, id, text) {
  let frames;
  const recording = bareChat(version, id, [], async (...request) => {
    const stream = await (await fetch(...request)).text();
    frames = stream.split(/(?<=\n\n)/);
    return new Response(stream);
  });
  await recording.sendMessage({ text });
  const ends = [{ message: recording.lastMessage, status: recording.status }];
  for (let count = 0; count < frames.length; count++) {
    const left = frames.slice(0, count);
    const pull = (stream) =>
      left.length ? stream.enqueue(Buffer.from(left.shift())) : stream.error(new TypeError("network"));
    const chat = bareChat(version, id, [], (url, init) =>
      init.method === "POST" ? new Response(new ReadableStream({ pull })) : fetch(url, init),
    );
    await chat.sendMessage({ text });
    await chat.resumeStream();
    ends.push({ message: chat.messages.length === 2 && chat.lastMessage, status: chat.status });
  }
  return ends;
}

const use = (url) => (origin = url);
const scope = { until, open, rendered, close, bareChat, cutEverywhere, sdks, use };
const AsyncFunction = (async () => {}).constructor;
for await (const line of createInterface({ input: process.stdin })) {
  const { code, tab, args } = JSON.parse(line);
  const names = { ...scope, ...args, tab: tabs.get(tab) };
  try {
    const value = await AsyncFunction(...Object.keys(names), `return ${code}`)(...Object.values(names));
    process.stdout.write(`${JSON.stringify({ value: value ?? null })}\n`);
  } catch (error) {
    process.stdout.write(`${JSON.stringify({ error: String(error?.stack ?? error) })}\n`);
  }
}
process.exit();
