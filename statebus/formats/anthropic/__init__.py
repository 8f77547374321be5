"""Anthropic's Messages API."""

from statebus.formats.anthropic._read import from_request
from statebus.formats.anthropic._record import record
from statebus.formats.anthropic._write import to_request

__all__ = ["from_request", "record", "to_request"]
