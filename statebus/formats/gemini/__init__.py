"""Google's Gemini API (``generateContent``), on AI Studio and on Vertex AI."""

from statebus.formats.gemini._read import from_request
from statebus.formats.gemini._record import record
from statebus.formats.gemini._write import to_request

__all__ = ["from_request", "record", "to_request"]
