// Which pane is in front, and whether the page is light or dark.

import { byId } from "./dom.js";

const wide = matchMedia("(width >= 960px)");
const tabs = [...byId("tabs").children];
const { dataset } = document.body;

/** A wide screen always shows the sessions and the transcript, and one `panel` beside them. */
export function showPane(name) {
  dataset.pane = name;
  if (name !== "sessions" && name !== "transcript") dataset.panel = name;
  const front = wide.matches ? dataset.panel : name;
  for (const tab of tabs) tab.setAttribute("aria-pressed", tab.dataset.pane === front);
}

for (const tab of tabs) tab.addEventListener("click", () => showPane(tab.dataset.pane));
byId("sessions").addEventListener("click", () => showPane("transcript"));
wide.addEventListener("change", () => showPane(dataset.pane));
showPane(dataset.pane);

const THEME = "statebus-theme";
const root = document.documentElement.dataset;
const system = () => (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");

function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null; // The browser's settings forbid storage, so the choice lasts as long as the page.
  }
}

root.theme = withStorage((storage) => storage.getItem(THEME)) ?? "";
byId("theme").addEventListener("click", () => {
  const other = (root.theme || system()) === "dark" ? "light" : "dark";
  root.theme = other === system() ? "" : other;
  withStorage((storage) => storage.setItem(THEME, root.theme));
});
