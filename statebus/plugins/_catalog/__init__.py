"""SQL tables of a store's sessions, messages, tool calls and usage.

Events become rows in `_fold`, rows become statements in `_statements`, and `_writer` stores them
exactly once. `_feeder` fills its gaps from the log, and `_branches` finds what a switch brought
back. `_search` and `_usage` read the tables, and `_sql` hides how the two databases differ.

`Catalog`, `SearchHit` and `UsageTotal` are public. The other names here are for the inspector.
"""

from statebus.plugins._catalog._finder import Finder, finder_of
from statebus.plugins._catalog._plugin import Catalog
from statebus.plugins._catalog._prices import library as load_prices
from statebus.plugins._catalog._search import SearchHit
from statebus.plugins._catalog._spending import Meter
from statebus.plugins._catalog._usage import UsageTotal

__all__ = ["Catalog", "Finder", "Meter", "SearchHit", "UsageTotal", "finder_of", "load_prices"]
