"""What a page has been shown, written where the page will post it back.

The protocol has no versions, but a client keeps the metadata of its messages. So each of the
user's messages in a snapshot carries a mark, from which any process can tell what the page missed.
"""

import hashlib
import json
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, Self

from statebus import ImmutableState
from statebus.errors import InvalidValueError
from statebus.values import to_json_data
from statebus.web._cuts import is_busy, is_users
from statebus.web._http import optional, required
from statebus.web._settings import Settings
from statebus.web._show import Json, allows

_FIELD = "statebus"


class Mark(NamedTuple):
    """The id of the user's newest message, and a digest of each variable that a page may set."""

    last_seen: str | None
    variables: Json

    @classmethod
    def of(cls, app: Settings, state: ImmutableState) -> Self:
        # A queued message counts only if it is next, since others may yet get ahead of the rest.
        messages = chain(() if is_busy(state) else state.inbox[:1], reversed(state.messages))
        newest = next((message.id for message in messages if is_users(message, app.show)), None)
        digests = {
            key: digest(to_json_data(value))
            for key, value in state.variables.items()
            if allows(app.client_variables, key) and allows(app.show.variables, key)
        }
        return cls(newest, digests)

    @classmethod
    def read(cls, history: Sequence[Json]) -> Self | None:
        for item in reversed(history):
            metadata = item.get("metadata")
            if isinstance(metadata, dict) and (mark := optional(metadata, _FIELD, dict)):
                return cls(optional(mark, "lastSeen", str), required(mark, "variables", dict))
        return None

    def as_metadata(self) -> Json:
        return {_FIELD: {"lastSeen": self.last_seen, "variables": self.variables}}


def digest(data: object) -> str:
    """JavaScript reorders keys and has one kind of number, and this is the same after that."""
    try:
        rounded = json.loads(json.dumps(data), parse_int=_number, parse_float=_number)
        text = json.dumps(rounded, sort_keys=True)
    except RecursionError:
        raise InvalidValueError("state: a value is nested too deeply", "state") from None
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _number(text: str) -> float:
    return float(text) or 0.0  # It writes -0 as 0, too.
