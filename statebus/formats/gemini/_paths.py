"""The JSON paths (RFC 9535) with which Vertex AI addresses the pieces of a call's arguments."""

import json
import re

from statebus.errors import FormatError

_STEP = re.compile(
    r"""\.(?P<name>[^.\[]+)
    | \[(?P<index>\d+)\]
    | \[(?P<quoted> '(?:\\.|[^'\\])*+' | "(?:\\.|[^"\\])*+" )\]""",
    re.VERBOSE,
)
#: A quoted name has JSON's escapes, but for these two.
_AS_JSON = {"\\'": "'", '"': '\\"'}


def steps_of(path: str) -> list[str | int]:
    """Return the keys and indexes in a path such as ``$.legs[0]['first name']``."""
    steps: list[str | int] = []
    end = 1 if path.startswith("$") else 0
    while step := _STEP.match(path, end):
        steps.append(int(step["index"]) if step["index"] else step["name"] or _name(step["quoted"]))
        end = step.end()
    if not steps or end < len(path):
        raise FormatError(f"the path {path!r:.60} names no argument")
    return steps


def _name(quoted: str) -> str:
    text = re.sub(r'\\.|"', lambda found: _AS_JSON.get(found[0], found[0]), quoted[1:-1])
    return str(json.loads(f'"{text}"', strict=False))
