"""Read conversations from files, in whichever format they are, and import them as sessions."""

from statebus.formats.files._importing import ImportReport, import_file
from statebus.formats.files._reading import read_file
from statebus.formats.files._types import Conversation, Problem

__all__ = ["Conversation", "ImportReport", "Problem", "import_file", "read_file"]
