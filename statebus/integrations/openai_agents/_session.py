"""A session for the SDK's own runner, which stores the history and nothing else."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from statebus import AppState, Message, MessageWindow, Session
from statebus.errors import FormatError, InvalidValueError, SetupError
from statebus.integrations.openai_agents._errors import NO_SDK
from statebus.integrations.openai_agents._history import (
    MAX_BYTES,
    add_item,
    bare_items,
    load_items,
    newest,
    readable,
)


class StateBusSession:
    """Keeps an agent's history in a statebus session, where it is live and durable.

        await Runner.run(agent, "Hello", session=StateBusSession(bus.session("alice")))

    Each item becomes one message and comes back exactly as it was added. Messages that others add
    to the session come back as Responses items. ``session_settings`` is the SDK's
    ``SessionSettings``, or a dict of its fields. The newest attachments that fit in ``max_bytes``
    are loaded, and the others become marks. With ``keep_state``, `clear_session` removes only the
    messages.
    """

    def __init__(
        self,
        session: Session,
        *,
        session_settings: Any = None,
        max_bytes: int | None = MAX_BYTES,
        keep_state: bool = False,
    ) -> None:
        if not isinstance(session, Session):
            raise InvalidValueError(
                f"session: expected bus.session(id), got {type(session).__name__}", "session"
            )
        self.session_id: str = session.id
        self.session_settings = _settings_of(session_settings)
        self._session = session
        checked = MessageWindow(max_bytes=max_bytes).max_bytes
        self._max_bytes = MAX_BYTES if checked == "auto" else checked
        self._keep_state = keep_state

    async def get_items(self, limit: int | None = None) -> list[Any]:
        """Return the newest ``limit`` items, oldest first. The default is the settings' limit."""
        if limit is None and self.session_settings is not None:
            limit = self.session_settings.limit
        messages = readable((await self._session.snapshot()).messages)
        return await load_items(self._session, messages, limit, self._max_bytes)

    async def add_items(self, items: Iterable[Any]) -> None:
        """Store the items together, or none of them."""
        is_single = isinstance(items, str | bytes | Mapping) or hasattr(items, "model_dump")
        if is_single or not isinstance(items, Iterable):
            raise FormatError(f"items must be a list, not {type(items).__name__}")
        given = list(items)
        await self._session.update(lambda state: [add_item(state, item) for item in given])

    async def pop_item(self) -> Any:
        """Remove and return the newest item, or return None if there is none."""
        last = await self._session.update(_pop)
        return (await load_items(self._session, last, None, self._max_bytes))[-1] if last else None

    async def clear_session(self) -> None:
        """Reset the session. Its variables, rules and tasks go too, unless ``keep_state`` is set.

        Its metadata and its log stay.
        """
        if self._keep_state:
            await self._session.update(_remove_messages)
        else:
            await self._session.reset()


def _settings_of(given: Any) -> Any:
    if isinstance(given, Mapping):
        try:
            from agents import SessionSettings
        except ImportError as error:
            raise SetupError(NO_SDK) from error
        try:
            return SessionSettings().resolve(dict(given))
        except (TypeError, ValueError) as error:
            raise InvalidValueError(f"session_settings: {error}", "session_settings") from None
    if given is not None and not hasattr(given, "limit"):
        raise InvalidValueError(
            "session_settings: expected agents.SessionSettings(limit=...) or a dict",
            "session_settings",
        )
    return given


def _remove_messages(state: AppState) -> None:
    if state.summary is not None and state.messages:
        # A summary outlives the messages that are removed, but goes with those that are cut off.
        state.rewind(state.messages[0].id, drop=True)
    for message in reversed(state.messages):
        state.remove_message(message.id)


def _pop(state: AppState) -> Sequence[Message]:
    """Remove the newest item, and return the last messages as they were with it."""
    messages = readable(state.messages)
    shown = next((found for found in reversed(messages) if _count_in(found)), None)
    if shown is None:
        return []
    message = state.messages[state.index_of(shown.id)]
    state.remove_message(message.id)
    # A message may be several items. Its usage has been counted once already.
    count = _count_in(shown)
    while count > 1 and message.content and _count_in(message) >= count:
        message = message.replace(content=message.content[:-1], usage=None)
    if count > 1 and _count_in(message):
        state.add_message(message)
    return newest(messages, 1)


def _count_in(message: Message) -> int:
    return len(bare_items([message]))
