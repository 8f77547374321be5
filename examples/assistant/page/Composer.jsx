import { ArrowUp, FileText, Paperclip, Square, X } from "lucide-react";
import { useRef, useState } from "react";
import { IconButton, submitOnEnter } from "./controls.jsx";

export function Composer({ isBusy, canStop, onSend, onStop }) {
  const [text, setText] = useState("");
  const [files, setFiles] = useState([]);
  const picker = useRef();
  const isEmpty = !text.trim() && !files.length;

  async function submit(event) {
    event.preventDefault();
    if (isEmpty) return;
    setText("");
    setFiles([]);
    event.target.elements.message.focus();
    if (await onSend(text.trim(), files)) return;
    setText((since) => [text, since].filter(Boolean).join("\n"));
    setFiles((since) => [...files, ...since]);
  }

  function pick({ target }) {
    setFiles([...files, ...target.files]);
    target.value = "";
  }

  return (
    <form className="composer" onSubmit={submit}>
      <div className="files">
        {files.map((file, n) => (
          <span key={n} className="file">
            <FileText />
            <span className="title">{file.name}</span>
            <IconButton
              icon={X}
              label={`Remove ${file.name}`}
              onClick={() => setFiles(files.toSpliced(n, 1))}
            />
          </span>
        ))}
      </div>
      <input ref={picker} type="file" multiple hidden onChange={pick} />
      <IconButton icon={Paperclip} label="Attach files" onClick={() => picker.current.click()} />
      <textarea
        name="message"
        aria-label="Message"
        placeholder={isBusy ? "Queue a message" : "Ask anything"}
        rows={1}
        autoFocus
        value={text}
        onChange={(event) => setText(event.target.value)}
        onKeyDown={submitOnEnter}
      />
      {canStop && <IconButton icon={Square} label="Stop" className="stop" onClick={onStop} />}
      <IconButton
        icon={ArrowUp}
        label="Send"
        type="submit"
        className="primary"
        disabled={isEmpty}
      />
    </form>
  );
}
