"""The records in which a thread is kept.

A message's content is in one `Body`, which quotes the transcript where it can. Everything else
names messages by `Ref`, and long lists of them by a `Delta` on an earlier list. So erasing a
message deletes its bodies and leaves the checkpoints whole.

    lg/thread                        the thread's id; written again whenever records are pruned
    lg/c/<namespace>/<id>            a `Saved` checkpoint
    lg/h/<namespace>/<id>            a deleted one that a DeltaChannel still reads through
    lg/w/<namespace>/<id>/<random>   the `Writes` of one task
    lg/m/<family>/<random>           a `Body`; a family has the versions of one message
    lg/l/<random>                    a `Delta`
    lg/v/<random>                    a `Value` that is large, or that an erasure must delete
    lg/i/<interrupt>                 the ids of the calls that an interrupt asks about
"""

import hashlib
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import ormsgpack

THREAD, CHECKPOINT, HIDDEN, WRITES = "lg/thread", "lg/c/", "lg/h/", "lg/w/"
BODY, LIST, VALUE, ASKED = "lg/m/", "lg/l/", "lg/v/", "lg/i/"
#: The channel that the transcript shows.
MESSAGES = "messages"
#: A body's message has never been in the transcript, was until an edit, or is there now.
UNSHOWN, EDITED, SHOWN = range(3)

#: What a serde makes of a value.
Typed = tuple[str, bytes]


class Ref(NamedTuple):
    """Names a body, with enough to rebuild the message from the transcript once that is erased."""

    key: str
    id: str | None
    #: The message's id in the transcript, if that is another.
    alias: str | None
    role: str
    is_plain: bool

    @property
    def view(self) -> str:
        return self.alias or self.id or self.key


class Body(NamedTuple):
    """``form`` says how to make the message of data with quotes. Without one, the data is whole."""

    ref: Ref
    data: Typed
    form: str | None
    stage: int
    about: list[str] | None


class Delta(NamedTuple):
    """The list ``base[start:stop] + added``."""

    base: str | None
    start: int
    stop: int
    added: Sequence[Ref]


class Hole(NamedTuple):
    """A place in a value where a message goes, or a list of them, which may be named by its key."""

    path: list[int]
    refs: Sequence[Ref] | str
    is_list: bool


class Value(NamedTuple):
    data: Typed | None
    holes: list[Hole]


class Saved(NamedTuple):
    """``values`` has each channel's version, and its value or the key of that.

    ``tip`` is the last message of the transcript that the checkpoint has. ``missed`` has the
    ids of the users' messages before that which came from elsewhere, and which the graph lacks.
    ``tip_time`` is the tip's timestamp, which tells apart branches that use the same id.
    """

    namespace: str
    id: str
    parent: str | None
    tip: str | None
    checkpoint: Typed
    metadata: Typed
    values: dict[str, tuple[Any, Value | str]]
    missed: Sequence[str] = ()
    tip_time: float | None = None


class Writes(NamedTuple):
    task_id: str
    task_path: str
    items: list[tuple[int, str, Value | str]]


def digest(text: str, size: int = 8) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[: 2 * size]


def new_key(prefix: str) -> str:
    return prefix + secrets.token_urlsafe(6)


def place_of(namespace: str, checkpoint_id: str = "") -> str:
    """Return what follows the kind in a checkpoint's key, or with no id, in all of a namespace."""
    return f"{namespace and digest(namespace)}/{checkpoint_id}"


def folder_of(key: str) -> str:
    """Return what a key shares with those of its namespace, its checkpoint or its family."""
    is_checkpoint = key.startswith((CHECKPOINT, HIDDEN))
    return key[: (key.index("/", len(CHECKPOINT)) if is_checkpoint else key.rindex("/")) + 1]


def pack(record: object) -> bytes:
    return ormsgpack.packb(record, default=list)


def unpack(key: str, data: bytes) -> Any:
    fields = ormsgpack.unpackb(data)
    kind = key[: len(BODY)]
    if kind == BODY:
        return Body(Ref(*fields[0]), tuple(fields[1]), *fields[2:])
    if kind == LIST:
        return Delta(fields[0], fields[1], fields[2], _refs(fields[3]))
    if kind == VALUE:
        return _value(fields)
    if kind == WRITES:
        return Writes(fields[0], fields[1], [(n, name, _value(v)) for n, name, v in fields[2]])
    if kind in (CHECKPOINT, HIDDEN):
        namespace, id, parent, tip, checkpoint, metadata, values, *rest = fields
        values = {name: (version, _value(value)) for name, (version, value) in values.items()}
        return Saved(namespace, id, parent, tip, tuple(checkpoint), tuple(metadata), values, *rest)
    return fields


def _value(fields: Any) -> Value | str:
    if isinstance(fields, str):
        return fields
    holes = [Hole(path, _refs(refs), is_list) for path, refs, is_list in fields[1]]
    return Value(fields[0] and tuple(fields[0]), holes)


def _refs(fields: Any) -> Any:
    return fields if isinstance(fields, str) else [Ref(*ref) for ref in fields]
