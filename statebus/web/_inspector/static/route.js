// The session and the seq live in the URL's fragment, so a reload or a copied link shows the same.

export const linkTo = (session, seq = null) =>
  `#${new URLSearchParams(seq === null ? { session } : { session, seq })}`;

export function currentRoute() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const seq = /^\d{1,15}$/.test(fields.get("seq")) ? Number(fields.get("seq")) : null;
  return { session: fields.get("session"), seq };
}

let timer;
addEventListener("hashchange", () => clearTimeout(timer));

/** Browsers limit how often the URL may change, so this waits for the slider to rest. */
export function rememberSeq(session, seq) {
  clearTimeout(timer);
  timer = setTimeout(() => history.replaceState(null, "", linkTo(session, seq)), 150);
}
