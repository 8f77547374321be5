// The dialog that copies a session, up to a seq, into a new one.

import { inspect } from "./api.js";
import { byId, setText } from "./dom.js";
import { number } from "./format.js";
import { explain } from "./notices.js";
import { linkTo } from "./route.js";

const [dialog, field, problem] = ["fork-dialog", "fork-id", "fork-error"].map(byId);

export function openFork(id, seq) {
  setText(byId("fork-title"), `Fork at seq ${number(seq)}`);
  setText(problem, "");
  field.value = `${id}-at-${seq}`;
  let isBusy = false;
  byId("fork-form").onsubmit = async (event) => {
    event.preventDefault();
    if (isBusy) return;
    isBusy = true;
    try {
      const fork = await inspect("fork", { id, seq }, { new_id: field.value });
      dialog.close();
      location.hash = linkTo(fork.id);
    } catch (error) {
      setText(problem, explain(error));
    }
    isBusy = false;
  };
  dialog.showModal();
  field.select();
}

byId("fork-cancel").addEventListener("click", () => dialog.close());
