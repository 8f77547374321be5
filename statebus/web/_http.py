"""Reading requests, deciding who may make them, and answering with JSON."""

import inspect
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message

from statebus import errors
from statebus.errors import InvalidValueError
from statebus.values import dump_json, load_json
from statebus.web._show import Json, Show

T = TypeVar("T")
Action = Literal[
    "list",
    "read",
    "send",
    "upload",
    "withdraw",
    "approve",
    "edit_input",
    "deny",
    "resume",
    "cancel",
    "branch",
    "result",
    "set_variable",
]
# The id is None for "list" alone. It is typed Any so that a function may declare it either way.
Authorize = Callable[[Request, Any, Action], bool | Awaitable[bool]]

PRIVATE = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
_STATUSES = (
    (errors.InvalidValueError, 400),
    (errors.RefusedError, 422),
    ((errors.NotFoundError, errors.SessionDeleted), 404),
    ((errors.ToolStateError, errors.SessionBusyError, errors.TurnLostError), 409),
    ((errors.DuplicateMessageError, errors.DuplicateTurnError, errors.ConflictError), 409),
)
_FEW_VALUES = 2**20
_KINDS = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}
logger = logging.getLogger("statebus")


def json_response(
    data: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(dump_json(data), status, {**PRIVATE, **(headers or {})}, "application/json")


def error_response(error: Exception | None) -> Response:
    """Answer with ``{"error": text}``. With no error, the server is stopping."""
    if isinstance(error, HTTPException):
        return json_response({"error": error.detail}, error.status_code, error.headers)
    for kinds, status in _STATUSES:
        if isinstance(error, kinds):
            return json_response({"error": str(error)}, status)
    if error is not None:
        # Its text can name files and hosts, so it goes to the log alone.
        logger.error("a request failed: %s", error)
    if isinstance(error, errors.CorruptLogError | errors.NewerFormatError):
        return json_response({"error": "the session cannot be read; see the server's log"}, 500)
    if isinstance(error, errors.SetupError):
        return json_response({"error": "the server is not set up for this; see its log"}, 500)
    return json_response({"error": "the server cannot do this now; try again"}, 503)


async def resolved(result: T | Awaitable[T]) -> T:
    return await result if inspect.isawaitable(result) else result


async def says_yes(ask: Callable[..., object], *args: object) -> bool:
    answer = await resolved(ask(*args))
    # These are true to Python, but whoever returns one means to refuse.
    return bool(answer) and not isinstance(answer, Response | Exception)


def check_function(value: T, name: str) -> T:
    if value is not None and not callable(value):
        raise InvalidValueError(f"{name}: expected a function, got {value!r:.80}", name)
    return value


def check_show(show: Show | None) -> Show:
    if show is not None and not isinstance(show, Show):
        raise InvalidValueError(f"show: expected a statebus.web.Show, got {show!r:.80}", "show")
    return show or Show()


def check_flag(value: bool, name: str) -> bool:
    if not isinstance(value, bool):
        raise InvalidValueError(f"{name}: expected True or False, got {value!r:.80}", name)
    return value


def check_positive(value: float, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e12:
        raise InvalidValueError(f"{name}: expected a number above zero, got {value!r:.80}", name)
    return value


class Gate:
    """The checks that stand before every route."""

    def __init__(
        self, authorize: Authorize, origins: Iterable[str], max_body: int, max_history: int = 1
    ) -> None:
        if not callable(authorize):
            raise InvalidValueError(
                "authorize: expected a function of (request, session_id, action)", "authorize"
            )
        if isinstance(origins, str):
            raise InvalidValueError('origins: expected a list, as ["https://app.example"]')
        self._authorize = authorize
        self._origins = {origin.rstrip("/").lower() for origin in origins}
        self.max_body = check_positive(max_body, "max_body")
        self._max_history = max(check_positive(max_history, "max_history"), max_body)
        # A history is parsed before its sender is authorised, and an empty object takes thirty
        # times its size in memory. So a long body must be mostly text.
        self._max_values = int(max(self._max_history // 16, max_body, _FEW_VALUES))

    async def allows(self, request: Request, session_id: str | None, action: Action) -> bool:
        return await says_yes(self._authorize, request, session_id, action)

    async def require(self, request: Request, session_id: str | None, action: Action) -> None:
        if not await self.allows(request, session_id, action):
            raise HTTPException(403, "not allowed")

    async def read_post(self, request: Request, history: str | None = None) -> tuple[Request, Json]:
        """Return a JSON body, and a request from which the app's functions can read it again.

        ``history`` names a field that holds the whole conversation, and so has a limit of its own.
        """
        self.check_origin(request)
        limit = self.max_body if history is None else self._max_history
        raw = b"".join([piece async for piece in body_of(request, limit)])
        if raw and media_type_of(request) != "application/json":
            raise HTTPException(415, "send the body as application/json")
        if len(raw) > self.max_body and sum(map(raw.count, b",[{")) > self._max_values:
            raise HTTPException(413, f"the body has over {self._max_values:,} commas and brackets")
        body = load_json(raw) if raw else {}
        if not isinstance(body, dict):
            raise InvalidValueError("the body must be a JSON object")
        if len(raw) > self.max_body < len(dump_json(body | {history: None}).encode()):
            raise HTTPException(
                413, f"the body is over {self.max_body:,} bytes without its {history}"
            )

        async def again() -> Message:
            return {"type": "http.request", "body": raw or b"{}"}

        return Request(request.scope, again), body

    @property
    def has_other_origins(self) -> bool:
        return bool(self._origins)

    def check_origin(self, request: Request) -> None:
        if not self._is_from_here(request):
            raise HTTPException(403, "another site's page may not post here; see origins=")

    def _is_from_here(self, request: Request) -> bool:
        """Browsers set these headers and pages cannot. Other clients hold nobody else's cookies."""
        origin = request.headers.get("origin", "").lower()
        if origin in self._origins:
            return True
        if site := request.headers.get("sec-fetch-site"):
            return site in ("same-origin", "none")
        return not origin or origin.partition("://")[2] == request.headers.get("host", "?").lower()


def media_type_of(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


async def body_of(request: Request, limit: float) -> AsyncIterator[bytes]:
    """Give a body as it comes. One that says that it is too long is refused unread."""
    too_long, size = f"the body is over {limit:,} bytes", 0
    declared = request.headers.get("content-length", "")
    if declared.isascii() and declared.isdigit() and float(declared) > limit:
        raise HTTPException(413, too_long)
    try:
        async for piece in request.stream():
            if (size := size + len(piece)) > limit:
                raise HTTPException(413, too_long)
            yield piece
    except ClientDisconnect:
        raise HTTPException(400, "the body was cut short") from None


def optional(body: Json, name: str, kind: type[T]) -> T | None:
    value = body.get(name)
    return None if value is None else required(body, name, kind)


def required(body: Json, name: str, kind: type[T]) -> T:
    value = body.get(name)
    if not isinstance(value, kind):
        raise InvalidValueError(f"{name}: expected {_KINDS[kind]}", name)
    return value


def objects(body: Json, name: str) -> list[Json]:
    items = required(body, name, list)
    if not all(isinstance(item, dict) for item in items):
        raise InvalidValueError(f"{name}: expected a list of objects", name)
    return items


def optional_ids(body: Json, name: str) -> list[str] | None:
    ids = optional(body, name, list)
    if ids and not all(isinstance(id, str) for id in ids):
        raise InvalidValueError(f"{name}: expected a list of ids", name)
    return ids


def offered_tool(name: str, posted: Json) -> Json:
    """Read a tool that a page offers to run, in the one form that every protocol stores."""
    return {
        "name": name,
        "description": optional(posted, "description", str) or "",
        "parameters": optional(posted, "parameters", dict) or {"type": "object"},
    }


def refuse_fields(body: Json, names: Iterable[str], advice: str) -> None:
    """Refuse fields that a route cannot honour, and without which it would do something else."""
    for name in names:
        if body.get(name) is not None:
            raise InvalidValueError(f"{name:.80}: not taken here; {advice}", name)


def number(request: Request, name: str) -> int | None:
    text = request.query_params.get(name)
    if text is not None and not (text.isascii() and text.isdigit() and len(text) <= 18):
        raise InvalidValueError(f"{name}: expected a whole number, 0 or more", name)
    return None if text is None else int(text)
