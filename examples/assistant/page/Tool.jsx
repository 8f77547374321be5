import { getToolName } from "ai";
import { ChevronDown, Wrench } from "lucide-react";
import { Approval } from "./Approval.jsx";
import { SubAgent } from "./SubAgent.jsx";

const ENDINGS = { "output-available": "Done", "output-error": "Failed", "output-denied": "Denied" };
const STOPS = ["interrupted", "not_run"];
const BADGES = { Running: "running", "Needs approval": "waiting", Failed: "error" };
const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));

export function Tool({ part, chat }) {
  const { open_calls, run_id, children, tool_progress, messages } = chat.view;
  const key = part.toolCallId;
  // After Stop a call may still be open, but no run is left to go on with it.
  const open = run_id ? open_calls.find(({ call }) => call.key === key) : undefined;
  const isAsking = open?.status === "asking";
  const ending = part.preliminary ? undefined : ENDINGS[part.state];
  // The AI SDK has one state for every error, while the session's result says which it was.
  const isStopped = messages
    .flatMap(({ content }) => content)
    .some(({ call_key, error_type }) => call_key === key && STOPS.includes(error_type));
  const progress = isStopped ? "Stopped" : (ending ?? (chat.isBusy ? "Running" : "Stopped"));
  const status = isAsking ? "Needs approval" : progress;
  const [, done, total] = tool_progress[key]?.match(/^(\d+) of (\d+)/) ?? [];

  return (
    <details className="card tool" open>
      <summary>
        <Wrench />
        <strong>{getToolName(part).replaceAll("_", " ")}</strong>
        <span className={`badge ${BADGES[status] ?? ""}`}>{status}</span>
        <ChevronDown />
      </summary>
      {isAsking ? (
        <Approval call={open.call} chat={chat} />
      ) : (
        <dl>
          {Object.entries(part.input ?? {}).map(([name, value]) => (
            <Row key={name} name={name} value={value} />
          ))}
          {ending === "Done" && !children[key] && <Row name="result" value={part.output} />}
          {ending === "Failed" && <Row name="error" value={part.errorText} />}
        </dl>
      )}
      {tool_progress[key] && (
        <label className="progress">
          <progress value={done} max={total} />
          {tool_progress[key]}
        </label>
      )}
      {children[key] && <SubAgent id={children[key]} isRunning={Boolean(open)} />}
    </details>
  );
}

const Row = ({ name, value }) => (
  <>
    <dt>{name}</dt>
    <dd>{asText(value)}</dd>
  </>
);
