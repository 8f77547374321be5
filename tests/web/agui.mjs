// Drives the official AG-UI client: node agui.mjs URL TEXT [ANSWER] [HISTORY]
// With no text it attaches to the thread. It answers interrupts with ANSWER, and prints what it saw.
import { HttpAgent } from "@ag-ui/client";

const [url, text, answer, history = "[]"] = process.argv.slice(2);
const agent = new HttpAgent({ url, threadId: "s", initialMessages: JSON.parse(history) });
const events = [];
const subscriber = { onEvent: ({ event }) => void events.push(event) };

if (text) agent.addMessage({ id: crypto.randomUUID(), role: "user", content: text });
let resume;
do {
  await agent.runAgent({ resume }, subscriber);
  resume = events.at(-1).outcome?.interrupts?.map(({ id }) => ({
    interruptId: id,
    ...JSON.parse(answer),
  }));
} while (resume);
console.log(JSON.stringify({ events, messages: agent.messages, state: agent.state }));
