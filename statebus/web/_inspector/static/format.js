// Numbers, times and values as people read them.

const numbers = new Intl.NumberFormat();
const times = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });
const days = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });

export const number = (value) => numbers.format(value);
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const words = (name) => name.replaceAll("_", " ");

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

/** JSON, on one line if it is short. */
export function json(value) {
  const line = JSON.stringify(value);
  return line.length <= 32 ? line : JSON.stringify(value, null, 2);
}
