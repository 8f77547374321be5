"""The built-in plugins. `statebus.plugins.otel` holds one more, which needs an extra."""

from statebus._engine.runs.worker import Worker
from statebus.plugins._catalog import Catalog, SearchHit, UsageTotal
from statebus.plugins._compact import AutoCompact
from statebus.plugins._logger import EventLogger
from statebus.plugins._sink import JsonlSink
from statebus.plugins._tokens import TokenCounter, TokenTotals

__all__ = [
    "AutoCompact",
    "Catalog",
    "EventLogger",
    "JsonlSink",
    "SearchHit",
    "TokenCounter",
    "TokenTotals",
    "UsageTotal",
    "Worker",
]
