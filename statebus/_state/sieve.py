"""Which records of a log still matter to the state at its end.

A checkpoint is this list and nothing more. It repeats no content, and folding the records that it
names through the ordinary rules gives the same state as folding them all.
"""

from collections.abc import Sized

from statebus._state.base import REDUCERS
from statebus._state.buckets import Root
from statebus.events import (
    Event,
    MessageAdded,
    MetadataChanged,
    ReplyDelta,
    ReplyDropped,
    StateReset,
    VariableChanged,
)


class Sieve:
    def __init__(self) -> None:
        self._metadata: list[int] = []
        self._others: list[int] = []
        self._deltas: list[int] = []
        self._reply_id: str | None = None
        #: The write that fixed a variable's place in the order, and the latest.
        self._variables: dict[str, tuple[int, int]] = {}

    def add(self, event: Event) -> None:
        seq = event.seq
        if isinstance(event, StateReset):
            self._others, self._deltas, self._variables = [seq], [], {}
        elif isinstance(event, MetadataChanged):
            self._metadata = [seq]
        elif isinstance(event, VariableChanged):
            first, _ = self._variables.pop(event.key, (seq, seq))
            if not event.deleted:
                self._variables[event.key] = (first, seq)
        elif isinstance(event, ReplyDelta):
            self._reply_id = event.reply_id
            self._deltas.append(seq)
        elif type(event) in REDUCERS:
            self._others.append(seq)
            if isinstance(event, ReplyDropped) or (
                isinstance(event, MessageAdded) and event.message.id == self._reply_id
            ):
                self._deltas = []

    def runs(self) -> list[list[int]]:
        """Return the seqs that matter, as ``[first, last]`` runs."""
        seqs = {*self._metadata, *self._others, *self._deltas}.union(*self._variables.values())
        runs: list[list[int]] = []
        for seq in sorted(seqs):
            if runs and runs[-1][1] == seq - 1:
                runs[-1][1] = seq
            else:
                runs.append([seq, seq])
        return runs


def chaff(root: Root) -> int:
    """Roughly how many records of the log a sieve would drop."""
    return root.seq - grain(root)


def grain(root: Root) -> int:
    """Roughly how many it would keep."""
    tables: tuple[Sized, ...] = (
        root.conversation.entries,
        root.variables,
        root.tools.calls,
        root.tasks,
    )
    return sum(map(len, tables)) + 3 * len(root.turns.used)
