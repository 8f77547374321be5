"""Reading the body of a run."""

import base64
from collections.abc import Sequence

from starlette.requests import Request

from statebus import Block, ImageBlock, Session, TextBlock
from statebus.errors import InvalidValueError
from statebus.web._answers import Answer, edited_input
from statebus.web._attachments import Addresses, upload_limit
from statebus.web._http import objects, offered_tool, optional, required
from statebus.web._settings import Settings
from statebus.web._show import Json
from statebus.web._submission import FileId, Result, Said, Upload


class RunInput:
    """``known`` has the ids of the messages that the client holds."""

    def __init__(self, app: Settings, body: Json, addresses: Addresses) -> None:
        self.addresses = addresses
        self.run_id = required(body, "runId", str)
        self.history = _objects(body, "messages")
        self.known = [id for item in self.history if isinstance(id := item.get("id"), str)]
        self.answers = [_answer(entry) for entry in _objects(body, "resume")]
        self.tool_names = {required(tool, "name", str) for tool in _objects(body, "tools")}
        # The protocol lets these two be any value.
        self.state, self.props = (
            value if isinstance(value := body.get(name), dict) else {}
            for name in ("state", "forwardedProps")
        )
        self._app = app
        self._body = body

    def offered_tools(self) -> list[Json]:
        return [offered_tool(tool["name"], tool) for tool in _objects(self._body, "tools")]

    def context(self) -> list[Json]:
        return [
            {name: required(entry, name, str) for name in ("description", "value")}
            for entry in _objects(self._body, "context")
        ]

    def said(self, item: Json) -> Said:
        content, id = item.get("content"), required(item, "id", str)
        if not content or (isinstance(content, str) and content.isspace()):
            raise InvalidValueError("content: the message is empty", "content")
        if isinstance(content, str):
            return Said(id, [TextBlock(content)])
        parts = [self._part(part) for part in _objects(item, "content")]
        if not all(isinstance(part, Block) for part in parts):
            upload_limit(self._app)
        return Said(id, parts)

    def result(self, item: Json) -> Result:
        key, error = required(item, "toolCallId", str), optional(item, "error", str)
        if not isinstance(item.get("content"), list):
            return Result(key, optional(item, "content", str) or error or "", bool(error))
        parts = [self._part(part) for part in _objects(item, "content")]
        if not all(isinstance(part, Block) for part in parts):
            raise InvalidValueError("content: a tool's result takes text and images", "content")
        return Result(key, parts or "", bool(error))

    def _part(self, part: Json) -> Block | FileId | Upload:
        if part.get("type") == "text":
            return TextBlock(required(part, "text", str))
        source, is_image = optional(part, "source", dict) or {}, part.get("type") == "image"
        match source.get("type"):
            case "file":
                return FileId(required(source, "value", str))
            case "url" if id := self.addresses.file_at(required(source, "value", str)):
                return FileId(id)
            case "url" if is_image:
                return ImageBlock(source["value"])
            case "data" if is_image:
                value, kind = required(source, "value", str), required(source, "mimeType", str)
                return ImageBlock(data=value, media_type=kind)
            case "data" if self._app.max_upload is not None:
                name = optional(optional(part, "metadata", dict) or {}, "filename", str)
                return Upload(_decoded(source), required(source, "mimeType", str), name)
        raise InvalidValueError(
            "content: only text, uploaded files, and images by URL or as data, are taken"
        )


async def read_run(
    app: Settings, request: Request, route: str
) -> tuple[Request, Session, RunInput]:
    """Read a run from a client that may read its thread. ``route`` begins the app's own path."""
    request, body = await app.gate.read_post(request, history="messages")
    session = app.bus.session(required(body, "threadId", str))
    await app.gate.require(request, session.id, "read")
    root = str(request.url.replace(query="")).rpartition(route)[0]
    return request, session, RunInput(app, body, Addresses(root, session.id))


def _objects(body: Json, name: str) -> Sequence[Json]:
    return [] if body.get(name) is None else objects(body, name)


def _answer(entry: Json) -> Answer:
    key = required(entry, "interruptId", str)
    if entry.get("status") == "cancelled":
        return Answer(key, False)
    payload = required(entry, "payload", dict)
    approved = required(payload, "approved", bool)
    edited = edited_input(payload, "editedArgs", approved)
    return Answer(key, approved, optional(payload, "reason", str), edited)


def _decoded(source: Json) -> bytes:
    text = required(source, "value", str)
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        raise InvalidValueError("value: expected a file's bytes in base64", "value") from None
