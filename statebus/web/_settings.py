"""What the routes of one app share."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import attrs
from starlette.requests import Request

from statebus import StateBus
from statebus.web._http import Gate
from statebus.web._inbox import Inbox
from statebus.web._show import Show

Where = Mapping[str, Any] | None
ListWhere = Callable[[Request], Where | Awaitable[Where]]


@attrs.frozen
class Settings:
    bus: StateBus
    gate: Gate
    inbox: Inbox
    show: Show
    list_where: ListWhere | None
    heartbeat: float
    send_timeout: float
