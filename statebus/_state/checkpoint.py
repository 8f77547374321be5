"""Which records of a log are still needed for the state at its end.

A checkpoint is this list and nothing more. It repeats no content, and folding the records that it
names through the ordinary rules gives the same state as folding them all.
"""

from collections.abc import Sized

from statebus._state.buckets import Root
from statebus.events import Event, MessageAdded, ReplyDelta, ToolProgressed, VariableChanged


class CheckpointIndex:
    """Collects the seqs of needed records. `rules.py` says which method takes each event."""

    def __init__(self) -> None:
        self._metadata: list[int] = []
        self._erasure: list[int] = []
        self._others: list[int] = []
        self._deltas: list[int] = []
        self._reply_id: str | None = None
        #: The write that fixed a variable's place in the order, and the latest.
        self._variables: dict[str, tuple[int, int]] = {}
        self._progress: dict[str, tuple[int, int]] = {}

    def keep(self, event: Event) -> None:
        self._others.append(event.seq)

    def replace_all_but_metadata(self, event: Event) -> None:
        self._others, self._deltas, self._variables = [event.seq], [], {}
        self._progress = {}

    def keep_through_reset(self, event: Event) -> None:
        self._others.append(event.seq)
        self._erasure = [event.seq]

    def replace_metadata(self, event: Event) -> None:
        self._metadata = [event.seq]

    def replace_variable(self, event: VariableChanged) -> None:
        first, _ = self._variables.pop(event.key, (event.seq, event.seq))
        if not event.deleted:
            self._variables[event.key] = (first, event.seq)

    def replace_progress(self, event: ToolProgressed) -> None:
        first, _ = self._progress.get(event.call_key, (event.seq, event.seq))
        self._progress[event.call_key] = (first, event.seq)

    def replace_all_progress(self, event: Event) -> None:
        self._others.append(event.seq)
        self._progress = {}

    def keep_until_reply_ends(self, event: ReplyDelta) -> None:
        self._reply_id = event.reply_id
        self._deltas.append(event.seq)

    def replace_deltas(self, event: Event) -> None:
        self._others.append(event.seq)
        self._deltas = []

    def replace_own_deltas(self, event: MessageAdded) -> None:
        self._others.append(event.seq)
        if event.message.id == self._reply_id:
            self._deltas = []

    def runs(self) -> list[list[int]]:
        """Return the needed seqs, as ``[first, last]`` runs."""
        seqs = {*self._metadata, *self._erasure, *self._others, *self._deltas}.union(
            *self._variables.values(), *self._progress.values()
        )
        runs: list[list[int]] = []
        for seq in sorted(seqs):
            if runs and runs[-1][1] == seq - 1:
                runs[-1][1] = seq
            else:
                runs.append([seq, seq])
        return runs


def needed_records(root: Root) -> int:
    """Roughly how many records of the log a checkpoint would name."""
    tables: tuple[Sized, ...] = (
        root.conversation.entries,
        root.variables,
        root.tools.calls,
        root.tasks,
        root.records,
    )
    return sum(map(len, tables)) + 3 * (len(root.turns.used) + len(root.inbox.sent))


def skippable_records(root: Root) -> int:
    """Roughly how many it would leave out."""
    return root.seq - needed_records(root)
