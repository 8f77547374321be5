import { useState } from "react";

/** A call's arguments as a form. Text is edited as it is, and any other value as JSON. */
export function Approval({ call, chat }) {
  const [isSent, setIsSent] = useState(false);
  const isText = (name) => typeof call.input[name] === "string";

  async function answer(sending) {
    setIsSent(true);
    setIsSent(await sending);
  }

  function approve(event) {
    event.preventDefault();
    const fields = [...event.target.querySelectorAll("textarea")];
    const input = fields.map(({ name, value }) => [name, isText(name) ? value : JSON.parse(value)]);
    answer(chat.approve(call.key, { input: Object.fromEntries(input) }));
  }

  function check({ target }) {
    try {
      if (!isText(target.name)) JSON.parse(target.value);
      target.setCustomValidity("");
    } catch {
      target.setCustomValidity("This value must be JSON.");
    }
  }

  return (
    <form className="approval" onSubmit={approve}>
      {Object.entries(call.input).map(([name, value]) => (
        <label key={name}>
          <span>{name}</span>
          <textarea
            name={name}
            rows={1}
            defaultValue={isText(name) ? value : JSON.stringify(value)}
            onInput={check}
          />
        </label>
      ))}
      <div className="buttons">
        <button
          type="button"
          className="button"
          disabled={isSent}
          onClick={() => answer(chat.deny(call.key))}
        >
          Deny
        </button>
        <button className="button primary" disabled={isSent}>
          Approve
        </button>
      </div>
    </form>
  );
}
