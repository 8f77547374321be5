import "@fontsource-variable/inter";
import { createRoot } from "react-dom/client";
import { App } from "./App.jsx";
import "./styles/base.css";
import "./styles/layout.css";
import "./styles/chat.css";
import "./styles/cards.css";
import "./styles/composer.css";

// By the second click of a double click, a button may stand for the next run, file or message.
function ignoreRepeat(event) {
  if (event.detail < 2 || !event.target.closest("button:not(.switcher *)")) return;
  event.preventDefault();
  event.stopPropagation();
}
addEventListener("click", ignoreRepeat, { capture: true });

createRoot(document.getElementById("root")).render(<App />);
