"""The chunks that turn a client's copy of a reply into the present one.

Only chunks that both version 6 and version 7 of the client take are used. With those a message can
grow, and its calls can move on, but nothing can be taken back.
"""

from collections.abc import Iterator, Sequence

from statebus.web._ai_sdk._messages import merged
from statebus.web._show import Json

_TEXTS = ("text", "reasoning")
#: For each state of a call that has gone past its input, its chunk and the fields that it carries.
_OUTPUTS = {
    "output-available": ("output", "preliminary", "providerExecuted"),
    "output-error": ("errorText", "providerExecuted"),
    "output-denied": (),
}


class NotAContinuationError(Exception):
    """No chunks can turn the client's copy into the present reply."""


def is_same_json(ours: object, theirs: object) -> bool:
    """Compare with a value that has been through JavaScript, which rounds long whole numbers."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(is_same_json(ours[k], theirs[k]) for k in ours)
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(is_same_json, ours, theirs))
    if type(ours) in (int, float) and type(theirs) in (int, float):
        return float(str(ours)) == float(str(theirs))  # Through text, no number overflows.
    return type(ours) is type(theirs) and ours == theirs


class Copy:
    """What a client has of a reply. It may begin with the ``parts`` that the client posted."""

    def __init__(self, parts: Sequence[Json], metadata: Json) -> None:
        self._parts = list(parts)
        self._metadata = metadata
        self._open: set[int] = set()
        self._is_in_step = False

    def update(self, parts: list[Json], metadata: Json) -> list[Json]:
        if len(parts) < len(self._parts) or merged(self._metadata, metadata) != metadata:
            raise NotAContinuationError
        chunks: list[Json] = []
        for index, part in enumerate(parts):
            if index >= len(self._parts):
                chunks += self._add(index, part)
            elif part is not self._parts[index]:
                chunks += self._change(index, self._parts[index], part)
        if metadata != self._metadata:
            chunks.append({"type": "message-metadata", "messageMetadata": metadata})
        self._parts, self._metadata = parts, metadata
        return chunks

    def end_step(self) -> Iterator[Json]:
        if self._is_in_step:
            self._is_in_step = False
            self._open.clear()
            yield {"type": "finish-step"}

    def _add(self, index: int, part: Json) -> Iterator[Json]:
        if part["type"] == "step-start":
            yield from self.end_step()
            self._is_in_step = True
            yield {"type": "start-step"}
        elif part["type"] in _TEXTS:
            self._open.add(index)
            yield {"type": f"{part['type']}-start", "id": part.get("id", str(index))}
            yield from self._grow(index, {"text": "", "state": "streaming"}, part)
        elif part["type"] == "file":
            yield part
        else:
            yield _input(part)
            if part["state"] == "output-denied":  # The client wants an approval on such a call.
                yield _request(part)
            yield from _outcome(part)

    def _change(self, index: int, old: Json, new: Json) -> Iterator[Json]:
        if any(old.get(name) != new.get(name) for name in ("type", "toolCallId", "url")):
            raise NotAContinuationError
        if new["type"] in _TEXTS:
            yield from self._grow(index, old, new)
        elif "toolCallId" in new:
            yield from self._move(index, old, new)

    def _grow(self, index: int, old: Json, new: Json) -> Iterator[Json]:
        had, id = old.get("text"), new.get("id", str(index))
        if (had, old.get("state")) == (new["text"], new["state"]):
            return
        if index not in self._open or not new["text"].startswith(had):
            raise NotAContinuationError
        if more := new["text"].removeprefix(had):
            yield {"type": f"{new['type']}-delta", "id": id, "delta": more}
        if new["state"] == "done":
            self._open.remove(index)
            yield {"type": f"{new['type']}-end", "id": id}

    def _move(self, index: int, old: Json, new: Json) -> Iterator[Json]:
        def differs(*names: str) -> bool:
            return not all(is_same_json(new.get(name), old.get(name)) for name in names)

        has_moved = differs("state", "output", "errorText", "preliminary", "providerExecuted")
        needs_input = differs("input") or (has_moved and new["state"] == "input-available")
        if needs_input:
            # The client looks for this chunk's call only in the last step, and else adds another.
            if any(part.get("type") == "step-start" for part in self._parts[index:]):
                raise NotAContinuationError
            yield _input(new)
        if needs_input or has_moved:
            if new["state"] == "output-denied" and not old.get("approval"):
                yield _request(new)
            yield from _outcome(new)


def _input(part: Json) -> Json:
    fields = {name: part[name] for name in ("toolCallId", "input", "providerExecuted")}
    name = part["type"].removeprefix("tool-")
    return {"type": "tool-input-available", "toolName": name, **fields}


def _request(part: Json) -> Json:
    key = part["toolCallId"]
    return {"type": "tool-approval-request", "toolCallId": key, "approvalId": key}


def _outcome(part: Json) -> Iterator[Json]:
    if (state := part["state"]) == "approval-requested":
        yield _request(part)
    elif state in _OUTPUTS:
        fields = {name: part[name] for name in _OUTPUTS[state] if name in part}
        yield {"type": f"tool-{state}", "toolCallId": part["toolCallId"], **fields}
