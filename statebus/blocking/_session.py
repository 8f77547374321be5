"""Sessions, turns and replies. Each method runs the async one of the same name."""

import functools
import threading
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any, Concatenate, Generic, Literal, ParamSpec, Self, TypeVar, cast

import statebus
from statebus import AppState, ImmutableState, Message, MessageWindow, Snapshot, ToolUseBlock
from statebus.blocking._bridge import Block, Cancelled, Ended, Zone
from statebus.blocking._content import Content, for_the_loop, name_of
from statebus.blocking._delivery import Couriers
from statebus.blocking._stream import Stream
from statebus.errors import ReentrantError, TurnLostError
from statebus.events import Event

P = ParamSpec("P")
T = TypeVar("T")

#: The turns that are open, each as its bus's zone, its session and its thread.
HELD: set[tuple[Zone, str, threading.Thread]] = set()


class _Wrapper:
    _inner: Any

    @property
    def _zone(self) -> Zone:
        raise NotImplementedError


def _blocking(
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[_Wrapper, P], T]:
    @functools.wraps(method)
    def call(self: _Wrapper, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._zone.call(lambda: method(self._inner, *args, **kwargs))

    return call


class _Forwarded(Generic[T]):
    """An attribute that is the async object's."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: _Wrapper | None, owner: type) -> T:
        return cast(T, self if wrapper is None else getattr(wrapper._inner, self._name))

    def __set__(self, wrapper: _Wrapper, value: T) -> None:
        setattr(wrapper._inner, self._name, value)


class _Handle(_Wrapper):
    _inner: statebus.Session | statebus.Turn
    _root: Zone

    add_message = _blocking(statebus.Session.add_message)
    replace_message = _blocking(statebus.Session.replace_message)
    remove_message = _blocking(statebus.Session.remove_message)
    pin_message = _blocking(statebus.Session.pin_message)
    rewind = _blocking(statebus.Session.rewind)
    switch_to = _blocking(statebus.Session.switch_to)
    regenerate = _blocking(statebus.Session.regenerate)
    record_usage = _blocking(statebus.Session.record_usage)
    set_variable = _blocking(statebus.Session.set_variable)
    delete_variable = _blocking(statebus.Session.delete_variable)
    set_metadata = _blocking(statebus.Session.set_metadata)
    set_tool_context = _blocking(statebus.Session.set_tool_context)
    approve = _blocking(statebus.Session.approve)
    deny = _blocking(statebus.Session.deny)
    add_task = _blocking(statebus.Session.add_task)
    update_task = _blocking(statebus.Session.update_task)
    remove_task = _blocking(statebus.Session.remove_task)
    set_permissions = _blocking(statebus.Session.set_permissions)
    set_record = _blocking(statebus.Session.set_record)
    delete_records = _blocking(statebus.Session.delete_records)
    read_records = _blocking(statebus.Session.read_records)
    emit = _blocking(statebus.Session.emit)
    reset = _blocking(statebus.Session.reset)
    snapshot = _blocking(statebus.Session.snapshot)
    finish_tool = _blocking(statebus.Session.finish_tool)
    compact = _blocking(statebus.Session.compact)
    read_file = _blocking(statebus.Session.read_file)
    cached_files = _blocking(statebus.Session.cached_files)
    read_attachment = _blocking(statebus.Session.read_attachment)
    find_attachment = _blocking(statebus.Session.find_attachment)
    load_attachments = _blocking(statebus.Session.load_attachments)

    @property
    def id(self) -> str:
        return self._inner.id

    def attach(
        self,
        content: Content,
        *,
        media_type: str | None = None,
        name: str | None = None,
        id: str | None = None,
    ) -> statebus.FileBlock:
        """Store bytes, a file at a path, a binary file or an iterable of bytes.

        The last two are read a piece at a time, on a worker thread.
        """
        source = for_the_loop(content)
        name = name_of(content) if name is None else name
        return self._zone.call(
            lambda: self._inner.attach(source, media_type=media_type, name=name, id=id)
        )

    def stream_attachment(self, file: statebus.FileBlock | str) -> Iterator[bytes]:
        """Give an attachment's bytes a mebibyte at a time."""
        chunks = self._inner.stream_attachment(file)
        return iter(lambda: self._zone.call(lambda: anext(chunks, None)), None)

    def set_bucket(self, bucket: statebus.Bucket[T], value: T) -> None:
        self.update(lambda state: state.set_bucket(bucket, value))

    def update(self, change: Callable[[AppState], T]) -> T:
        """Store a function's changes as one. It runs on the bus's thread, perhaps repeatedly."""
        return self._zone.call(lambda: self._inner.update(change))

    @contextmanager
    def transaction(self) -> Iterator[AppState]:
        """Hold the session's lock for a block, and store its changes as one when it ends."""
        # Outside a turn's zone, so that a cancel cannot close the state under the thread's hands.
        block = Block(self._root, self._inner.transaction)
        try:
            state = block.enter()
        except TurnLostError:
            self._zone.call_plain(lambda: None)  # Raises if a cancel is why.
            raise
        try:
            yield state
        except BaseException as error:
            block.exit(error)
            raise
        block.exit(None)

    def __repr__(self) -> str:
        return f"<blocking {repr(self._inner)[1:]}"


class Session(_Handle):
    """One conversation, as `statebus.Session` describes it. Every write returns stored."""

    _inner: statebus.Session

    def __init__(self, inner: statebus.Session, root: Zone, couriers: Couriers) -> None:
        self._inner = inner
        self._root = root
        self._couriers = couriers

    @property
    def _zone(self) -> Zone:
        return self._root

    info = _blocking(statebus.Session.info)
    history = _blocking(statebus.Session.history)
    cancel = _blocking(statebus.Session.cancel)
    recover = _blocking(statebus.Session.recover)
    delete = _blocking(statebus.Session.delete)
    restore = _blocking(statebus.Session.restore)
    send = _blocking(statebus.Session.send)
    withdraw = _blocking(statebus.Session.withdraw)
    total_usage = _blocking(statebus.Session.total_usage)
    attachments = _blocking(statebus.Session.attachments)

    def erase(self, message_id: str | None = None, *, before: datetime | None = None) -> int:
        """Remove the content of a message, or of all from before a time, from the whole log."""
        self._refuse_in_turn("erase()")
        return self._root.call(lambda: self._inner.erase(message_id, before=before))

    def purge_records(self) -> None:
        """Rewrite the log without the records that were deleted or overwritten, between turns."""
        self._refuse_in_turn("purge_records()")
        self._root.call(self._inner.purge_records)

    def answered(self) -> ImmutableState:
        """Wait until the inbox is empty and no run or turn is left, and return that state."""
        self._refuse_in_turn("answered()")
        return self._root.call(self._inner.answered)

    def _refuse_in_turn(self, call: str) -> None:
        if self._holder() in HELD:
            raise ReentrantError(f"{call} in a turn of {self.id!r} would wait on itself")

    def _holder(self) -> tuple[Zone, str, threading.Thread]:
        """The engine knows a turn by its task, and cannot see that two tasks serve one thread."""
        return self._root, self.id, threading.current_thread()

    def fork(self, new_id: str, seq: int | None = None) -> "Session":
        fork = self._root.call(lambda: self._inner.fork(new_id, seq))
        return Session(fork, self._root, self._couriers)

    def follow(
        self, after: str | int | None = None, *, recover: bool = False
    ) -> Stream[Event | Snapshot]:
        """The events after a position, or a `Snapshot` and those after it, from any process."""
        return Stream(self._root, self._couriers, self._inner.follow(after, recover=recover))

    def watch(self, select: Callable[[ImmutableState], T]) -> Stream[T]:
        """``select(state)`` now, and whenever it changes. It is called on the bus's thread."""
        return Stream(self._root, self._couriers, self._inner.watch(select))

    def turn(
        self, if_busy: Literal["wait", "reject", "interrupt"] = "wait", id: str | None = None
    ) -> "Turn":
        return Turn(self, self._inner.turn(if_busy, id), self._root, waits=if_busy != "reject")


class Turn(_Handle):
    """One run of an agent loop, as `statebus.Turn` describes it.

    A cancel ends the turn in the log at once. The next call on it or on its reply raises
    `Cancelled`, and the ``with`` block ends normally with ``cancelled`` true.
    """

    _inner: statebus.Turn

    def __init__(
        self, session: Session, inner: statebus.Turn, zone: Zone, *, waits: bool = True
    ) -> None:
        self.session = session
        self._inner = inner
        self._root = session._root
        self._waits = waits
        self._block = Block(zone, lambda: inner, turn=inner)

    @property
    def _zone(self) -> Zone:
        return self._block.zone

    @property
    def cancelled(self) -> bool:
        return self._inner.cancelled

    run_tool = _blocking(statebus.Turn.run_tool)
    submit_tool = _blocking(statebus.Turn.submit_tool)
    wait_tool = _blocking(statebus.Turn.wait_tool)

    def reply(
        self,
        *,
        id: str | None = None,
        provider: str | None = None,
        model: str | None = None,
        buffered: bool = False,
    ) -> "Reply":
        inner = self._inner.reply(id=id, provider=provider, model=model, buffered=buffered)
        return Reply(self._zone, inner)

    def steps(
        self,
        tools: Mapping[str, Callable[..., object]] | None = None,
        *,
        system: str | Message | None = None,
        window: MessageWindow | None = None,
        max_steps: int | None = 100,
        timeout: float | None = None,
        retry_safe: Collection[str] = (),
        outside: Collection[str] = (),
    ) -> Iterator[list[Message]]:
        """Give a window each time that the model is due, until there is a finished answer."""
        windows = self._inner.steps(
            tools,
            system=system,
            window=window,
            max_steps=max_steps,
            timeout=timeout,
            retry_safe=retry_safe,
            outside=outside,
        )
        return iter(lambda: self._zone.call(lambda: anext(windows, None)), None)

    def pass_to(
        self,
        fn: Callable[Concatenate[statebus.Turn, P], Awaitable[T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Run an async function that takes a turn: ``turn.pass_to(anthropic.record, stream)``."""
        return self._zone.call(lambda: fn(self._inner, *args, **kwargs))

    def __enter__(self) -> Self:
        self._holder = self.session._holder()
        if self._waits and self._holder in HELD:
            raise ReentrantError(f"this thread is already in a turn of {self.session.id!r}")
        self._block.enter()
        HELD.add(self._holder)
        return self

    def __exit__(self, kind: object, error: BaseException | None, tb: object) -> bool:
        HELD.discard(self._holder)
        self._block.exit(error)
        if isinstance(error, Cancelled) and error.args == (self._inner,):
            if not self.cancelled:
                raise Ended("the bus closed during the turn; what it had stored is kept") from None
            return True
        return False


class Reply(_Wrapper):
    """One response, as `statebus.Reply` describes it."""

    _inner: statebus.Reply

    def __init__(self, zone: Zone, inner: statebus.Reply) -> None:
        self._inner = inner
        self._block = Block(zone, lambda: inner)
        self.id = inner.id

    @property
    def _zone(self) -> Zone:
        return self._block.zone

    model = _Forwarded[str | None]()
    stop_reason = _Forwarded[str | None]()
    metadata = _Forwarded[Mapping[str, Any]]()
    extra = _Forwarded[Mapping[str, Any]]()

    text = _blocking(statebus.Reply.text)
    thinking = _blocking(statebus.Reply.thinking)
    start_call = _blocking(statebus.Reply.start_call)
    arguments = _blocking(statebus.Reply.arguments)
    end_call = _blocking(statebus.Reply.end_call)
    tool_call = _blocking(statebus.Reply.tool_call)
    block = _blocking(statebus.Reply.block)
    usage = _blocking(statebus.Reply.usage)

    @property
    def message(self) -> Message:
        return self._inner.message

    @property
    def tool_calls(self) -> list[ToolUseBlock]:
        return self._inner.tool_calls

    def current(self, part: Hashable = None) -> statebus.Block | None:
        return self._zone.call_plain(lambda: self._inner.current(part))

    def __enter__(self) -> Self:
        self._block.enter()
        return self

    def __exit__(self, kind: object, error: BaseException | None, tb: object) -> None:
        self._block.exit(error)
