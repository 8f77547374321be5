"""The parts that a framework's adapter is made of.

docs/internals/writing-an-adapter.md shows their use.
"""

import os

from statebus import StateBus, blocking
from statebus._engine.hosting.link import Link, link_to
from statebus._engine.hosting.pending import Pending
from statebus._engine.hosting.run import Run, RunReply
from statebus._state.reporting import abandon_call, find_call, put_message
from statebus.formats._stream import Recorder, record_with
from statebus.integrations.kit._pairing import arrange_for_model
from statebus.integrations.kit._quoting import restore_content, strip_content
from statebus.stores import Store

__all__ = [
    "Link",
    "Pending",
    "Recorder",
    "Run",
    "RunReply",
    "Target",
    "abandon_call",
    "arrange_for_model",
    "connect",
    "find_call",
    "put_message",
    "record_with",
    "restore_content",
    "strip_content",
]

Target = str | os.PathLike[str] | Store | StateBus | blocking.StateBus | Link


def connect(target: Target) -> Link:
    """Return the link to a store or a bus, which all callers in this process share.

    Nothing is opened until it is used.
    """
    if isinstance(target, Link):
        return target
    return link_to(target._inner if isinstance(target, blocking.StateBus) else target)
