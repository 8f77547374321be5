"""Paths that carry a session's id, which may be any text."""

import re
from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route


def route(path: str, endpoint: Callable[[Request], Awaitable[Response]], *methods: str) -> Route:
    """Return a route whose parameters may span lines, and which takes only these methods.

    Starlette's own takes HEAD along with GET. A stream would never end its answer to that.
    """
    made = Route(path, endpoint, methods=list(methods))
    made.methods = set(methods)
    made.path_regex = re.compile(made.path_regex.pattern, re.DOTALL)
    return made


def session_id_of(request: Request, in_path: str) -> str:
    """An id that a path cannot carry, such as "..", comes as "-" with ``?id=``."""
    return request.query_params.get("id", in_path) if in_path == "-" else in_path
