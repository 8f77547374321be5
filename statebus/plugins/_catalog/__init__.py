"""SQL tables of a store's sessions, messages, tool calls and usage.

Events become rows in `_fold`, rows become statements in `_statements`, and `_writer` stores them
exactly once. `_feeder` fills its gaps from the log, and `_branches` finds what a switch brought
back. `_search` and `_usage` read the tables, and
`_sql` hides how the two databases differ.
"""

from statebus.plugins._catalog._plugin import Catalog
from statebus.plugins._catalog._search import SearchHit
from statebus.plugins._catalog._usage import UsageTotal

__all__ = ["Catalog", "SearchHit", "UsageTotal"]
