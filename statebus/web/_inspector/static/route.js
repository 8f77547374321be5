// What is on show lives in the URL's fragment, so a reload or a copied link shows the same.

/** `place` may have a `seq`, the `branch` of a message's id, and a `message`'s index. */
export function linkTo(session, place = {}) {
  const fields = Object.entries({ session, ...place }).filter(([, value]) => value != null);
  return `#${new URLSearchParams(fields)}`;
}

export function currentRoute() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const whole = (name) => (/^\d{1,15}$/.test(fields.get(name)) ? Number(fields.get(name)) : null);
  const [session, branch] = [fields.get("session"), fields.get("branch")];
  return { session, seq: whole("seq"), branch, message: whole("message") };
}

let timer;
addEventListener("hashchange", () => clearTimeout(timer));

/** Browsers limit how often the URL may change, so this waits for the slider to rest. */
export function rememberPlace(session, place) {
  clearTimeout(timer);
  timer = setTimeout(() => history.replaceState(null, "", linkTo(session, place)), 150);
}
