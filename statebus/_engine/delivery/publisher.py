"""Telling this bus's subscribers of a commit."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from statebus._engine.delivery.causes import Origin, Outstanding
from statebus._engine.delivery.heads import HeadWatcher
from statebus._engine.delivery.mailbox import Mailbox
from statebus._engine.runtime.tasks import Tasks
from statebus._engine.storage.reader import LogReader
from statebus._state.subscribers import OnError, Subscribers, Subscription
from statebus.events import Event


class Publisher:
    """Has the plain ``subscribers``, and one of the ``mailboxes`` for each async subscriber."""

    def __init__(
        self,
        sender: object,
        reader: LogReader,
        heads: HeadWatcher,
        tasks: Tasks,
        on_error: OnError | None,
    ) -> None:
        self._sender = sender
        self._reader = reader
        self._tasks = tasks
        self.heads = heads
        self.subscribers = Subscribers(on_error)
        self.report = self.subscribers.report
        self.outstanding = Outstanding()
        self.mailboxes: list[Mailbox] = []
        self._by_session: dict[str | None, list[Mailbox]] = {}

    def add_mailbox(
        self,
        handler: Callable[[Any], Awaitable[object]],
        types: tuple[type[Event], ...],
        session_id: str | None,
        size: int,
        concurrency: int,
    ) -> Subscription:
        parts = self._reader, self._tasks, self.outstanding, self.report
        mailbox = Mailbox(handler, types, size, concurrency, *parts)
        self.mailboxes.append(mailbox)
        group = self._by_session.setdefault(session_id, [])
        group.append(mailbox)

        def close() -> None:
            mailbox.close()
            self.mailboxes.remove(mailbox)
            group.remove(mailbox)
            if not group:
                del self._by_session[session_id]

        return Subscription(close)

    def publish(self, events: Sequence[Event], origin: Origin) -> None:
        """Pass on the events of a write that has been stored."""
        for event in events:
            if self._by_session:
                for group in (None, event.session_id):
                    for mailbox in self._by_session.get(group, ()):
                        mailbox.offer(event, origin)
            self.subscribers.dispatch(event, self._sender, origin)
            if origin.state._subscribers is not None:
                origin.state._subscribers.dispatch(event, None)
