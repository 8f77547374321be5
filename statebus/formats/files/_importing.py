"""Storing a file's conversations as sessions."""

import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager, suppress

import anyio
import anyio.to_thread
import attrs

from statebus import AppState, Session, StateBus
from statebus.errors import ConflictError, FormatError, InvalidValueError
from statebus.events import MessageAdded
from statebus.formats.files._merging import Differs, make_room
from statebus.formats.files._reading import OnProblem, Reading, reporter
from statebus.formats.files._source import Source
from statebus.formats.files._types import Conversation, Problem

#: What is read ahead, and written at once so that it shares commits.
_BATCH_CONVERSATIONS = 64
_BATCH_MESSAGES = 2000
_BATCH_BYTES = 4 * 2**20


@attrs.frozen
class ImportReport:
    """The sessions that hold the file, and the counts of new messages and of problems."""

    sessions: tuple[str, ...]
    added: int
    problems: int


async def import_file(
    bus: StateBus,
    path: str | os.PathLike[str],
    *,
    session_id: str | None = None,
    encoding: str | None = None,
    strict: bool = False,
    delay: float | None = None,
    on_problem: OnProblem | None = None,
    on_progress: Callable[[int, int], object] | None = None,
) -> ImportReport:
    """Store each conversation of a file as a session, adding only what that session lacks.

    The file is read as by `read_file`, and with ``strict`` it is checked before anything is stored.
    If a session of the same id holds something else, the conversation gets another id, which is
    reported; with ``strict`` or ``session_id`` that raises `ConflictError`. ``session_id`` needs a
    file of one conversation. With ``delay``, messages are played one a write, that many seconds
    apart. ``on_progress`` is given the bytes read and the file's size.
    """
    if delay is not None and not (isinstance(delay, int | float) and 0 <= delay < 1e9):
        raise InvalidValueError(f"delay: expected seconds, 0 or more, got {delay!r:.40}")
    with closing(Source(path, encoding)) as source:
        await anyio.to_thread.run_sync(source.prepare)
        if strict or session_id is not None:
            await _check(source, strict, only_one=session_id is not None)
        job = _Import(bus, source.name, session_id, strict, delay, reporter(False, on_problem))
        problems: list[Problem] = []
        reading = Reading(source, problems.append)
        with _in_a_thread(reading) as next_batch:
            while (batch := await next_batch()) is not None:
                for problem in problems:
                    job.report(problem)
                problems.clear()
                await job.store(batch)
                if on_progress is not None:
                    on_progress(reading.records.position, source.size)
    return ImportReport(tuple(job.sessions), job.added, job.problems)


async def _check(source: Source, strict: bool, *, only_one: bool) -> None:
    reading = Reading(source, reporter(strict, lambda problem: None))
    seen: list[Conversation] = []
    with _in_a_thread(reading) as next_batch:
        while (batch := await next_batch()) is not None:
            seen = seen[:1] + batch
            if only_one and len({conversation.id for conversation in seen}) > 1:
                raise InvalidValueError(
                    f"{source.name} holds several conversations, so one session id cannot name them"
                )


@contextmanager
def _in_a_thread(reading: Reading) -> Iterator[Callable[[], Awaitable[list[Conversation] | None]]]:
    """Give a function that reads the next batch off the event loop, or None at the end."""
    conversations = reading.conversations()
    batches = _batches(conversations, reading)
    try:
        yield lambda: anyio.to_thread.run_sync(lambda: next(batches, None))
    finally:
        # `task.cancel()` leaves the thread inside the generator, which closes once that lets go.
        with suppress(ValueError):
            conversations.close()


def _batches(found: Iterator[Conversation], reading: Reading) -> Iterator[list[Conversation]]:
    """No id comes twice in a batch, so parts of one session are written in the file's order."""
    batch: dict[str, Conversation] = {}
    size = start = 0
    for conversation in found:
        is_full = len(batch) >= _BATCH_CONVERSATIONS or size >= _BATCH_MESSAGES
        if is_full or conversation.id in batch or reading.records.position - start > _BATCH_BYTES:
            yield list(batch.values())
            batch, size, start = {}, 0, reading.records.position
        batch[conversation.id] = conversation
        size += len(conversation.messages) + len(conversation.events)
    yield list(batch.values())


@attrs.define
class _Import:
    bus: StateBus
    path: str
    session_id: str | None
    strict: bool
    delay: float | None
    on_problem: OnProblem
    sessions: dict[str, None] = attrs.field(factory=dict)
    added: int = 0
    problems: int = 0
    #: The logs that went to a session of another id, so that their later parts follow.
    moved: dict[tuple[str, str], str] = attrs.field(factory=dict)

    def report(self, problem: Problem) -> None:
        self.problems += 1
        self.on_problem(problem)

    async def store(self, batch: list[Conversation]) -> None:
        stored: dict[int, str] = {}
        failures: list[Exception] = []

        async def store_one(index: int, conversation: Conversation) -> None:
            try:
                write = self._store_log if conversation.events else self._store_messages
                stored[index] = await write(conversation)
            except Exception as error:
                failures.append(error)

        async with anyio.create_task_group() as tasks:
            for index, conversation in enumerate(batch):
                tasks.start_soon(store_one, index, conversation)
        if failures:
            raise failures[0]
        self.sessions.update((stored[index], None) for index in range(len(batch)))

    async def _store_messages(self, conversation: Conversation) -> str:
        session_id, clash = self.session_id or conversation.id, None
        while True:
            try:
                added = await self._add(self.bus.session(session_id), conversation)
                break
            except Differs as differs:
                clash = clash or differs
                self._allow_move(conversation, clash)
                session_id = f"{conversation.id:.240}~{differs.mark}"
        self.added += added
        if clash:
            self._report_move(conversation, clash, session_id)
        return session_id

    async def _add(self, session: Session, conversation: Conversation) -> int:
        def add_all(state: AppState) -> int:
            is_new = not state.seq
            lacking = make_room(state, conversation.messages)
            for message in lacking:
                state.add_message(message)
            if is_new:
                state.set_metadata(conversation.metadata)
            return len(lacking)

        if self.delay is None:
            return await session.update(add_all)
        lacking = await session.update(lambda state: make_room(state, conversation.messages))
        for message in lacking:
            await session.add_message(message)
            await anyio.sleep(self.delay)
        return len(lacking)

    async def _store_log(self, conversation: Conversation) -> str:
        first = conversation.events[0]
        log = conversation.id, first.log_id
        session_id = self.moved.get(log) or self.session_id or conversation.id
        try:
            await self._restore(self.bus.session(session_id), conversation)
        except ConflictError as clash:
            if first.seq > 1:
                raise self._conflict(conversation, clash) from None
            self._allow_move(conversation, clash)
            session_id = self.moved[log] = f"{conversation.id:.240}~{first.log_id:.8}"
            await self._restore(self.bus.session(session_id), conversation)
            self._report_move(conversation, clash, session_id)
        return session_id

    async def _restore(self, session: Session, conversation: Conversation) -> None:
        events = conversation.events
        step = len(events) if self.delay is None else 1
        for start in range(0, len(events), step):
            run = events[start : start + step]
            try:
                new = await session.restore(run)
            except InvalidValueError as error:
                raise FormatError(str(self._at(conversation, str(error)))) from None
            self.added += sum(type(event) is MessageAdded for event in run[len(run) - new :])
            await anyio.sleep((new and self.delay) or 0)

    def _allow_move(self, conversation: Conversation, clash: ConflictError) -> None:
        if self.strict or self.session_id is not None:
            raise self._conflict(conversation, clash) from None

    def _conflict(self, conversation: Conversation, clash: ConflictError) -> ConflictError:
        advice = "import it under another session id, or remove that session"
        return ConflictError(str(self._at(conversation, f"{_cause(clash)}; {advice}")))

    def _report_move(self, conversation: Conversation, clash: ConflictError, to: str) -> None:
        self.report(self._at(conversation, f"{_cause(clash)}, so this is session {to!r}"))

    def _at(self, conversation: Conversation, text: str) -> Problem:
        return Problem(self.path, conversation.line, text)


def _cause(clash: ConflictError) -> str:
    return str(clash).removesuffix("; restore to a new id")
