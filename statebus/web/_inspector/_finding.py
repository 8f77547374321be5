"""Finding a session among many: the live list, and a search by id, title, text and tool."""

from contextlib import suppress
from functools import partial

import anyio
from starlette.requests import Request
from starlette.responses import Response

from statebus import ImmutableState, Message, SessionInfo, StateBus
from statebus.errors import InvalidValueError, StateBusError
from statebus.plugins._catalog import Finder
from statebus.web._http import json_response, number
from statebus.web._search import Match, matches, state_of, words_and_tool
from statebus.web._show import Json, Show
from statebus.web._sse import HEARTBEAT, RETRY, SEND_TIMEOUT, Stream, Write, frame

_LISTED, _NAMED, _HITS, _HITS_A_SESSION = 100, 30, 60, 3
_LINE = 160
#: Seconds. A watched page stays as it is while the store is out of reach, so this finds that out.
_LOOK_EVERY = 2.0


class Finding:
    def __init__(self, bus: StateBus, finder: Finder) -> None:
        self._bus = bus
        self._finder = finder

    async def watch(self, request: Request) -> Response:
        """Send what `watchSessions` in the client reads, with rows of the inspector's own."""
        limit = number(request, "limit") or _LISTED
        return Stream(partial(self._watch, limit, _status(request)), HEARTBEAT, SEND_TIMEOUT)

    async def _watch(self, limit: int, status: str | None, write: Write) -> None:
        sent = None
        async with self._bus.watch_sessions(limit + 1, status=status, recover=False) as changes:
            while True:
                with anyio.move_on_after(_LOOK_EVERY) as quiet:
                    infos = await anext(changes, None)
                if quiet.cancelled_caught:
                    infos = await self._bus.sessions(limit + 1, status=status)
                if infos is None:
                    return
                position = infos[limit - 1].position if len(infos) > limit else None
                page = {"sessions": [_row(info) for info in infos[:limit]], "next": position}
                if page != sent:
                    await write((RETRY if sent is None else b"") + frame(page))
                    sent = page

    async def previews(self, request: Request) -> Response:
        """The first thing that the user said in each session, in the order of the ids."""
        texts = []
        for session_id in request.query_params.getlist("id"):
            texts.append("")
            with suppress(StateBusError):  # The session says what is wrong when it is opened.
                texts[-1] = _preview(await self._bus.session(session_id).snapshot())
        return json_response({"previews": texts})

    async def named(self, request: Request) -> Response:
        """The session with just this id, and then those whose id or title holds the text."""
        text, found = request.query_params.get("q", ""), []
        exact = dict.fromkeys((text, text.strip()))  # A pasted id often brings a space with it.
        for session_id in exact:
            with suppress(InvalidValueError):
                found += [info] if (info := await self._bus.session(session_id).info()) else []
        wanted = text.strip().casefold()
        async for info in self._bus.sessions(500, status=_status(request)):
            names = info.id.casefold(), _title(info.metadata.get("title")).casefold()
            if info.id not in exact and any(wanted in name for name in names):
                found.append(info)
                if len(found) > _NAMED:
                    break
        rows = [_row(info) for info in found[:_NAMED]]
        return json_response({"sessions": rows, "more": len(found) > _NAMED})

    async def search(self, request: Request) -> Response:
        """Messages, by session. While some logs are ``unread``, each request reads more of them."""
        (query, tool), status = words_and_tool(request), _status(request)

        async def readable(session_id: str) -> ImmutableState | None:
            state = await state_of(self._bus, session_id)
            return state if state is not None and status in (None, state.status) else None

        coverage = await self._finder.read_on()
        propose = partial(self._finder.search, query, tool)
        found = await matches(
            propose, readable, Show.everything(), tool, _HITS + 1, _HITS_A_SESSION
        )
        by_session: dict[str, list[Json]] = {}
        for match in found[:_HITS]:
            by_session.setdefault(match.hit.session_id, []).append(_hit(match))
        rows = [
            _row(info) | {"hits": hits}
            for session_id, hits in by_session.items()
            if (info := await self._bus.session(session_id).info())
        ]
        return json_response({"sessions": rows, "more": len(found) > _HITS, **coverage._asdict()})


def _status(request: Request) -> str | None:
    return request.query_params.get("status") or None


def _row(info: SessionInfo) -> Json:
    return {
        "id": info.id,
        "cursor": info.cursor,
        "title": _title(info.metadata.get("title"))[:_LINE],
        "is_child": "parent_session" in info.metadata and "forked_from" not in info.metadata,
        "status": info.status,
        "abandoned": info.abandoned,
        "updated_at": info.updated_at.isoformat(),
    }


def _title(value: object) -> str:
    return value.strip() if isinstance(value, str) else ""


def _hit(match: Match) -> Json:
    return match.to_json() | {"index": match.state.index_of(match.hit.message_id)}


def _preview(state: ImmutableState) -> str:
    other = ""
    for message in (*state.messages[:50], *state.inbox):
        if (line := _line(message)) and message.source.kind == "user":
            return line
        other = other or line
    return other


def _line(message: Message) -> str:
    text = message.text or ", ".join(file.name or file.media_type for file in message.attachments)
    return " ".join(text[: 4 * _LINE].split())[:_LINE]
