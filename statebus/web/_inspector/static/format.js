// Numbers, times and values as people read them.

const numbers = new Intl.NumberFormat();
const times = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });
const days = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });

export const number = (value) => numbers.format(value);
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const words = (name) => name.replaceAll("_", " ");

export function size(bytes) {
  if (bytes < 1000) return count(bytes, "byte");
  const power = Math.min(Math.floor(Math.log10(bytes) / 3), 3);
  return `${number(Number((bytes / 1000 ** power).toFixed(1)))} ${["kB", "MB", "GB"][power - 1]}`;
}

/** The time of day, with the date if that is not today. */
export function moment(stamp) {
  const date = new Date(stamp);
  if (Number.isNaN(date.getTime())) return stamp;
  const today = date.toDateString() === new Date().toDateString();
  return today ? times.format(date) : `${days.format(date)}, ${times.format(date)}`;
}

export const secondsSince = (stamp) => (Date.now() - new Date(stamp)) / 1000;

export function ago(stamp) {
  const seconds = secondsSince(stamp);
  if (seconds < 60) return "just now";
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ago`;
  if (seconds < 86400) return `${Math.floor(seconds / 3600)} h ago`;
  return days.format(new Date(stamp));
}

export function dollars(amount) {
  if (amount > 0 && amount < 0.0001) return "under $0.0001";
  return `$${amount.toFixed(amount && amount < 1 ? 4 : 2)}`;
}

const TONES = { running: "busy", waiting: "warn", failed: "bad", abandoned: "bad" };

/** The word and the tone for a session, as a row of the list or a view has it. */
export function statusOf({ status, abandoned }) {
  const word = abandoned ? "abandoned" : status === "error" ? "failed" : (status ?? "");
  return [word, TONES[word] ?? "idle"];
}

const JSON_TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|\[\s*\]|\{\s*\}|[^\s"[\]{},:]+|\S/g;

/** Indent a text that is JSON. Only white space changes: parsing would round a long number. */
export function indented(text) {
  if (text.length <= 32 || text.length > 1e6 || !/^\s*[[{]/.test(text)) return text;
  try {
    JSON.parse(text);
  } catch {
    return text;
  }
  let depth = 0;
  const line = () => `\n${"  ".repeat(Math.min(depth, 20))}`;
  const pieces = text.match(JSON_TOKEN).map((token) => {
    const [opens, closes] = [token === "[" || token === "{", token === "]" || token === "}"];
    depth += opens - closes;
    if (opens || token === ",") return token + line();
    if (closes) return line() + token;
    return token === ":" ? ": " : token;
  });
  return pieces.join("");
}

/** JSON, on one line if it is short. */
export function json(value) {
  const line = JSON.stringify(value);
  return line.length <= 32 ? line : JSON.stringify(value, null, 2);
}
