"""Uploading a file, naming it in a message, and downloading it.

These routes are outside ``/sessions/``, where every path is some session's id.
"""

import math
import re
import unicodedata
from collections.abc import AsyncIterator, Sequence
from urllib.parse import quote, urlencode

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from statebus import FileBlock, ImmutableState, Session
from statebus.errors import InvalidValueError, NotFoundError
from statebus.web._http import body_of, json_response, media_type_of
from statebus.web._settings import Settings
from statebus.web._show import Show, hides, shown_block
from statebus.web._sse import Stream, Write

MAX_FILES = 100
#: The only types that are sent as what they are. None of them can hold a script.
RASTER = ("image/png", "image/jpeg", "image/gif", "image/webp", "image/avif", "image/bmp")
_FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")


async def upload(app: Settings, request: Request) -> Response:
    app.gate.check_origin(request)
    session = _session(app, request)
    await app.gate.require(request, session.id, "send")
    limit = upload_limit(app)
    await app.gate.require(request, session.id, "upload")
    if media_type_of(request) in _FORMS:
        raise HTTPException(415, "send the file itself as the body, with its type, and not a form")
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise HTTPException(415, "send the file as it is, with no Content-Encoding")
    block = await session.attach(
        body_of(request, limit),
        media_type=request.headers.get("content-type") or None,
        name=request.query_params.get("name") or None,
    )
    return json_response(shown_block(block, app.show), 201)


def upload_limit(app: Settings) -> float:
    if app.max_upload is None:
        raise HTTPException(404, "this app takes no files; give create_app() max_upload=")
    return app.max_upload


async def named_files(app: Settings, session: Session, ids: Sequence[str]) -> list[FileBlock]:
    """Return the blocks for a client's message: this session's uploads, or files that it shows."""
    blocks = [await session.find_attachment(id) for id in ids]
    if blocks:
        state = await session.snapshot()
        files = (await app.indexes.of(session, state)).files
        for block in blocks:  # To send a hidden message's file would be to show it.
            if files.get(block.id) is False and not _shows(state, block.id, app.show):
                raise _missing(session, block.id)
    return blocks


async def download(app: Settings, request: Request) -> Response:
    session = _session(app, request)
    await app.gate.require(request, session.id, "read")
    block = await session.find_attachment(request.path_params["id"])
    state = await session.snapshot()
    if not (
        _shows(state, block.id, app.show)
        or (await app.indexes.of(session, state)).files.get(block.id)
    ):
        raise _missing(session, block.id)
    chunks = None if request.method == "HEAD" else session.stream_attachment(block)
    response = _Download(block, chunks, app.send_timeout)
    if not app.gate.has_other_origins:
        response.headers["cross-origin-resource-policy"] = "same-origin"
    return response


class Addresses:
    """Where a session's files are downloaded. ``root`` is the URL of the app."""

    def __init__(self, root: str, session_id: str) -> None:
        self._start = f"{root}/attachments/"
        self._end = f"?{urlencode({'session': session_id})}"

    def of(self, block: FileBlock) -> str:
        return f"{self._start}{block.id}{self._end}"

    def file_at(self, url: str) -> str | None:
        is_ours = url.startswith(self._start) and url.endswith(self._end)
        return url[len(self._start) : -len(self._end)] if is_ours else None


def essence(block: FileBlock) -> str:
    """Return a file's media type without its parameters."""
    return block.media_type.partition(";")[0].strip().lower()


def _session(app: Settings, request: Request) -> Session:
    if not (session_id := request.query_params.get("session")):
        raise InvalidValueError("session: give the session's id, as ?session=", "session")
    return app.bus.session(session_id)


def _shows(state: ImmutableState, file_id: str, show: Show) -> bool:
    messages = (*state.messages, *state.inbox, *filter(None, [state.draft]))
    return any(
        block.id == file_id and not hides(message, show)
        for message in reversed(messages)
        for block in message.attachments
    )


def _missing(session: Session, file_id: str) -> NotFoundError:
    """A hidden file gets the same words as one that is not there."""
    return NotFoundError(f"session {session.id!r} has no attachment {file_id!r}")


def _disposition(block: FileBlock) -> str:
    """The name is the user's. It may hold no path, no line break and no change of direction."""
    name = "".join(
        "_" if char in "/\\" or unicodedata.category(char) in ("Cc", "Cf", "Zl", "Zp") else char
        for char in block.name or block.id
    )
    if len(name) > 200:  # Proxies limit the size of headers. The end has the extension.
        name = f"{name[:150]}_{name[-49:]}"
    plain = re.sub(r"[^A-Za-z0-9 ._-]", "_", name)
    return f"attachment; filename=\"{plain}\"; filename*=UTF-8''{quote(name, safe='')}"


class _Download(Stream):
    """A file that a browser can save, or draw if it is a picture, but never open as a page.

    The type, the disposition and the sandbox would each be enough for that.
    """

    def __init__(
        self, block: FileBlock, chunks: AsyncIterator[bytes] | None, send_timeout: float
    ) -> None:
        self.media_type = essence(block) if essence(block) in RASTER else "application/octet-stream"
        super().__init__(self._copy, math.inf, send_timeout)
        self.headers["content-length"] = str(block.size)
        self.headers["content-disposition"] = _disposition(block)
        self.headers["content-security-policy"] = "sandbox; default-src 'none'"
        self._chunks = chunks
        self._is_whole = False

    async def _copy(self, write: Write) -> None:
        if self._chunks is not None:
            async for chunk in self._chunks:
                await write(chunk)
        await write(b"")  # An empty file has a status too.
        self._is_whole = True

    async def _end(self, data: bytes) -> None:
        """Leave a response that was cut short unfinished, so that the server hangs up."""
        if self._is_whole:
            await super()._end(data)
