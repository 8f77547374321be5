"""Messages: identified at creation, and frozen."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Literal, Self, TypedDict, Unpack, final

import attrs

from statebus._model.blocks import (
    Block,
    FileBlock,
    TextBlock,
    ToolResultBlock,
    ToolUseBlock,
    as_blocks,
    files_among,
    plain_text,
    text_of,
    with_key,
)
from statebus._model.building import unfrozen
from statebus._model.data import Data, checked, value_class
from statebus._model.results import result_content
from statebus._model.texts import with_text
from statebus._model.usage import Usage
from statebus._model.values import (
    EMPTY,
    check_choice,
    check_flag,
    check_function,
    check_name,
    clean_text,
    freeze_mapping,
    new_id,
    optional_text,
    wrong_type,
)
from statebus.errors import InvalidValueError

Role = Literal["user", "assistant", "system"]
Content = str | Block | Sequence[Block | str]
ROLES = ("user", "assistant", "system")
_KINDS = ("user", "model", "tool", "summary", "system")
_set = object.__setattr__
#: The ``extra`` of an erased message.
ERASED = {"statebus": {"erased": True}}


@value_class
class Source(Data):
    """Where a message came from. ``kind`` is user, model, tool, summary or system."""

    kind: str = checked(lambda value, path: check_choice(value, path, _KINDS))
    provider: str | None = checked(optional_text, default=None, kw_only=True)
    model: str | None = checked(optional_text, default=None, kw_only=True)
    call_id: str | None = checked(optional_text, default=None, kw_only=True)


USUAL_SOURCE = {"user": Source("user"), "assistant": Source("model"), "system": Source("system")}
USUAL: dict[str, tuple[Any, Source]] = {
    role: (role, source) for role, source in USUAL_SOURCE.items()
}


class Options(TypedDict, total=False):
    id: str | None
    source: Source | None
    timestamp: datetime | None
    metadata: Mapping[str, Any] | None
    usage: Usage | None
    stop_reason: str | None
    interrupted: bool
    extra: Mapping[str, Any] | None


@final
@attrs.frozen(init=False, eq=False, repr=False, weakref_slot=False)
class Message(Data):
    """One message of a conversation.

    ``metadata`` is the app's own. ``extra`` holds what a provider format needs to give the message
    back as it came. ``interrupted`` marks a reply that was cut short.
    """

    role: Role
    content: tuple[Block, ...]
    id: str
    source: Source
    timestamp: datetime
    metadata: Mapping[str, Any] = EMPTY
    usage: Usage | None = None
    stop_reason: str | None = None
    interrupted: bool = False
    extra: Mapping[str, Any] = EMPTY

    def __init__(
        self,
        role: Role,
        content: Content,
        *,
        id: str | None = None,
        source: Source | None = None,
        timestamp: datetime | None = None,
        metadata: Mapping[str, Any] | None = None,
        usage: Usage | None = None,
        stop_reason: str | None = None,
        interrupted: bool = False,
        extra: Mapping[str, Any] | None = None,
    ) -> None:
        if type(role) is not str or role not in USUAL:
            role = check_choice(role, "role", ROLES)
        id = new_id() if id is None else check_name(id, "id")
        role, usual = USUAL[role]
        blocks: tuple[Block, ...]
        if type(content) is str:
            blocks = (plain_text(clean_text(content, "content")),)
        else:
            blocks = _with_keys(_fit_for(role, as_blocks(content)), id)
            usual = _usual_source(role, blocks)
        if source is not None and type(source) is not Source:
            raise wrong_type("source", "a Source", source)
        _set(self, "__class__", _UnfrozenMessage)
        new: Any = self
        new.role, new.content, new.id = role, blocks, id
        new.source = source or usual
        new.timestamp = datetime.now(UTC) if timestamp is None else in_utc(timestamp)
        new.metadata = EMPTY if metadata is None else freeze_mapping(metadata, "metadata")
        new.usage = None if usage is None else Usage.from_provider(usage)
        new.stop_reason = None if stop_reason is None else clean_text(stop_reason, "stop_reason")
        new.interrupted = interrupted is not False and check_flag(interrupted, "interrupted")
        new.extra = EMPTY if extra is None else freeze_mapping(extra, "extra")
        new.__class__ = Message

    @classmethod
    def user(cls, content: Content, **options: Unpack[Options]) -> Self:
        return cls("user", content, **options)

    @classmethod
    def assistant(cls, content: Content, **options: Unpack[Options]) -> Self:
        return cls("assistant", content, **options)

    @classmethod
    def system(cls, content: Content, **options: Unpack[Options]) -> Self:
        return cls("system", content, **options)

    @classmethod
    def tool_result(
        cls,
        call: str | ToolUseBlock,
        content: object,
        is_error: bool = False,
        *,
        error_type: str | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """Answer a call, or a call's id. Content that is not text or blocks is stored as JSON."""
        call_id, key = (call.id, call.key) if isinstance(call, ToolUseBlock) else (call, "")
        result = ToolResultBlock(
            call_id,
            result_content(content),
            is_error=is_error,
            error_type=error_type,
            call_key=key or None,
        )
        return cls("user", result, **options)

    @property
    def text(self) -> str:
        """The text blocks, joined."""
        content = self.content
        if len(content) == 1 and type(content[0]) is TextBlock:
            return content[0].text
        return text_of(content)

    @property
    def tool_calls(self) -> list[ToolUseBlock]:
        return [block for block in self.content if type(block) is ToolUseBlock]

    @property
    def tool_results(self) -> list[ToolResultBlock]:
        return [block for block in self.content if type(block) is ToolResultBlock]

    @property
    def attachments(self) -> list[FileBlock]:
        """The files that it refers to, in its tool results too."""
        return files_among(self.content)

    @property
    def erased(self) -> bool:
        """Whether ``session.erase`` has emptied it. Its calls and results keep only their ids."""
        return self.extra is not EMPTY and self.extra == ERASED

    def map_text(self, change: Callable[[str], str]) -> Self:
        """Return a copy in which each piece of text has gone through ``change``, as for redaction.

        That is text blocks, tool results, the strings in tool inputs, and unsigned thinking. Files,
        signed thinking, opaque blocks, ``metadata`` and ``extra`` stay as they are.
        """
        content = with_text(self.content, check_function(change, "change", "of a string"))
        return self if content == self.content else self.replace(content=content)

    def __repr__(self) -> str:
        kinds = ", ".join(block.type for block in self.content)
        return f"<Message {self.id} {self.role} [{kinds}] {self.text[:60]!r}>"


_UnfrozenMessage = unfrozen(Message)


def in_utc(timestamp: object, path: str = "timestamp") -> datetime:
    if not isinstance(timestamp, datetime) or timestamp.utcoffset() is None:
        raise InvalidValueError(f"{path}: expected a datetime with a zone", path)
    try:
        moment = timestamp.astimezone(UTC)
    except OverflowError:
        raise InvalidValueError(f"{path}: out of range in UTC", path) from None
    return moment if type(moment) is datetime else datetime.combine(moment, moment.timetz())


def _usual_source(role: str, blocks: tuple[Block, ...]) -> Source:
    if blocks and type(blocks[0]) is ToolResultBlock:
        results = [block for block in blocks if type(block) is ToolResultBlock]
        if len(results) == len(blocks):
            return Source("tool", call_id=results[0].tool_use_id if len(blocks) == 1 else None)
    return USUAL_SOURCE[role]


def _fit_for(role: str, blocks: tuple[Block, ...]) -> tuple[Block, ...]:
    for index, block in enumerate(blocks):
        needs = _ROLE_OF.get(type(block), role)
        if needs != role:
            path = f"content[{index}]"
            raise InvalidValueError(f"{path}: a {block.type} block needs role {needs!r}", path)
    return blocks


_ROLE_OF: dict[type, str] = {ToolUseBlock: "assistant", ToolResultBlock: "user"}


def _with_keys(blocks: tuple[Block, ...], message_id: str) -> tuple[Block, ...]:
    """Key each call by its message, its number and its content. One keyed here before stays so.

    The content counts because an app may regenerate a message under the same id, and an old
    approval must not then fit a new call.
    """
    calls = {index: block for index, block in enumerate(blocks) if type(block) is ToolUseBlock}
    if not calls:
        return blocks
    kept = {
        call.key: index
        for index, call in reversed(calls.items())
        if call.key.rpartition(":")[0] == message_id
    }
    keyed = list(blocks)
    for number, (index, call) in enumerate(calls.items()):
        if kept.get(call.key) != index:
            digest = zlib.crc32(repr((call.id, call.name, call.input)).encode())
            key = f"{message_id}:{number}-{digest:08x}"
            while key in kept:
                key += "+"
            keyed[index] = with_key(call, key)
    return tuple(keyed)
