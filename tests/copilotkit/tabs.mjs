// Tabs of a page on CopilotKit's real client, the AG-UI client inside it, or the AI SDK's.
// Each line of input is [tab, method, ...arguments], and is answered by one line of JSON.
import { randomUUID } from "node:crypto";
import { createInterface } from "node:readline";

import { HttpAgent } from "@ag-ui/client";
import { CopilotKitCore } from "@copilotkit/core";
import { AbstractChat, DefaultChatTransport } from "ai";
import { z } from "zod";

globalThis.window = {}; // CopilotKit calls no runtime while it renders on a server.

let warnings = [];
console.warn = console.error = (...parts) => warnings.push(parts.join(" "));
process.on("unhandledRejection", console.error);

class Tab {
  events = [];
  errors = new Set(); // It reports some twice.
  handled = [];

  async open(url, { thread = "s", tools = {}, context = [], plain = false }) {
    if (plain) {
      this.agent = new HttpAgent({ url: `${url}/ag-ui` });
      this.offered = Object.keys(tools).map((name) => ({ name, description: "", parameters: {} }));
    } else {
      this.core = new CopilotKitCore({ runtimeUrl: `${url}/copilotkit` });
      this.agent = await new Promise((resolve) => {
        this.core.subscribe({
          onAgentsChanged: ({ agents }) => agents.default && resolve(agents.default),
          onError: ({ error }) => void this.errors.add(error),
        });
        this.core.connect();
      });
      for (const [name, options] of Object.entries(tools)) this.addTool(name, options);
      for (const entry of context) this.core.addContext(entry);
    }
    this.agent.threadId = thread;
    this.agent.subscribe({ onEvent: ({ event }) => void this.events.push(event) });
  }

  addTool(name, { result, fails, ...options }) {
    const handler = async (args) => {
      this.handled.push([name, args]);
      if (fails) throw new Error(fails);
      return result;
    };
    const parameters = z.object({ n: z.number() });
    this.core.addTool({ name, description: `Does ${name}`, parameters, handler, ...options });
  }

  connect() {
    this.running = this.core.connectAgent({ agent: this.agent });
  }

  run(options = {}) {
    this.running = this.core
      ? this.core.runAgent({ agent: this.agent, ...options })
      : this.agent.runAgent({ tools: this.offered, ...options });
  }

  add(message) {
    this.agent.addMessage({ id: randomUUID(), ...message });
  }

  send(content) {
    this.add({ role: "user", content });
    this.run();
  }

  // As `useInterrupt` does it, which also adds the answer as a tool's message.
  answer(payload) {
    const interrupts = this.agent.pendingInterrupts;
    for (const { toolCallId } of interrupts.filter((each) => each.toolCallId)) {
      this.add({ role: "tool", toolCallId, content: JSON.stringify(payload) });
    }
    this.run({ resume: interrupts.map(({ id }) => ({ interruptId: id, status: "resolved", payload })) });
  }

  stop() {
    this.core.stopAgent({ agent: this.agent });
  }

  setMessages(messages) {
    this.agent.setMessages(messages);
  }

  setState(changes) {
    this.agent.setState({ ...this.agent.state, ...changes });
  }

  async done() {
    await this.running;
  }

  view() {
    const { messages, state, pendingInterrupts: interrupts } = this.agent;
    const { events, handled } = this;
    const errors = [...this.errors].map((error) => error.message);
    return { messages, state, interrupts, events, errors, handled };
  }
}

// What `useChat` wraps, with its state in a plain object.
class SdkTab {
  async open(url) {
    this.api = `${url}/ai-sdk`;
    const state = {
      status: "ready",
      messages: [],
      snapshot: structuredClone,
      pushMessage: (message) => state.messages.push(structuredClone(message)),
      replaceMessage: (index, message) => (state.messages[index] = structuredClone(message)),
    };
    const transport = new DefaultChatTransport({ api: this.api });
    this.chat = new AbstractChat({ id: "s", state, transport, onError: console.error });
  }

  async connect() {
    this.chat.messages = await (await fetch(`${this.api}/s/messages`)).json();
    this.running = this.chat.resumeStream();
  }

  send(text) {
    this.running = this.chat.sendMessage({ text });
  }

  async done() {
    await this.running;
  }

  view() {
    const textOf = ({ parts }) => parts.map((part) => part.text ?? "").join("");
    return { messages: this.chat.messages.map((message) => ({ content: textOf(message) })) };
  }
}

const tabs = {};
for await (const line of createInterface({ input: process.stdin })) {
  const [name, method, ...args] = JSON.parse(line);
  const answer = {};
  try {
    if (method === "open") tabs[name] = args[1].sdk ? new SdkTab() : new Tab();
    answer.value = await tabs[name][method](...args);
  } catch (error) {
    answer.error = String(error.stack);
  }
  process.stdout.write(`${JSON.stringify({ ...answer, warnings })}\n`);
  warnings = [];
}
process.exit();
