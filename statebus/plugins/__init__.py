"""The built-in plugins. `statebus.plugins.otel` holds one more, which needs an extra."""

from statebus.plugins._compact import AutoCompact
from statebus.plugins._logger import EventLogger
from statebus.plugins._sink import JsonlSink
from statebus.plugins._tokens import TokenCounter, TokenTotals

__all__ = ["AutoCompact", "EventLogger", "JsonlSink", "TokenCounter", "TokenTotals"]
