"""OpenAI's Responses API."""

from statebus.formats.openai_responses._items import from_item, to_items, with_marks
from statebus.formats.openai_responses._read import from_request
from statebus.formats.openai_responses._record import record
from statebus.formats.openai_responses._write import to_request

__all__ = ["from_item", "from_request", "record", "to_items", "to_request", "with_marks"]
