/** JSON data. Values that JSON cannot carry are tagged, as in `{"$date": "2026-01-31"}`. */
export type Json = null | boolean | number | string | readonly Json[] | JsonObject;
export type JsonObject = { readonly [key: string]: Json };

export interface TextBlock {
  readonly type: "text";
  readonly text: string;
}

export interface ThinkingBlock {
  readonly type: "thinking";
  readonly thinking: string;
  readonly signature?: string;
  readonly hidden?: true;
}

export interface ImageBlock {
  readonly type: "image";
  readonly url?: string;
  /** Base64. */
  readonly data?: string;
  readonly media_type?: string;
}

/** An attachment. Its bytes are at `attachmentUrl(block)`. */
export interface FileBlock {
  readonly type: "file_ref";
  readonly id: string;
  /** The type and the name are whatever the sender said. */
  readonly media_type: string;
  readonly name?: string;
  readonly size: number;
}

export interface ToolUseBlock {
  readonly type: "tool_use";
  readonly name: string;
  readonly input: JsonObject;
  /** The provider's id, which can repeat. */
  readonly id: string;
  /** Unique in the session. `approve` and `deny` take it. */
  readonly key: string;
  /** The input as text, which grows while the call streams. */
  readonly arguments?: string;
  readonly input_error?: string;
  /** The call is in a message that the app does not show, so only its `key` is real. */
  readonly hidden?: true;
}

export interface ToolResultBlock {
  readonly type: "tool_result";
  readonly tool_use_id: string;
  readonly call_key?: string;
  readonly content: string | readonly Block[];
  readonly is_error?: true;
  readonly error_type?: string;
}

/** Providers have more types than these, so give a `switch` on `type` a default. */
export type Block =
  | TextBlock
  | ThinkingBlock
  | ImageBlock
  | FileBlock
  | ToolUseBlock
  | ToolResultBlock;

export interface Usage {
  readonly input_tokens: number;
  readonly output_tokens: number;
  readonly cache_read_tokens: number;
  readonly cache_write_tokens: number;
  readonly reasoning_tokens: number;
}

export interface Message {
  readonly id: string;
  readonly role: "user" | "assistant" | "system";
  readonly content: readonly Block[];
  readonly timestamp: string;
  readonly source: {
    readonly kind: "user" | "model" | "tool" | "summary" | "system";
    readonly provider?: string;
    readonly model?: string;
    readonly call_id?: string;
  };
  readonly metadata?: JsonObject;
  readonly usage?: Partial<Usage>;
  readonly stop_reason?: string;
  readonly interrupted?: true;
  readonly extra?: JsonObject;
  /** The ids of the messages that have stood in its place, if it is not the only one. */
  readonly alternatives?: readonly string[];
  /** Its content was erased. Its calls and results keep only their names and ids. */
  readonly erased?: true;
  /** The app does not show this message. It keeps its place, with no content. */
  readonly hidden?: true;
}

export interface OpenCall {
  readonly call: ToolUseBlock;
  readonly status: "pending" | "asking" | "allowed" | "running" | "submitted";
  readonly message_id: string;
}

export interface Task {
  readonly id: string;
  readonly title: string;
  readonly status: "pending" | "in_progress" | "completed" | "cancelled";
  readonly owner: string | null;
  readonly blocked_by: readonly string[];
  readonly description: string;
}

/** A session as the server shows it. What the app does not show is empty or null. */
export interface SessionState {
  readonly session_id: string;
  readonly seq: number;
  readonly cursor: string;
  /** The transcript from `first_index` on. It has `message_count` messages in all. */
  readonly messages: readonly Message[];
  readonly first_index: number;
  readonly message_count: number;
  /** The ids of the messages that have stood after the last one. `switchTo` takes them. */
  readonly cut_off: readonly string[];
  /** The reply that is streaming. It joins `messages` under the same id. */
  readonly draft: Message | null;
  readonly status: "idle" | "running" | "waiting" | "error";
  readonly turn_id: string | null;
  /** The id of the sent message that is being answered. It stays while no turn holds the run. */
  readonly run_id: string | null;
  /** Messages that wait, the next one first. Each joins `messages` under the same id. */
  readonly inbox: readonly Message[];
  readonly current_turn: number;
  readonly open_calls: readonly OpenCall[];
  /** The latest progress of each running tool, by its call's key. */
  readonly tool_progress: Readonly<Record<string, string>>;
  /** The id of each sub-agent's session, by the key of the call that started it. */
  readonly children: Readonly<Record<string, string>>;
  readonly tasks: readonly Task[];
  readonly variables: JsonObject;
  readonly metadata: JsonObject;
  readonly pinned: readonly string[];
  readonly token_count: number;
  readonly tokens_by_role: Readonly<Record<Message["role"], number>>;
  readonly context_size: number | null;
  readonly usage: Usage;
  readonly error: string | null;
  readonly summary: Message | null;
  readonly permissions: JsonObject | null;
  readonly tool_context: JsonObject | null;
}

export interface View extends SessionState {
  /** After "refused" the client stays away until it has lost its subscribers and gained one. */
  readonly connection: "connecting" | "live" | "reconnecting" | "refused";
}

/** A `snapshot` with its `state`, or an event of the log with its own fields. */
export interface SessionEvent {
  readonly type: string;
  readonly seq: number;
  readonly hidden?: true;
  readonly [field: string]: unknown;
}

export interface Options {
  /** Where the app is mounted. By default, where this module was loaded from. */
  url?: string | URL;
  /** A function is called for each request, so it can renew a token. */
  headers?: HeadersInit | (() => HeadersInit | Promise<HeadersInit>);
  credentials?: RequestCredentials;
}

export interface SessionOptions extends Options {
  /** Called with each event, and the view just after it. */
  onEvent?: (event: SessionEvent, view: View) => void;
  /** Milliseconds without even a heartbeat before the client reconnects. 45,000 by default. */
  silence?: number;
}

/** No function here needs `this`. `cancel`, `regenerate` and `loadEarlier` ignore a click. */
export interface Session {
  /** Call `listener` when the view changes. Returns the function that undoes this. */
  subscribe: (listener: () => void) => () => void;
  /** The same object until something changes. Parts that did not change stay the same too. */
  getSnapshot: () => View;
  /** Load the page before `first_index`. Resolves to whether there are more. */
  loadEarlier: (limit?: number | object) => Promise<boolean>;
  /**
   * Resolves to the message's id once it is stored. The options go into the request's body. An app
   * with an inbox takes `id` and a `mode`: "queue", "steer" or "interrupt". An app that takes
   * uploads also takes `attachments`, a list of blocks or their ids, and the text may then be empty.
   */
  send: (text: string, options?: { id?: string; [field: string]: unknown }) => Promise<string>;
  /**
   * Send a message in place of a user's earlier one, which is kept as an alternative with all that
   * followed it. This, `regenerate` and `switchTo` stop a running reply. They reject with status 409
   * if they would cut off a turn that the view does not have yet. A page that shows messages from
   * elsewhere gives the id of its newest as `last_seen`, or if it may have gaps all ids as `seen`.
   */
  edit: (
    messageId: string,
    text: string,
    options?: { id?: string; [field: string]: unknown },
  ) => Promise<string>;
  /** Have the answer that holds this message, or the last one, written again. */
  regenerate: (
    messageId?: string | object,
    options?: { last_seen?: string; seen?: string[] },
  ) => Promise<void>;
  /** Bring back one of a message's `alternatives`, with what followed it. */
  switchTo: (messageId: string, options?: { last_seen?: string; seen?: string[] }) => Promise<void>;
  /** Give a call that is "submitted" the result that the page got. */
  finishTool: (key: string, result: unknown, options?: { isError?: boolean }) => Promise<void>;
  /** Store a file for a message to carry. The name and the type are the file's own by default. */
  upload: (
    file: Blob,
    options?: { name?: string; type?: string; signal?: AbortSignal },
  ) => Promise<FileBlock>;
  /** The address of a message's file, for a link or an `<img>`. Those send cookies, not `headers`. */
  attachmentUrl: (file: FileBlock | string) => string;
  /** Fetch a message's file, with `headers`. */
  download: (file: FileBlock | string, options?: { signal?: AbortSignal }) => Promise<Blob>;
  /** Take a message out of the inbox. Resolves to false if that is too late. */
  withdraw: (id: string) => Promise<boolean>;
  /** `input` replaces the call's arguments. */
  approve: (key: string, options?: { remember?: boolean; input?: JsonObject }) => Promise<void>;
  deny: (key: string, options?: { reason?: string; remember?: boolean }) => Promise<void>;
  /** Stop the turn or run that the view shows, or that one. Resolves to whether it was running. */
  cancel: (turnId?: string | null | object) => Promise<boolean>;
}

export interface SessionInfo {
  readonly id: string;
  readonly seq: number;
  readonly cursor: string;
  /** Null if the store does not know it. */
  readonly status: SessionState["status"] | null;
  /** The status is "running", but the lease of the turn has run out. */
  readonly abandoned: boolean;
  readonly created_at: string;
  readonly updated_at: string;
  readonly metadata: JsonObject;
}

export interface ListOptions extends Options {
  limit?: number;
  status?: SessionState["status"] | null;
}

export interface ListView {
  readonly connection: View["connection"];
  /** A session that has not changed stays the same object. */
  readonly sessions: readonly SessionInfo[];
  /** Pass it to `listSessions` as `after` for those that follow. */
  readonly next: string | null;
}

export interface SearchHit {
  readonly session_id: string;
  readonly message_id: string;
  readonly role: Message["role"];
  readonly at: string;
  /** Plain text. */
  readonly snippet: string;
  /** The session's. */
  readonly metadata: JsonObject;
}

/** The server refused a request. */
export class RequestError extends Error {
  constructor(message: string, status: number);
  readonly status: number;
}

/** A live view of one session. It is connected while it has a subscriber. */
export function openSession(id: string, options?: SessionOptions): Session;

/** One page of sessions, the most recently written first. Pass `next` as `after` for more. */
export function listSessions(
  options?: ListOptions & { after?: string | null },
): Promise<{ sessions: SessionInfo[]; next: string | null }>;

/** A live view of the first such page. It is connected while it has a subscriber. */
export function watchSessions(options?: ListOptions & Pick<SessionOptions, "silence">): {
  subscribe: Session["subscribe"];
  getSnapshot: () => ListView;
};

/** The messages that hold these words, in the sessions that the user may read, the newest first. */
export function searchSessions(
  words: string,
  options?: Options & { tool?: string; role?: Message["role"]; limit?: number; signal?: AbortSignal },
): Promise<SearchHit[]>;

/** The text blocks of a message, joined. */
export function textOf(message: Message | null | undefined): string;
