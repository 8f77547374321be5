"""A session for the OpenAI Agents SDK."""

from collections.abc import Iterable, Sequence
from typing import Any

from statebus import AppState, Message, Session
from statebus.errors import InvalidValueError, ToolStateError
from statebus.formats._wire import as_list, as_object
from statebus.integrations._agent_items import items_in, kept_whole, message_of

__all__ = ["StateBusSession"]


class StateBusSession:
    """Keeps an agent's history in a statebus session, where it is live and durable.

        await Runner.run(agent, "Hello", session=StateBusSession(bus.session("alice")))

    Each item becomes one message and comes back exactly as it was added. Messages that others add
    to the session come back as Responses items. ``session_settings`` is the SDK's
    ``SessionSettings``.
    """

    def __init__(self, session: Session, *, session_settings: Any = None) -> None:
        if not isinstance(session, Session):
            raise InvalidValueError(
                f"session: expected bus.session(id), got {type(session).__name__}", "session"
            )
        if session_settings is not None and not hasattr(session_settings, "limit"):
            raise InvalidValueError(
                "session_settings: expected agents.SessionSettings(limit=...)", "session_settings"
            )
        self.session_id: str = session.id
        self.session_settings = session_settings
        self._session = session

    async def get_items(self, limit: int | None = None) -> list[Any]:
        """Return the newest ``limit`` items, oldest first. The default is the settings' limit."""
        if limit is None and self.session_settings is not None:
            limit = self.session_settings.limit
        messages = (await self._session.snapshot()).messages
        return items_in(messages) if limit is None else _newest(messages, limit)

    async def add_items(self, items: Iterable[Any]) -> None:
        """Store the items together, or none of them."""
        given = [as_object(item, "each item") for item in as_list(items, "items")]

        def add(state: AppState) -> None:
            for item in given:
                previous = state.messages[-1] if state.messages else None
                try:
                    state.add_message(message_of(item, previous))
                except ToolStateError:
                    state.add_message(kept_whole(item))

        await self._session.update(add)

    async def pop_item(self) -> Any:
        """Remove and return the newest item, or return None if there is none."""
        return await self._session.update(_pop)

    async def clear_session(self) -> None:
        """Reset the session: its variables go too, and its metadata and its log stay."""
        await self._session.reset()


def _newest(messages: Sequence[Message], limit: int) -> list[Any]:
    if limit <= 0:
        return []
    # One message more than is needed gives the oldest item its neighbour.
    count = limit + 1
    while len(items := items_in(messages[-count:])) <= limit and count < len(messages):
        count *= 2
    return items[-limit:]


def _pop(state: AppState) -> Any:
    message = next((found for found in reversed(state.messages) if items_in([found])), None)
    if message is None:
        return None
    (item,) = _newest(state.messages, 1)
    state.remove_message(message.id)
    # Another writer's message may be several items. Its usage has been counted once already.
    count = len(items_in([message]))
    while count > 1 and len(items_in([message])) >= count:
        message = message.replace(content=message.content[:-1], usage=None)
    if count > 1 and items_in([message]):
        state.add_message(message)
    return item
