"""The files that no other code in this process may open, because closing one drops its locks.

A SQLite store lists its files here on a system where it cannot protect those locks itself.
"""

import os
from contextlib import suppress

#: The paths, by the object that relies on their locks.
FRAGILE: dict[object, tuple[str, ...]] = {}


def is_fragile(status: os.stat_result) -> bool:
    """Say whether this is one of them, by whatever name or link it was found."""
    for paths in list(FRAGILE.values()):
        for path in paths:
            with suppress(OSError):
                if os.path.samestat(os.stat(path), status):
                    return True
    return False
