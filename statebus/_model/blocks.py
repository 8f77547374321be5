"""The blocks that a message is made of."""

import binascii
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import attrs

from statebus._model.building import builder, setter
from statebus._model.data import Data, checked, reading, value_class
from statebus._model.json import load_json
from statebus._model.tags import tag, untag
from statebus._model.values import (
    EMPTY,
    check_count,
    check_flag,
    check_name,
    clean_text,
    freeze_mapping,
    new_id,
    optional_text,
    wrong_type,
)
from statebus.errors import InvalidValueError

MAX_BLOCKS = 10_000
_MEDIA_TYPE = re.compile(r"[\w!#$&^.+-]+/[\w!#$&^.+-]+(?: *;[ -~]*)?", re.ASCII)


def _extra(value: object, path: str) -> Mapping[str, Any]:
    return freeze_mapping(value, path)


@value_class
class Block(Data):
    """The base of all blocks. ``extra`` carries fields that statebus does not know."""

    type: ClassVar[str]
    extra: Mapping[str, Any] = checked(_extra, default=EMPTY, kw_only=True)

    def to_dict(self) -> dict[str, Any]:
        data = {"type": self.type, **Data.to_dict(self)}
        if not self.extra:
            return data
        extra = data.pop("extra")
        # Unknown fields lie beside the known ones, as they came, unless a name would be misread.
        if self.extra.keys() & _reserved(self.type):
            return data | {"extra": extra}
        return data | {key: tag(value) for key, value in self.extra.items()}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Any:
        """Read a block of any type. One that is not known becomes an `OpaqueBlock`."""
        with reading("block", data):
            name = data["type"]
            reserved = _reserved(name)
            known = {key: data[key] for key in data.keys() & reserved - {"type", "extra"}}
            extra = {key: untag(value) for key, value in data.items() if key not in reserved}
            if isinstance(nested := data.get("extra"), dict):
                extra |= untag(nested)
            elif "extra" in data:
                extra["extra"] = untag(nested)
            if name not in KNOWN:
                return OpaqueBlock(name, extra=extra)
            if "input" in known:
                known["input"] = untag(known["input"])
            if isinstance(known.get("content"), list):
                known["content"] = [Block.from_dict(item) for item in known["content"]]
            return KNOWN[name](**known, extra=extra or EMPTY)


@value_class
class TextBlock(Block):
    type: ClassVar[str] = "text"
    text: str = checked(clean_text)


@value_class
class ThinkingBlock(Block):
    """A model's reasoning. A ``signature`` binds it to the conversation before it.

    It is ``stranded`` if it was imported without the output that a provider demands after it.
    Windows leave such a block out.
    """

    type: ClassVar[str] = "thinking"
    thinking: str = checked(clean_text)
    signature: str | None = checked(optional_text, default=None)
    stranded: bool = checked(check_flag, default=False, kw_only=True)


def _base64(value: object, path: str) -> str | None:
    if isinstance(value, bytes):
        value = binascii.b2a_base64(value, newline=False).decode()
    return optional_text(value, path)


@value_class
class ImageBlock(Block):
    """An image at a ``url``, or inline as ``data`` (base64 text or bytes) with a ``media_type``."""

    type: ClassVar[str] = "image"
    url: str | None = checked(optional_text, default=None)
    data: str | None = checked(_base64, default=None, kw_only=True, repr=False)
    media_type: str | None = checked(optional_text, default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if self.url is None and self.data is None and not self.extra:
            raise InvalidValueError("an ImageBlock needs url= or data=")
        if self.data is not None and self.media_type is None:
            raise InvalidValueError('an ImageBlock with data= needs media_type=, as "image/png"')


def check_file_id(value: object, path: str) -> str:
    name = check_name(value, path, limit=64)
    if not (name.isascii() and name.isalnum()):
        raise InvalidValueError(f"{path}: {name!r} is not the id of an attachment", path)
    return name


def _media_type(value: object, path: str) -> str:
    media_type = check_name(value, path)
    if not _MEDIA_TYPE.fullmatch(media_type):
        raise InvalidValueError(f'{path}: expected one like "image/png", got {value!r:.80}', path)
    return media_type


def _file_name(value: object, path: str) -> str | None:
    return None if value is None else check_name(value, path, limit=1024)


def _loaded(value: object, path: str) -> bytes | None:
    if not isinstance(value, bytes | None):
        raise wrong_type(path, "bytes", value)
    return value


@value_class
class FileBlock(Block):
    """A reference to a file of ``size`` bytes, as ``session.attach`` returns it.

    ``data`` is None until the block is loaded for a model's request. It is never stored.
    """

    type: ClassVar[str] = "file_ref"
    id: str = checked(check_file_id)
    media_type: str = checked(_media_type, kw_only=True)
    name: str | None = checked(_file_name, default=None, kw_only=True)
    size: int = checked(check_count, default=0, kw_only=True)
    data: bytes | None = checked(_loaded, default=None, kw_only=True, repr=False, eq=False)

    def to_dict(self) -> dict[str, Any]:
        return Block.to_dict(self.replace(data=None)) | {"size": self.size}


def _json_object(value: object, path: str) -> Mapping[str, Any]:
    return freeze_mapping(value, path, json_only=True)


def _call_id(value: object, path: str) -> str:
    # Some gateways pack a whole reasoning signature into the id.
    return check_name(value, path, limit=65_536)


@value_class
class ToolUseBlock(Block):
    """A call that the model asks for.

    ``id`` is the provider's and may repeat. ``key`` is unique, and is set on the copy of the call
    that a `Message` holds. ``arguments`` is the text that ``input`` was read from, if it came as
    text, and ``input_error`` says why that text could not be read.
    """

    type: ClassVar[str] = "tool_use"
    name: str = checked(clean_text)
    input: Mapping[str, Any] = checked(_json_object, default=EMPTY)
    id: str = checked(_call_id, factory=lambda: f"call_{new_id()}", kw_only=True)
    key: str = checked(clean_text, default="", kw_only=True, eq=False)
    arguments: str | None = checked(optional_text, default=None, kw_only=True, repr=False)
    input_error: str | None = checked(optional_text, default=None, kw_only=True)

    def with_arguments(self, arguments: str) -> Self:
        """Return this call with its input read from JSON text, which is kept as it came."""
        text = clean_text(arguments, "arguments")
        try:
            parsed = load_json(text) if text.strip() else EMPTY
            if not isinstance(parsed, dict):
                raise wrong_type("arguments", "a JSON object", parsed)
            input, problem = _json_object(parsed, "input"), None
        except InvalidValueError as error:
            input, problem = EMPTY, clean_text(str(error), "input_error")
        call: Self = builder(type(self))(
            self.extra, self.name, input, self.id, self.key, text, problem
        )
        return call

    def to_dict(self) -> dict[str, Any]:
        return Block.to_dict(self) | ({} if self.input else {"input": {}})


def _result_content(value: object, path: str) -> "str | tuple[Block, ...]":
    if isinstance(value, str):
        return clean_text(value, path)
    blocks = as_blocks(value, path)
    if any(isinstance(block, ToolUseBlock | ToolResultBlock) for block in blocks):
        raise InvalidValueError(f"{path}: a tool result cannot hold calls or results", path)
    return blocks


@value_class
class ToolResultBlock(Block):
    """The answer to a call: text, or blocks. ``call_key`` names the call exactly, if given."""

    type: ClassVar[str] = "tool_result"
    tool_use_id: str = checked(_call_id)
    content: str | Sequence[Block] = checked(_result_content, default="")
    is_error: bool = checked(check_flag, default=False, kw_only=True)
    error_type: str | None = checked(optional_text, default=None, kw_only=True)
    call_key: str | None = checked(optional_text, default=None, kw_only=True, eq=False)

    @property
    def text(self) -> str:
        """The text of the result, whichever form ``content`` has."""
        return self.content if isinstance(self.content, str) else text_of(self.content)

    def to_dict(self) -> dict[str, Any]:
        if isinstance(self.content, str):
            return Block.to_dict(self) | {"content": self.content}
        content = [block.to_dict() for block in self.content]
        return Block.to_dict(self.replace(content="")) | {"content": content}


def _unknown_type(value: object, path: str) -> str:
    if check_name(value, path) in KNOWN:
        raise InvalidValueError(f"{path}: {value!r} has a class of its own; use that", path)
    return str(value)


@value_class
class OpaqueBlock(Block):
    """A block of a type that statebus does not know. All its fields are in ``extra``."""

    type: str = checked(_unknown_type)  # type: ignore[misc]


KNOWN: dict[str, Any] = {
    cls.type: cls
    for cls in (TextBlock, ThinkingBlock, ImageBlock, FileBlock, ToolUseBlock, ToolResultBlock)
}
_RESERVED = {name: {"type", *attrs.fields_dict(cls)} for name, cls in KNOWN.items()}
_CLASSES = {*KNOWN.values(), OpaqueBlock}


def _reserved(block_type: str) -> set[str]:
    return _RESERVED.get(block_type) or {"type", "extra"}


def plain_text(text: str) -> TextBlock:
    """Build a block from text that is known to be clean."""
    block: TextBlock = builder(TextBlock)(EMPTY, text)
    return block


def with_key(call: ToolUseBlock, key: str) -> ToolUseBlock:
    """``call.replace(key=key)``, without checking and copying its input again."""
    keyed: ToolUseBlock = setter(ToolUseBlock, "key")(call, key)
    return keyed


def as_blocks(content: object, path: str = "content") -> tuple[Block, ...]:
    """Accept text, one block, or a list of blocks and strings."""
    if isinstance(content, str):
        return (plain_text(clean_text(content, path)),)
    items = (content,) if isinstance(content, Block) else content
    if not isinstance(items, (list, tuple)):
        raise wrong_type(path, "a string or a list of blocks", content)
    if len(items) > MAX_BLOCKS:
        raise InvalidValueError(f"{path}: more than the limit of {MAX_BLOCKS:,} blocks", path)
    for index, item in enumerate(items):
        if type(item) not in _CLASSES and not isinstance(item, str):
            raise wrong_type(f"{path}[{index}]", "a block (Block.from_dict reads a dict)", item)
    return tuple([TextBlock(item) if isinstance(item, str) else item for item in items])


def text_of(blocks: Iterable[Block]) -> str:
    return "".join([block.text for block in blocks if type(block) is TextBlock])


def files_among(blocks: Iterable[Block]) -> list[FileBlock]:
    """Return the file blocks, those inside tool results too."""
    found: list[FileBlock] = []
    for block in blocks:
        if type(block) is FileBlock:
            found.append(block)
        elif type(block) is ToolResultBlock and not isinstance(block.content, str):
            found += files_among(block.content)
    return found


def blank_call(call: ToolUseBlock) -> ToolUseBlock:
    """Return what is left of a call once it is erased."""
    return ToolUseBlock(call.name, id=call.id, key=call.key)
