"""Which call each fragment of a stream belongs to.

OpenAI numbers its calls. Other servers give them all one index or none, repeat or omit ids, and
repeat the name in every fragment. So a fragment starts a new call whenever it cannot continue one.
"""

from collections.abc import Mapping
from typing import Any

from statebus import ToolUseBlock
from statebus.formats._wire import Json, as_object, other_fields, string
from statebus.formats.openai_chat._merging import merged
from statebus.formats.openai_chat._read import legacy_call, tool_call
from statebus.values import dump_json

#: The index given to the one call of the older ``function_call`` field.
LEGACY = "function_call"


class Fragment:
    def __init__(self, data: Mapping[str, Any]) -> None:
        self.index = data.get("index")
        self.id = string(data, "id") if data.get("id") else ""
        self.custom, self.has_type = bool(data.get("custom")), bool(data.get("type"))
        kind, key = ("custom", "input") if self.custom else ("function", "arguments")
        inner = other_fields(as_object(data.get(kind) or {}, repr(kind)), ())
        if isinstance(inner.get(key), dict):
            inner[key] = dump_json(inner[key])
        self.name = string(inner, "name") if inner.get("name") else ""
        self.piece = string(inner, key) if inner.get(key) is not None else ""
        self.fields = other_fields(data, ("index", "id", "type", "function", "custom"))
        self.inner = other_fields(inner, ("name", key))


class Call:
    """A call that is arriving in fragments."""

    def __init__(self, first: Fragment) -> None:
        self.index, self.custom = first.index, first.custom
        self.given_id, self.id = first.id, first.id or ToolUseBlock("").id
        self.name = ""
        self.fragments: list[Fragment] = []
        self.has_text = False

    @property
    def text(self) -> str:
        return "".join(fragment.piece for fragment in self.fragments)

    def add(self, fragment: Fragment) -> None:
        if fragment.id and not self.given_id:
            self.given_id = self.id = fragment.id
        if fragment.name != self.name:
            self.name += fragment.name
        self.has_text |= bool(fragment.piece.strip())
        self.fragments.append(fragment)

    def is_complete(self) -> bool:
        """Tell whether the arguments are a whole JSON object, to which nothing can be added."""
        last = next((f.piece for f in reversed(self.fragments) if f.piece.strip()), "")
        if self.custom or not last.rstrip().endswith("}"):
            return False
        return ToolUseBlock("").with_arguments(self.text).input_error is None

    def is_repeated_by(self, fragment: Fragment) -> bool:
        same_call = fragment.id == self.id and fragment.name == self.name
        return same_call and self.is_complete() and fragment.piece == self.text

    def is_followed_by(self, fragment: Fragment) -> bool:
        """Tell whether a fragment with this call's index starts another call."""
        if fragment.id and self.given_id and fragment.id != self.given_id:
            # Some servers give each fragment a new id, so an id alone proves nothing.
            return bool(fragment.name and self.name) or (
                bool(fragment.piece.strip()) and self.is_complete()
            )
        if fragment.name and self.name and fragment.name != self.name:
            # A name can come in pieces too, but only before the arguments.
            return self.has_text or (fragment.has_type and not self.given_id)
        last = self.fragments[-1]
        announced = fragment.name or (last.name and not last.piece and self.has_text)
        return bool(announced) and fragment.piece.lstrip().startswith("{") and self.is_complete()

    def block(self) -> ToolUseBlock:
        kind, key = ("custom", "input") if self.custom else ("function", "arguments")
        inner: Json = {"name": self.name, key: self.text} | merged(
            [f.inner for f in self.fragments]
        )
        if self.index == LEGACY:
            return legacy_call(inner, self.id)
        fields = merged([fragment.fields for fragment in self.fragments])
        return tool_call({"id": self.id, "type": kind, kind: inner} | fields, set())


def call_for(calls: list[Call], fragment: Fragment) -> Call | None:
    """Return the call that a fragment adds to, after adding it to ``calls`` if it is new.

    Return None for a fragment that only repeats a whole call.
    """
    same_index = [call for call in calls if fragment.index in (call.index, None)]
    same_id = [call for call in same_index if call.id == fragment.id]
    call = next(reversed(same_id or same_index), None)
    if call is not None and call.is_repeated_by(fragment):
        return None
    if call is None or call.is_followed_by(fragment):
        if call is not None and not fragment.name:
            # Its name came in a fragment of its own, which looked like a repeat.
            last = call.fragments[-1]
            fragment.name = "" if last.piece else last.name
        calls.append(call := Call(fragment))
    return call
