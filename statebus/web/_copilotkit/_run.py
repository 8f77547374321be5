"""A run as CopilotKit needs it.

When a run ends, CopilotKit calls the page's tool for each call of that name that has no result, in
each message that is new to it. It does so however the run ended, and even if the call is half
written or waits for approval. So a call that is not the page's is left out of the last snapshot.
Its message gets another id meanwhile, and is new again when the call is let through.
"""

from collections.abc import Iterator

from statebus import ToolUseBlock
from statebus.values import to_json_data
from statebus.web._agui._marks import Mark
from statebus.web._agui._run import Run
from statebus.web._show import Json, hides_call
from statebus.web._sse import frames


class PageRun(Run):
    def _mark(self) -> Json:
        """Edits and regenerations need a mark too, so it is sent whatever a page may set."""
        return Mark.of(self._app, self.state).as_metadata()

    def _withheld(self) -> set[str]:
        if not self.finished:
            return set()
        stored = {
            record.call.key: record.call.name
            for record in self.state.open_calls
            if not self._is_clients(record)
            and not hides_call(self.state, record.call.key, self._app.show)
        }
        names = stored | {call.id: call.name for call in self._reply.calls}
        return {key for key, name in names.items() if name in self._asked.tool_names}

    def cut_off(self) -> bytes:
        """Take the page's calls back before it hears of the end and runs them."""
        self.finished = True
        taken_back = [*self._reply.end(), *self._resend()] if self._withheld() else []
        return frames(taken_back) + super().cut_off()

    def _last_snapshot(self) -> Iterator[Json]:
        return self._resend() if self._withheld() else super()._last_snapshot()

    def _messages(self) -> list[Json]:
        messages, withheld = super()._messages(), self._withheld()
        for message in messages if withheld else ():
            calls = message.get("toolCalls", ())
            kept = [call for call in calls if call["id"] not in withheld]
            if missing := len(calls) - len(kept):
                message.update(id=f"{message['id']}:without{missing}", toolCalls=kept)
        return messages

    def _interrupt(self, call: ToolUseBlock) -> Json:
        interrupt = super()._interrupt(call)
        if call.key in self._withheld():
            del interrupt["toolCallId"]
            about = {"toolName": call.name, "args": to_json_data(call.input)}
            interrupt.update(reason="confirmation", metadata=about)
        return interrupt
