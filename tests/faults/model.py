"""What a session should hold, in plain lists and dicts. It shares no code with statebus.

Messages form a tree, and the transcript is one path down it. Every text that may be erased holds a
secret, a word that is used once, so a search of any output tells whose content is in it.
"""

import copy
import re
from dataclasses import dataclass, field
from typing import NamedTuple

NOT_STARTED = ("pending", "asking", "allowed")
OPEN = (*NOT_STARTED, "running", "submitted")


def secrets_in(value):
    return set(re.findall(r"secret\d+x", repr(value)))


class Line(NamedTuple):
    """A message. ``calls`` are ``(key, provider's id)`` pairs, and ``answers`` is a call's key."""

    role: str
    text: str = ""
    interrupted: bool = False
    calls: tuple = ()
    answers: str = ""
    files: tuple = ()
    erased: bool = False


def line_of(message):
    calls = tuple((call.key, call.id) for call in message.tool_calls)
    answers = "".join(result.call_key or "" for result in message.tool_results)
    files = tuple(file.id for file in message.attachments)
    return Line(
        message.role, message.text, message.interrupted, calls, answers, files, message.erased
    )


@dataclass(eq=False)
class Node:
    """A message through all its versions. ``born`` is the step in which it was first stored.

    If statebus chooses the ``id``, it is None until the log shows it. ``parent`` and ``next`` are
    the numbers of its neighbours in `Model.added`, from when it was last in the transcript.
    """

    line: Line
    id: str | None
    born: int
    secrets: set = field(default_factory=set)
    files: set = field(default_factory=set)
    outcome: str | None = None
    pinned: bool = False
    number: int | None = None
    parent: int | None = None
    next: int | None = None

    @property
    def speaks(self):
        return self.line.role == "user" and not self.line.answers


class Model:
    def __init__(self):
        self.metadata, self.clock, self.has_compacted = {}, 0, False
        #: Every message of the log, and those that entered the transcript, in that order.
        self.said, self.added = [], []
        self.uploads, self.gone = set(), set()
        self.reset()

    def reset(self):
        self.path, self.tree, self.status = [], [], {}
        self.inbox, self.sent, self.run = {}, [], None
        self.variables, self.tasks, self.scoped = {}, {}, set()
        self.mode, self.cwd, self.spent = "allow", None, 0
        self.in_turn, self.draft = False, None

    def copy(self):
        return copy.deepcopy(self)

    # The transcript

    def say(self, line, id=None, secrets=()):
        node = Node(line, id, self.clock, secrets_in(line.text) | {*secrets}, {*line.files})
        self.said.append(node)
        return node

    def note(self, message):
        """Make a node of a message that the test has built."""
        return self.say(line_of(message), message.id, secrets_in(message.to_dict()))

    def add(self, node):
        node.number = len(self.added)
        node.parent = self.path[-1].number if self.path else None
        for nodes in self.added, self.tree, self.path:
            nodes.append(node)
        self.status |= {key: "pending" for key, _ in node.line.calls}
        self.inbox.pop(node, None)

    def add_in_turn(self, node):
        if node.speaks:
            self.give_up(self.with_status(*NOT_STARTED))
        self.add(node)

    def remove(self, node):
        self.path.remove(node)
        self.tree.remove(node)
        for other in self.tree:
            if other.parent == node.number:
                other.parent = node.parent

    # Tool calls

    @property
    def calls(self):
        """Each call of the transcript. One whose result has left stays finished, but unanswered."""
        outcomes = {node.line.answers: node.outcome for node in self.path}
        keys = [key for node in self.path for key, _ in node.line.calls]
        return {key: outcomes.get(key, self.status[key]) for key in keys}

    def with_status(self, *statuses):
        return [key for key, status in self.calls.items() if status in statuses]

    def open_calls_of(self, nodes, statuses=OPEN):
        keys = {key for node in nodes for key, _ in node.line.calls}
        return [key for key in self.with_status(*statuses) if key in keys]

    def nearest_open(self, call_id):
        open_keys = self.with_status(*OPEN, "unanswered")
        calls = (call for node in reversed(self.path) for call in node.line.calls)
        return next((key for key, id in calls if id == call_id and key in open_keys), None)

    def close(self, key, outcome, text=""):
        node = self.say(Line("user", answers=key), secrets=secrets_in(text))
        node.outcome, self.status[key] = outcome, "unanswered"
        self.add(node)

    def give_up(self, keys):
        for key in keys:
            self.close(key, "not_run" if self.status[key] in NOT_STARTED else "interrupted")

    # Turns and the inbox

    def end_turn(self, order=(), outcome="interrupted"):
        """``order`` has the running calls, and "" for the draft, as they were closed."""
        keys = [""] * bool(self.draft and self.draft.line.text) + self.with_status("running")
        for key in sorted(keys, key=order.index) if order else keys:
            if key:
                self.close(key, outcome)
            else:
                self.draft.line = self.draft.line._replace(interrupted=True)
                self.add(self.draft)
        for key in self.scoped:
            del self.variables[key]
        self.in_turn, self.draft, self.scoped = False, None, set()

    def send(self, node, mode):
        self.sent.append(node)
        waiting = [*self.inbox.items(), (node, mode)]
        first = {node: mode for node, mode in waiting if mode == "interrupt"}
        self.inbox = first | dict(waiting)

    # Branches

    @property
    def cut_off(self):
        return [node for node in self.tree if node not in self.path]

    def cut(self, length):
        self.path, leaving, following = self.path[:length], self.path[length:], None
        for node in reversed(leaving):
            node.next, following = following, node.number

    def switch_to(self, node):
        path = [node]
        while path[0].parent is not None:
            path.insert(0, self.added[path[0].parent])
        while path[-1].next is not None:
            path.append(self.added[path[-1].next])
        shared = sum(node in self.path for node in path)
        self.cut(shared)
        self.path = path
        erased = [node for node in path[shared:] if node.line.erased]
        live = self.open_calls_of(path[shared:], ("allowed", "running", "submitted"))
        doomed = {*live, *self.open_calls_of(erased)}
        self.give_up([key for key in self.calls if key in doomed])

    def children_of(self, number):
        return [node.id for node in self.tree if node.parent == number]

    # Erasure, forks and files

    @property
    def secrets(self):
        return {secret for node in self.said for secret in node.secrets}

    @property
    def files(self):
        return {file for node in self.said for file in node.files}

    @property
    def readable(self):
        return self.files | self.uploads

    def blank(self, ids):
        """Take the content out of those messages, and return how many had any."""
        nodes = [node for node in self.said if node.id in ids and not node.line.erased]
        self.uploads -= self.files
        for node in nodes:
            self.gone |= node.secrets
            node.line = node.line._replace(text="", files=(), erased=True)
            node.secrets, node.files = set(), set()
        return len(nodes)

    def drop_what_is_erased(self):
        self.give_up(self.open_calls_of(node for node in self.path if node.line.erased))
        self.inbox = {node: mode for node, mode in self.inbox.items() if not node.line.erased}

    def fork(self, clock):
        fork = self.copy()
        fork.clock, fork.inbox, fork.run, fork.uploads = clock, {}, None, set()
        fork.end_turn(outcome="unknown")
        fork.status |= dict.fromkeys(fork.with_status("allowed"), "asking")
        fork.drop_what_is_erased()
        return fork

    # Checks

    def learn_ids(self, ids):
        """Take the id of each ``MessageAdded`` in the log."""
        assert len(ids) == len(self.added)
        for node, id in zip(self.added, ids, strict=True):
            assert node.id in (None, id)
            node.id = id

    def check(self, state, unnamed):
        """``unnamed`` gives the call's key for each result that was sent with only its id."""
        lines = [line_of(message) for message in state.messages]
        for index, message in enumerate(state.messages):
            if message.id in unnamed:
                lines[index] = lines[index]._replace(answers=unnamed[message.id])
        assert lines == [node.line for node in self.path]
        assert [message.id for message in state.messages] == [node.id for node in self.path]
        assert list(state.pinned) == [node.id for node in self.path if node.pinned]
        assert {key: _status_of(call) for key, call in state.tool_calls.items()} == self.calls
        assert [call.key for call in state.pending_calls] == self.with_status(*NOT_STARTED)
        assert list(state.variables.items()) == list(self.variables.items())
        assert {task.id: task.status for task in state.tasks.values()} == self.tasks
        assert state.current_turn == sum(node.speaks for node in self.path)
        assert (state.metadata, state.permissions.mode) == (self.metadata, self.mode)
        assert (state.tool_context.cwd, state.usage.input_tokens) == (self.cwd, self.spent)
        assert (state.turn_id is not None, state.run_id) == (self.in_turn, self.run)
        assert (state.draft and state.draft.text) == (self.draft and self.draft.line.text)
        assert [(m.id, line_of(m)) for m in state.inbox] == [(n.id, n.line) for n in self.inbox]
        for node in self.tree:
            assert list(state.alternatives(node.id)) == self.children_of(node.parent)
            assert state.find_message(node.id).text == node.line.text
        last = self.path[-1].number if self.path else None
        assert list(state.alternatives(None)) == self.children_of(last)


def _status_of(record):
    if record.status != "finished":
        return record.status
    return record.outcome if record.result_message_id else "unanswered"
