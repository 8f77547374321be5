"""What the routes of one app share."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import attrs
from starlette.requests import Request

from statebus import Message, StateBus
from statebus.plugins import Catalog
from statebus.web._dispatch import Dispatcher
from statebus.web._http import Gate, resolved
from statebus.web._index import LogIndexes
from statebus.web._show import Show
from statebus.web._sse import IsAllowed

Where = Mapping[str, Any] | None
ListWhere = Callable[[Request], Where | Awaitable[Where]]
NewMetadata = Callable[[Request, Message], Where | Awaitable[Where]]


@attrs.frozen(kw_only=True)
class Settings:
    bus: StateBus
    gate: Gate
    dispatcher: Dispatcher
    show: Show
    list_where: ListWhere | None
    recover: bool
    heartbeat: float
    send_timeout: float
    max_upload: float | None
    indexes: LogIndexes
    client_tools: bool | frozenset[str]
    client_variables: bool | frozenset[str]
    new_metadata: NewMetadata | None
    catalog: Catalog | None
    reauthorize: bool

    async def where(self, request: Request) -> Where:
        """Return the metadata that a session must have to be listed or found for this request."""
        return await resolved(self.list_where(request)) if self.list_where else None

    def recheck(self, request: Request, session_id: str) -> IsAllowed | None:
        """Return what an open stream asks, to learn whether its client may still read."""
        return partial(self.gate.allows, request, session_id, "read") if self.reauthorize else None
