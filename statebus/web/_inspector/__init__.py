"""The page behind ``statebus serve`` and ``statebus demo``. Those commands are its public face."""

from statebus.web._inspector._app import Chat
from statebus.web._inspector._server import serve

__all__ = ["Chat", "serve"]
