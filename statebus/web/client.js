// The browser client of statebus. The server folds the log and sends each event with a patch of
// the view, so this file knows how to apply a patch and nothing of what events mean.

const FIRST_PAUSE = 200;
const LONGEST_PAUSE = 5000;
const SEND_ATTEMPTS = 5;

/** The server refused a request. `status` is the HTTP status. */
export class RequestError extends Error {
  constructor(message, status) {
    super(message);
    this.name = "RequestError";
    this.status = status;
  }
}

/** The text blocks of a message, joined. */
export function textOf(message) {
  return (message?.content ?? []).map((block) => (block.type === "text" ? block.text : "")).join("");
}

/** One page of the sessions that the user may read, the most recently written first. */
export async function listSessions({ limit, after, status, ...options } = {}) {
  return (await request(options, "sessions", { limit, after, status })).json();
}

/** The messages that hold these words, in the sessions that the user may read. */
export async function searchSessions(q, { tool, role, limit, ...options } = {}) {
  const { signal } = options;
  return (await (await request(options, "search", { q, tool, role, limit }, { signal })).json()).hits;
}

/** A live view of the first such page. It is connected while it has a subscriber. */
export function watchSessions(options = {}) {
  if (options.after != null) throw new TypeError("watchSessions takes no after; raise its limit");
  const { limit, status } = options;
  let view = { connection: "connecting", sessions: [], next: null };

  async function listen(stopped) {
    const open = (signal) => request(options, "watch/sessions", { limit, status }, { signal });
    for await (const received of connect(open, options, stopped)) {
      if (!received.length || stopped.aborted) continue;
      const known = new Map(view.sessions.map((info) => [info.id, info]));
      const same = (old, info) => old?.cursor === info.cursor && old.abandoned === info.abandoned;
      const kept = (info) => (same(known.get(info.id), info) ? known.get(info.id) : info);
      const { sessions, next } = received.at(-1);
      view = { connection: "live", sessions: sessions.map(kept), next };
      notify();
    }
  }

  const { subscribe, notify } = subscribers(listen, {
    place: () => view.sessions.map((info) => info.cursor).join(),
    connection: () => view.connection,
    setConnection: (connection) => (view = { ...view, connection }),
  });
  return { subscribe, getSnapshot: () => view };
}

/** A live view of one session. It is connected while it has a subscriber. */
export function openSession(id, options = {}) {
  // Otherwise every page that lacks its id would share the session "undefined".
  if ((id ?? "") === "") throw new TypeError("openSession needs a session id");
  const recordings = new Set();
  let view = emptyView(id);
  let loading = null;

  // A URL's path cannot carry every id: browsers resolve "..", and routers stop at a line break.
  const inQuery = /^(\.\.?|-)$|[\r\n]/.test(id);
  const path = `sessions/${inQuery ? "-" : encodeURIComponent(id)}`;
  const call = (verb, query, init) =>
    request(options, path + verb, inQuery ? { ...query, id } : query, init);
  const post = async (verb, body) => (await call(verb, {}, { body })).json();

  function publish(changes) {
    if (changes) view = { ...view, ...changes };
    notify();
  }

  function receive(event) {
    if (event.type === "snapshot") {
      view = { ...event.state, connection: "live" };
      recordings.clear();
    } else {
      if (event.seq !== view.seq + 1) throw new Error(`event ${event.seq} is out of order`);
      // A plugin's event changes nothing, and all of its fields are its own.
      const patch = event.type.includes(".") ? [] : event.patch;
      view = { ...patch.reduce(applied, view), seq: event.seq, cursor: event.cursor };
      for (const splices of recordings) splices.push(...patch.filter(([op]) => op === "splice"));
    }
    if (options.onEvent) guarded(() => options.onEvent(event, view));
  }

  async function listen(stopped) {
    const open = (signal) => call("/events", { after: view.cursor || undefined }, { signal });
    for await (const events of connect(open, options, stopped)) {
      if (stopped.aborted) return;
      const resumed = view.cursor && view.connection !== "live";
      if (resumed) view = { ...view, connection: "live" };
      for (const event of events) if (!stopped.aborted) receive(event);
      if (resumed || events.length) publish();
      // A rewind or a switch can take away every message that this client had loaded.
      if (view.first_index && !view.messages.length) loadEarlier().catch(() => {});
    }
  }

  const { subscribe, notify } = subscribers(listen, {
    place: () => view.cursor,
    connection: () => view.connection,
    setConnection: (connection) => (view = { ...view, connection }),
  });

  /** Fetch the page as it was at this seq, then repeat the splices that came in the meantime. */
  async function fetchEarlier(limit) {
    const then = view;
    const splices = [];
    recordings.add(splices);
    try {
      const query = { seq: then.seq, before: then.first_index, limit };
      const page = await (await call("", query)).json();
      if (!recordings.has(splices) || page.cursor !== then.cursor) return;
      const longer = { ...page, messages: [...page.messages, ...then.messages] };
      const { messages, first_index } = splices.reduce(applied, longer);
      publish({ messages, first_index });
    } finally {
      recordings.delete(splices);
    }
  }

  async function loadEarlier(limit) {
    if (typeof limit === "object") limit = undefined; // A click, as in onClick={loadEarlier}.
    if (view.first_index) await (loading ??= fetchEarlier(limit).finally(() => (loading = null)));
    return view.first_index > 0;
  }

  /** The id makes it safe to try again when the answer is lost. */
  async function say(verb, text, { id = randomId(), ...more } = {}) {
    if (Array.isArray(more.attachments)) more.attachments = more.attachments.map(fileId);
    for (let failures = 0; ; failures++) {
      try {
        return (await post(verb, { ...more, text, id })).id;
      } catch (error) {
        if (!mayPass(error) || failures + 1 === SEND_ATTEMPTS) throw error;
        await pause(failures);
      }
    }
  }

  /** With this, the server refuses to cut off a turn that this view has not had yet. */
  const seen = () => ({ last_seen: view.messages.at(-1)?.id });

  async function regenerate(id, options) {
    // Anything else is a click, as in onClick={regenerate}, or nothing.
    await post("/regenerate", { ...seen(), ...options, id: typeof id === "string" ? id : undefined });
  }

  /** The browser streams a File from the disk. */
  async function upload(file, { name = file?.name, type = file?.type, signal } = {}) {
    if (!(file instanceof Blob)) throw new TypeError("upload needs a File or a Blob");
    const body = file.slice(0, file.size, type);
    return (await request(options, "attachments", { session: id, name }, { body, signal })).json();
  }

  const pathOf = (file) => `attachments/${encodeURIComponent(fileId(file))}`;

  /** Every option is sent, so that the server can refuse one that it would have to ignore. */
  async function answer(verb, key, options) {
    // A click, as in onClick={approve.bind(null, key)}, holds no options.
    const isClick = typeof options?.preventDefault === "function";
    await post(verb, { ...(isClick ? {} : options), key });
  }

  async function cancel(turnId) {
    // Anything else is a click, as in onClick={cancel}, or nothing.
    const given = typeof turnId === "string" || turnId === null;
    const turn_id = given ? turnId : (view.turn_id ?? view.run_id);
    return (await post("/cancel", { turn_id })).cancelled;
  }

  return {
    subscribe,
    getSnapshot: () => view,
    loadEarlier,
    send: (text, options) => say("/messages", text, options),
    edit: (replaces, text, options) => say("/edit", text, { ...seen(), ...options, replaces }),
    regenerate,
    switchTo: async (id, options) => void (await post("/switch", { ...seen(), ...options, id })),
    finishTool: async (key, result, { isError } = {}) =>
      void (await post("/result", { key, result: result ?? null, is_error: isError })),
    upload,
    attachmentUrl: (file) => address(options, pathOf(file), { session: id }),
    download: async (file, { signal } = {}) =>
      (await request(options, pathOf(file), { session: id }, { signal })).blob(),
    withdraw: async (id) => (await post("/withdraw", { id })).withdrawn,
    approve: (key, options) => answer("/approve", key, options),
    deny: (key, options) => answer("/deny", key, options),
    cancel,
  };
}

/**
 * A view's listeners. While there are any, `listen(stopped)` reads one connection after another.
 * `place()` changes whenever a connection brings news.
 */
function subscribers(listen, { place, connection, setConnection }) {
  const listeners = new Set();
  let link = null;

  function notify() {
    for (const listener of [...listeners]) guarded(listener);
  }

  async function stayConnected(stopped) {
    let failures = 0;
    while (!stopped.aborted) {
      let next = "reconnecting";
      const [before, began] = [place(), Date.now()];
      try {
        await listen(stopped);
      } catch (error) {
        if (!mayPass(error)) next = "refused";
      }
      if (stopped.aborted) return;
      // A stream that ends at once with no news has failed too, though the server accepted it.
      if (place() !== before || Date.now() - began > LONGEST_PAUSE) failures = 0;
      if (connection() !== next) {
        setConnection(next);
        notify();
      }
      if (next === "refused") return;
      await pause(failures++, stopped);
    }
  }

  function subscribe(listener) {
    const entry = () => listener();
    listeners.add(entry);
    if (!link) {
      link = new AbortController();
      if (connection() !== "connecting") setConnection("connecting");
      stayConnected(link.signal);
    }
    return () => {
      if (listeners.delete(entry) && !listeners.size) {
        link.abort();
        link = null;
      }
    };
  }

  return { subscribe, notify };
}

/** Yield no events once `open(signal)` has connected, and then those of each piece that comes. */
async function* connect(open, options, stopped) {
  const attempt = new AbortController();
  const abort = () => attempt.abort();
  let watchdog;
  const alive = () => {
    clearTimeout(watchdog);
    watchdog = setTimeout(abort, options.silence ?? 45000);
  };
  stopped.addEventListener("abort", abort);
  try {
    alive();
    const response = await open(attempt.signal);
    if (!response.headers.get("content-type")?.startsWith("text/event-stream")) {
      throw new Error("the response is not an event stream");
    }
    yield [];
    for await (const events of batches(response.body)) {
      alive();
      yield events;
    }
  } finally {
    clearTimeout(watchdog);
    stopped.removeEventListener("abort", abort);
    abort();
  }
}

const fileId = (file) => (file?.type === "file_ref" ? file.id : file);

function emptyView(id) {
  return {
    connection: "connecting",
    session_id: id,
    seq: 0,
    cursor: "",
    messages: [],
    first_index: 0,
    message_count: 0,
    cut_off: [],
    draft: null,
    status: "idle",
    turn_id: null,
    run_id: null,
    inbox: [],
    current_turn: 0,
    open_calls: [],
    tool_progress: {},
    children: {},
    tasks: [],
    variables: {},
    metadata: {},
    pinned: [],
    token_count: 0,
    tokens_by_role: { user: 0, assistant: 0, system: 0 },
    context_size: null,
    usage: {
      input_tokens: 0,
      output_tokens: 0,
      cache_read_tokens: 0,
      cache_write_tokens: 0,
      reasoning_tokens: 0,
    },
    error: null,
    summary: null,
    permissions: null,
    tool_context: null,
  };
}

/** Return a view with one operation applied. What it does not touch stays the same object. */
function applied(view, [op, ...args]) {
  if (op === "splice") return spliced(view, ...args);
  const [path, value] = args;
  const change = (node, depth) => {
    const key = path[depth];
    const last = depth === path.length - 1;
    if (last && op === "delete") {
      if (Array.isArray(node)) return node.filter((_, index) => index !== key);
      const { [key]: _, ...rest } = node;
      return rest;
    }
    let child = value;
    if (!last) child = change(node[key], depth + 1);
    else if (op === "append") child = (node[key] ?? "") + value;
    // A computed key makes an own property, even of "__proto__".
    return Array.isArray(node) ? Object.assign([...node], { [key]: child }) : { ...node, [key]: child };
  };
  return change(view, 0);
}

function spliced(view, start, count, items) {
  const { messages, first_index: first } = view;
  const growth = items.length - count;
  const after = messages.slice(Math.max(start + count - first, 0));
  const loaded =
    start >= first
      ? { messages: messages.slice(0, start - first).concat(items, after) }
      : { messages: after, first_index: Math.max(first + growth, start + items.length) };
  return { ...view, ...loaded, message_count: view.message_count + growth };
}

/** Yield the events that each piece of the response completes. */
async function* batches(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = piece.value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    yield lines.filter((line) => line.startsWith("data:")).map((line) => JSON.parse(line.slice(5)));
  }
}

/** Asked only when no URL is given, since a bundle may have no import.meta. */
const here = () => new URL(".", import.meta.url);

function address({ url = here() }, path, query) {
  const given = Object.entries(query).filter(([, value]) => value != null);
  const search = given.length ? `?${new URLSearchParams(given)}` : "";
  return `${String(url).replace(/\/$/, "")}/${path}${search}`;
}

async function request(options, path, query, { body, signal } = {}) {
  const { headers, credentials } = options;
  const init = { credentials, signal, cache: "no-store" };
  init.headers = new Headers(typeof headers === "function" ? await headers() : headers);
  if (body instanceof Blob) {
    init.headers.delete("content-type"); // The blob has its own.
    Object.assign(init, { method: "POST", body });
  } else if (body) {
    init.headers.set("content-type", "application/json");
    Object.assign(init, { method: "POST", body: JSON.stringify(body) });
  }
  const response = await fetch(address(options, path, query), init);
  if (response.ok) return response;
  const problem = await response.json().catch(() => null);
  throw new RequestError(problem?.error ?? `HTTP ${response.status}`, response.status);
}

function mayPass(error) {
  return !(error instanceof RequestError) || error.status >= 500 || [408, 429].includes(error.status);
}

/** Wait longer after each failure, and unevenly, so that clients do not all return at once. */
function pause(failures, signal) {
  const delay = Math.min(FIRST_PAUSE * 2 ** failures, LONGEST_PAUSE) * (0.5 + Math.random() / 2);
  return new Promise((resolve) => {
    const done = () => {
      clearTimeout(timer);
      signal?.removeEventListener("abort", done);
      resolve();
    };
    const timer = setTimeout(done, delay);
    signal?.addEventListener("abort", done);
  });
}

/** crypto.randomUUID exists only on secure origins. */
function randomId() {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** Report a listener's exception without letting it break the stream or the other listeners. */
function guarded(listener) {
  try {
    listener();
  } catch (error) {
    (globalThis.reportError ?? console.error)(error);
  }
}
