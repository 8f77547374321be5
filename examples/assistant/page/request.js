/** `fetch`, except that a refusal throws, with the server's reason as its message. */
export async function request(url, init) {
  const response = await fetch(url, { cache: "no-store", ...init });
  if (response.ok) return response;
  const problem = await response.json().catch(() => null);
  throw new Error(problem?.error ?? `The server answered with status ${response.status}.`);
}

export const sendJson = (method, url, body) =>
  request(url, {
    method,
    headers: { "content-type": "application/json" },
    body: JSON.stringify(body),
  });

export const getJson = async (url) => (await request(url)).json();

/** A browser reports a lost connection as a TypeError, in words of its own. */
export const explain = (error) =>
  error instanceof TypeError ? "The server cannot be reached. Try again." : error.message;
