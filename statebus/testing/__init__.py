"""Help with testing plugins and stores.

The suite for store authors needs pytest, and is in `statebus.testing.contract`.
"""

from statebus.testing._recorder import EventRecorder

__all__ = ["EventRecorder"]
