// Requests to the server, each with the token that the page was opened with.

import * as client from "../api/client.js";

const token = new URLSearchParams(location.search).get("token");
const headers = { authorization: `Bearer ${token}` };

export const openSession = (id, onEvent) => client.openSession(id, { headers, onEvent });
export const watchSessions = (limit, status) =>
  client.watchSessions({ url: "inspect", headers, limit, status });

/** A link cannot carry a header, so this has the token, as the page's own address does. */
export const downloadUrl = (id, file) =>
  `${client.openSession(id).attachmentUrl(file)}&${new URLSearchParams({ token })}`;

/** Ask one of the inspector's own routes. With a body, it is a POST. */
export async function inspect(route, query = {}, body = null) {
  const init = { headers: { ...headers, "content-type": "application/json" } };
  if (body) Object.assign(init, { method: "POST", body: JSON.stringify(body) });
  const response = await fetch(`inspect/${route}?${new URLSearchParams(query)}`, init);
  if (response.ok) return response.json();
  const problem = await response.json().catch(() => null);
  throw new client.RequestError(problem?.error ?? `HTTP ${response.status}`, response.status);
}

export const sleep = (milliseconds) => new Promise((done) => setTimeout(done, milliseconds));

/** Wrap `work` so that calls which come while it runs, or rests, make one more run after it. */
export function coalesced(work, rest = 0) {
  let running = false;
  let wanted = false;
  return async () => {
    wanted = true;
    if (running) return;
    running = true;
    try {
      while (wanted) {
        wanted = false;
        await work();
        await sleep(rest);
      }
    } finally {
      running = false;
    }
  };
}
