"""The same sessions for threaded code and GUI toolkits, with no ``await``.

A `StateBus` here runs the async one on a thread of its own. Any other thread may call it.
"""

from statebus.blocking._bridge import Cancelled
from statebus.blocking._bus import StateBus, Subscriber
from statebus.blocking._delivery import Subscription
from statebus.blocking._runs import RunningTool, Worker, current_tool
from statebus.blocking._session import Reply, Session, Turn
from statebus.blocking._stream import Stream

__all__ = [
    "Cancelled",
    "Reply",
    "RunningTool",
    "Session",
    "StateBus",
    "Stream",
    "Subscriber",
    "Subscription",
    "Turn",
    "Worker",
    "current_tool",
]
