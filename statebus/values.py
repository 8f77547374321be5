"""Exact JSON and frozen values, for code that builds on statebus."""

from statebus._model.json import dump_json, load_json
from statebus._model.tags import tag as _tag
from statebus._model.values import freeze, thaw

__all__ = ["dump_json", "freeze", "load_json", "thaw", "to_json_data"]


def to_json_data(value: object) -> object:
    """Return a value as events show it in ``to_dict()``: ``{"$date": "2026-01-31"}`` and so on."""
    return _tag(freeze(value))
