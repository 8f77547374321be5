"""Storing a file's conversations as sessions."""

import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import anyio
import anyio.to_thread
import attrs

from statebus import AppState, Message, Session, StateBus
from statebus.errors import (
    ConflictError,
    FormatError,
    InvalidValueError,
    NotFoundError,
    RefusedError,
)
from statebus.events import MessageAdded, MessageQueued
from statebus.formats.files._erased import Erasures, UnknownError
from statebus.formats.files._merging import Differs, Summary, next_step
from statebus.formats.files._problems import OnProblem, log_problem
from statebus.formats.files._reading import Reading
from statebus.formats.files._source import Source
from statebus.formats.files._types import Conversation, Problem

#: What is read ahead, and written at once so that it shares commits.
_BATCH_CONVERSATIONS = 64
_BATCH_MESSAGES = 2000
_BATCH_BYTES = 4 * 2**20


@attrs.frozen
class ImportReport:
    """The sessions that hold the file, and the counts of new messages and of problems.

    Problems of one kind count as one, and skipped bookkeeping is not counted.
    """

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
        job = _Import(bus, source.name, session_id, strict, delay, on_problem or log_problem)
        reading = Reading(source, job.unreported.append)
        try:
            with _in_a_thread(reading) as next_batch:
                while (batch := await next_batch()) is not None:
                    job.catch_up()
                    await job.store(batch)
                    if on_progress is not None:
                        on_progress(reading.position, source.size)
            await job.finish()
        finally:
            job.catch_up()
    return ImportReport(tuple(job.sessions), job.added, job.problems)


async def _check(source: Source, strict: bool, *, only_one: bool) -> None:
    reading = Reading(source, lambda problem: None, strict=strict)
    seen: list[Conversation] = []
    with _in_a_thread(reading) as next_batch:
        while (batch := await next_batch()) is not None:
            for _, path in (file for conversation in batch for file in conversation.attachments):
                path.unlink()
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
        if is_full or conversation.id in batch or reading.position - start > _BATCH_BYTES:
            yield list(batch.values())
            batch, size, start = {}, 0, reading.position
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
    #: Where the latest log of each id in the file went.
    logs: dict[str, str] = attrs.field(factory=dict)
    #: The ids of the attachments that each of those sessions refers to, once that is needed.
    named: dict[str, set[str]] = attrs.field(factory=dict)
    #: For each session, the last event read so far, which `_restore` has not yet stored.
    kept_back: dict[str, Conversation] = attrs.field(factory=dict)
    #: What the reading thread has found, for `catch_up` to report on the event loop.
    unreported: list[Problem] = attrs.field(factory=list)

    def report(self, problem: Problem) -> None:
        self.problems += not problem.bookkeeping
        self.on_problem(problem)

    def catch_up(self) -> None:
        problems = self.unreported.copy()
        self.unreported.clear()
        for problem in problems:
            self.report(problem)

    async def store(self, batch: list[Conversation]) -> None:
        stored: dict[int, str] = {}
        failures: list[Exception] = []

        async def store_one(index: int, conversation: Conversation) -> None:
            try:
                write = self._store_log if conversation.events else self._store_messages
                if conversation.attachments:
                    await self._store_attachments(conversation)
                else:
                    stored[index] = await write(conversation)
            except Exception as error:
                failures.append(error)

        async with anyio.create_task_group() as tasks:
            for index, conversation in enumerate(batch):
                tasks.start_soon(store_one, index, conversation)
        if failures:
            raise failures[0]
        self.sessions.update((stored[index], None) for index in sorted(stored))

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
            except RefusedError as refusal:
                refusal.add_note(str(self._at(conversation, f"refused in session {session_id!r}")))
                raise
        self.added += added
        if clash:
            self._report_move(conversation, clash, session_id)
        return session_id

    async def _add(self, session: Session, conversation: Conversation) -> int:
        """Add the messages that the session lacks, and compact it wherever the app did."""
        added, done, erasures = 0, 0, Erasures()
        while True:
            try:
                more, summary = await self._add_to_summary(session, conversation, done, erasures)
            except UnknownError:
                await erasures.read(session)
                continue
            added += more
            if summary is None:
                break
            if not erasures.ids and not await _compact(session, summary):
                self.report(self._at(conversation, "skipped a summary that covers no new message"))
            done = summary.position + 1
        if erasures.ids:
            text = (
                f"skipped: what session {session.id!r} has erased, and the file's summaries; if "
                "this is another conversation, import it under another session id"
            )
            self.report(self._at(conversation, text))
        return added

    async def _add_to_summary(
        self, session: Session, conversation: Conversation, done: int, erasures: Erasures
    ) -> tuple[int, Summary | None]:
        def step(state: AppState) -> tuple[list[Message], Summary | None]:
            is_new = not state.seq
            lacking, summary = next_step(state, conversation.messages, done, self.bus.guarded)
            erasures.check(state, lacking, summary)
            if self.delay is None:
                for message in lacking:
                    state.add_message(message)
                if is_new:
                    state.set_metadata(conversation.metadata)
            return lacking, summary

        lacking, summary = await session.update(step)
        if self.delay is not None:
            for message in lacking:
                await session.add_message(message)
                await anyio.sleep(self.delay)
        return len(lacking), summary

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
        self.logs[conversation.id] = session_id
        self.named.pop(session_id, None)
        return session_id

    async def _store_attachments(self, conversation: Conversation) -> None:
        """Store attachments that come after their log, unless the session has erased them."""
        if conversation.id not in self.logs:
            self.report(self._at(conversation, "skipped: an attachment that comes before its log"))
            return
        session = self.bus.session(self.logs[conversation.id])
        if session.id not in self.named:
            self.named[session.id] = {block.id for block in await session.attachments()}
        last, info = self.kept_back.get(session.id), await session.info()
        # A session that still lacks the file's last event has had no erasure but the file's own.
        is_behind = last is not None and (info.seq if info else 0) < last.events[0].seq
        for block, path in conversation.attachments:
            if is_behind or block.id in self.named[session.id]:
                try:
                    await session.find_attachment(block.id)
                except NotFoundError:
                    kind, name = block.media_type, block.name
                    await session.attach(_pieces(path), media_type=kind, name=name, id=block.id)
            await anyio.Path(path).unlink()

    async def _restore(self, session: Session, conversation: Conversation) -> None:
        """Store one part of a log. If a worker may act on the log, keep back its last event.

        Only a later part, or the end of the file, shows whether the log is whole with that event.
        """
        events = conversation.events
        if earlier := self.kept_back.pop(session.id, None):
            is_next = earlier.events[0].cursor == f"{events[0].log_id}.{events[0].seq - 1}"
            await self._write(session, earlier, partial=is_next)
        if not (earlier or events[0].seq > 1 or any(type(e) is MessageQueued for e in events)):
            await self._write(session, conversation, partial=False)
            return
        await self._write(session, attrs.evolve(conversation, events=events[:-1]), partial=True)
        self.kept_back[session.id] = attrs.evolve(conversation, events=events[-1:])

    async def finish(self) -> None:
        for session_id, last in self.kept_back.items():
            try:
                await self._write(self.bus.session(session_id), last, partial=False)
            except ConflictError as clash:
                raise self._conflict(last, clash) from None

    async def _write(self, session: Session, conversation: Conversation, partial: bool) -> None:
        events = conversation.events
        step = max(len(events), 1) if self.delay is None else 1
        for start in range(0, len(events), step):
            run = events[start : start + step]
            try:
                new = await session.restore(run, partial=partial)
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


async def _pieces(path: Path) -> AsyncIterator[bytes]:
    """Given the path itself, ``attach`` would name a nameless attachment after it."""
    async with await anyio.open_file(path, "rb") as file:
        while piece := await file.read(2**20):
            yield piece


async def _compact(session: Session, summary: Summary) -> Message | None:
    async def as_written(covered: list[Message]) -> Message:
        return summary.message

    return await session.compact(as_written, summary.keep, max_tokens=sys.maxsize // 4)


def _cause(clash: ConflictError) -> str:
    return str(clash).removesuffix("; restore to a new id")
