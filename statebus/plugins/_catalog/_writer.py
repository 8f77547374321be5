"""Storing the events of many logs in one transaction, each exactly once.

A log's position is its row in ``sessions``, which moves in the transaction of its other rows. A
write reads the rows of its logs, folds the events that come next, and stores the result only if no
other worker has moved one of those rows meanwhile. No lock is held while it folds. Whatever waits
while one transaction runs shares the next.
"""

import time
from collections.abc import Iterator, Mapping, Sequence

import anyio
import attrs

from statebus import estimate_tokens
from statebus.errors import StoreError, StoreUnavailableError
from statebus.events import BranchSwitched, Event, MessageAdded, MessageReplaced, SessionRemoved
from statebus.plugins._catalog._fold import Branch, Log, caller_of
from statebus.plugins._catalog._sql import Row, Sql, Statement
from statebus.plugins._catalog._statements import same_log, statements
from statebus.plugins._catalog._values import clean

#: A session's id, and the id of one of its logs.
Key = tuple[str, str]

#: How many logs may wait for a transaction at once.
LOGS_AT_ONCE = 128
#: What one transaction takes, in tokens of text. It keeps SQLite's write lock to a moment.
_MOST_WEIGHT, _EVENT_WEIGHT = 150_000, 30
#: Seconds from one transaction to the next, unless much is waiting. Each one is a sync to disk.
_PAUSE = 0.05
_MANY_EVENTS = 500

_POSITIONS = f"""
SELECT r.session_id, r.log_id, coalesce(s.seq, 0), s.removed, coalesce(s.missed, 0),
    coalesce(s.version, 0), s.reply, (SELECT count(*) FROM {{t}}meta WHERE rewound)
FROM {{rows}} LEFT JOIN {{t}}sessions AS s ON {same_log("s")}
"""
_CALLS = f"""
SELECT c.session_id, c.log_id, c.call_key, c.tool, c.result_message_id
FROM {{rows}} CROSS JOIN {{t}}tool_calls AS c WHERE {same_log("c")} AND c.COLUMN = r.message_id
"""


class EmptiedError(StoreError):
    """Someone has emptied the catalog, or begun to rebuild it, and its subscriber must go back."""


@attrs.define(eq=False)
class Delivery:
    """Consecutive events of one log, or its notice, on their way into a transaction."""

    key: Key
    events: Sequence[Event]
    weight: int = _EVENT_WEIGHT
    #: The events up to this seq are copies, although they do not say so.
    inherited: int = 0
    #: Whether to take them after a gap, because the log is gone.
    despite_gap: bool = False
    #: The version of a removed log's row, if the store has since been seen to have that log again.
    revives: int | None = None
    #: What `erased_forms` gave for each `ContentErased` among the events, by its seq.
    erased: Mapping[int, Sequence[MessageReplaced] | None] = attrs.Factory(dict)
    #: What `branch_of` gave for each `BranchSwitched`.
    branches: Mapping[int, Branch | None] = attrs.Factory(dict)
    outcome: Log | Exception | None = None


class Writer:
    """Makes one transaction at a time, for about ``logs`` logs at once.

    ``keep`` names the metadata that outlives a session.
    """

    def __init__(self, sql: Sql, keep: Sequence[str], logs: int) -> None:
        self._sql = sql
        self._keep = keep
        self._waiting: list[Delivery] = []
        self._lock = anyio.Lock()
        self._next_write = 0.0
        self._crowd = logs * 7 // 8
        self._crowded = anyio.Event()

    async def store(self, delivery: Delivery) -> Log:
        """Store the events if they come next, and return where their log then stands."""
        self._waiting.append(delivery)
        if self._is_crowded():
            self._crowded.set()
        try:
            async with self._lock:
                while delivery.outcome is None:
                    await self._write_some()
        finally:
            if delivery.outcome is None:
                self._waiting.remove(delivery)
        if isinstance(delivery.outcome, Exception):
            raise delivery.outcome
        return delivery.outcome

    def _is_crowded(self) -> bool:
        waiting = self._waiting
        return (
            len(waiting) >= self._crowd
            or sum(len(delivery.events) for delivery in waiting) >= _MANY_EVENTS
            or sum(delivery.weight for delivery in waiting) >= _MOST_WEIGHT // 2
        )

    async def _write_some(self) -> None:
        if not self._is_crowded():
            self._crowded = anyio.Event()
            with anyio.move_on_after(self._next_write - time.monotonic()):
                await self._crowded.wait()
        group: list[Delivery] = []
        weight = 0
        for delivery in self._waiting:
            if group and weight + delivery.weight > _MOST_WEIGHT:
                break
            group.append(delivery)
            weight += delivery.weight
        try:
            await self._settle(group)
        finally:
            self._waiting = [delivery for delivery in self._waiting if delivery.outcome is None]
            self._next_write = time.monotonic() + _PAUSE

    async def _settle(self, group: Sequence[Delivery]) -> None:
        try:
            logs = await self._write(group)
        except Exception as error:
            is_general = isinstance(error, StoreUnavailableError | EmptiedError)
            for delivery in group:
                if is_general or len(group) == 1:
                    delivery.outcome = error
                else:  # Find the one at fault, so that it fails no other.
                    await self._settle([delivery])
        else:
            for delivery in group:
                delivery.outcome = logs[delivery.key]

    async def _write(self, group: Sequence[Delivery]) -> Mapping[Key, Log]:
        logs = await self._positions(group)
        while True:
            await self._find_tools(group, logs)
            try:
                if made := await self._sql.compute(self._fold, group, logs):
                    await self._sql.database.write(made)
            except StoreError:
                # If a row has moved, another worker came first, or our commit's answer was lost.
                tried, logs = logs, await self._positions(group)
                if all(log.version == tried[key].version for key, log in logs.items()):
                    raise
            else:
                for log in logs.values():
                    log.version += log.is_changed
                return logs

    async def _positions(self, group: Sequence[Delivery]) -> dict[Key, Log]:
        keys = list({delivery.key for delivery in group})
        rows = await self._sql.look_up(_POSITIONS, "session_id log_id", keys)
        if not rows[0][-1]:
            raise EmptiedError("the catalog was emptied")
        return {(row[0], row[1]): Log.of(row[:-1]) for row in rows}

    async def _find_tools(self, group: Sequence[Delivery], logs: Mapping[Key, Log]) -> None:
        """A result is found by its tool, whose name is in an earlier event."""
        callers: set[Row] = set()
        edited: set[Row] = set()
        for delivery in group:
            forms = [form for some in delivery.erased.values() for form in some or ()]
            for event in (*delivery.events, *forms) if logs[delivery.key].seq else ():
                if type(event) is MessageAdded and event.answers:
                    callers.update((*delivery.key, caller_of(clean(key))) for key in event.answers)
                elif type(event) is MessageReplaced and event.message.tool_results:
                    edited.add((*delivery.key, event.message.id))
        for column, wanted in ("message_id", callers), ("result_message_id", edited):
            query = _CALLS.replace("COLUMN", column)
            found = await self._sql.look_up(query, "session_id log_id message_id", list(wanted))
            for session_id, log_id, call_key, tool, result_message_id in found:
                log = logs[session_id, log_id]
                log.tool_of[call_key] = tool
                if result_message_id is not None:
                    log.answered_by.setdefault(result_message_id, []).append(tool)

    def _fold(self, group: Sequence[Delivery], logs: Mapping[Key, Log]) -> list[Statement]:
        for delivery in group:
            log, first = logs[delivery.key], delivery.events[0]
            if isinstance(first, SessionRemoved):
                log.remove(first.reason, first.seq)
            elif log.removed and (log.is_changed or delivery.revives != log.version):
                continue
            elif first.seq <= log.seq + 1 or delivery.despite_gap:
                for event in delivery.events:
                    if event.seq > log.seq:
                        log.fold(event, event.seq <= delivery.inherited or event.copied)
                        if event.seq in delivery.erased:
                            log.erase(delivery.erased[event.seq])
                        elif isinstance(event, BranchSwitched):
                            log.switch(event.after, delivery.branches[event.seq])
        changed = [log for log in logs.values() if log.is_changed]
        return statements(self._sql, changed, self._keep) if changed else []


def parts(events: Sequence[Event]) -> Iterator[tuple[Sequence[Event], int]]:
    """Split events into runs that each fit a transaction, and weigh them."""
    start = weight = 0
    for end, event in enumerate(events, 1):
        weight += _EVENT_WEIGHT
        if isinstance(event, MessageAdded | MessageReplaced):
            weight += estimate_tokens(event.message)
        elif isinstance(event, BranchSwitched):  # Its messages are not known yet.
            weight += _MOST_WEIGHT // 8
        if weight >= _MOST_WEIGHT or end == len(events):
            yield events[start:end], weight
            start, weight = end, 0
