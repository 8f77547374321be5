import { BookOpen, FileText, GitBranch, Mail, Telescope, Timer } from "lucide-react";

const NOTES = new File(["The demo is on Friday at 3 pm."], "notes.txt", { type: "text/plain" });
const SUGGESTIONS = [
  [BookOpen, "Tell me a story", "Reload, queue a message or stop while it streams."],
  [GitBranch, "What can you do?", "Edit or regenerate, then switch between versions."],
  [Mail, "Email the team about Friday's demo", "Change the draft before you approve it."],
  [Timer, "Set a timer for 8 seconds", "Watch a tool report its progress."],
  [Telescope, "Research SQLite or PostgreSQL", "Follow a sub-agent as it works."],
  [
    FileText,
    "What is in this file?",
    "Send a sample, then search your chats for “notes”.",
    [NOTES],
  ],
];

export function Welcome({ user, onChoose }) {
  return (
    <section className="column welcome">
      <h2>Hello, {user}. What shall we try?</h2>
      <p>Every chat is stored as it happens, so it carries on in any tab and after a restart.</p>
      <div className="chips">
        {SUGGESTIONS.map(([Icon, prompt, hint, files]) => (
          <button key={prompt} onClick={() => onChoose(prompt, files)}>
            <Icon />
            <strong>{prompt}</strong>
            <small>{hint}</small>
          </button>
        ))}
      </div>
    </section>
  );
}
