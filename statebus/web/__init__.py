"""Sessions over HTTP: an ASGI app, its browser client and an AG-UI endpoint."""

import importlib.util

from statebus.errors import SetupError

if importlib.util.find_spec("starlette") is None:
    raise SetupError("statebus.web needs starlette; install statebus with its `web` extra")

from statebus.web._app import create_app
from statebus.web._events import event_stream
from statebus.web._http import Action
from statebus.web._show import Show

__all__ = ["Action", "Show", "create_app", "event_stream"]
