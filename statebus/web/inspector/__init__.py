"""The page behind ``statebus serve`` and ``statebus demo``. Those commands are its public face."""

from statebus.web.inspector._app import Chat
from statebus.web.inspector._server import serve

__all__ = ["Chat", "serve"]
