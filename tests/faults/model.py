"""What a session should hold, in plain lists and dicts. It shares no code with statebus."""

from typing import NamedTuple

NOT_STARTED = ("pending", "asking", "allowed")
OPEN = (*NOT_STARTED, "running", "submitted")


class Line(NamedTuple):
    """A message. ``calls`` are ``(key, provider's id)`` pairs, and ``answers`` is a call's key."""

    role: str
    text: str = ""
    interrupted: bool = False
    calls: tuple = ()
    answers: str = ""


def line_of(message):
    calls = tuple((call.key, call.id) for call in message.tool_calls)
    answers = "".join(result.call_key or "" for result in message.tool_results)
    return Line(message.role, message.text, message.interrupted, calls, answers)


class Model:
    def __init__(self):
        self.metadata = {}
        self.reset()

    def reset(self):
        self.lines, self.pinned = [], []
        self.variables, self.tasks, self.calls = {}, {}, {}
        self.scoped, self.unanswered = set(), set()
        self.mode, self.cwd, self.spent = "allow", None, 0
        self.in_turn, self.draft = False, None

    def add(self, line):
        self.lines.append(line)
        self.pinned.append(False)
        self.calls |= {key: "pending" for key, _ in line.calls}

    def close(self, key, outcome):
        self.add(Line("user", answers=key))
        self.calls[key] = outcome
        self.unanswered.discard(key)

    def with_status(self, *statuses):
        return [key for key, status in self.calls.items() if status in statuses]

    def nearest_open(self, call_id):
        for line in reversed(self.lines):
            for key, id in line.calls:
                if id == call_id and (self.calls[key] in OPEN or key in self.unanswered):
                    return key
        return None

    def remove(self, index):
        line, _ = self.lines.pop(index), self.pinned.pop(index)
        for key, _ in line.calls:
            del self.calls[key]
        if line.answers in self.calls:  # It stays finished, but may be answered again.
            self.unanswered.add(line.answers)

    def end_turn(self):
        if self.draft:
            self.add(Line("assistant", self.draft, interrupted=True))
        for key in self.with_status("running"):
            self.close(key, "interrupted")
        for key in self.scoped:
            del self.variables[key]
        self.in_turn, self.draft, self.scoped = False, None, set()

    def allow_any_order(self, start, state):
        found = [line_of(message) for message in state.messages[start:]]
        assert sorted(found) == sorted(self.lines[start:])
        self.lines[start:] = found

    def check(self, state, unnamed):
        """``unnamed`` gives the call's key for each result that was sent with only its id."""
        lines = [line_of(message) for message in state.messages]
        for index, message in enumerate(state.messages):
            if message.id in unnamed:
                lines[index] = lines[index]._replace(answers=unnamed[message.id])
        assert lines == self.lines
        assert [message.id in state.pinned for message in state.messages] == self.pinned
        assert {k: r.outcome or r.status for k, r in state.tool_calls.items()} == self.calls
        assert [call.key for call in state.pending_calls] == self.with_status(*NOT_STARTED)
        assert list(state.variables.items()) == list(self.variables.items())
        assert {task.id: task.status for task in state.tasks.values()} == self.tasks
        assert state.current_turn == sum(x.role == "user" and not x.answers for x in self.lines)
        assert (state.metadata, state.permissions.mode) == (self.metadata, self.mode)
        assert (state.tool_context.cwd, state.usage.input_tokens) == (self.cwd, self.spent)
        assert (state.turn_id is not None, state.draft and state.draft.text) == (
            self.in_turn,
            self.draft,
        )
