"""A session's log as the stream of one reply."""

from collections.abc import Iterator, Sequence
from functools import partial

import anyio
from starlette.requests import Request
from starlette.responses import Response

from statebus import ImmutableState, Session, events
from statebus.events import Event
from statebus.web._ai_sdk._chunks import Copy, NotAContinuationError
from statebus.web._ai_sdk._messages import REPLY, START, Renderer, answer_to
from statebus.web._cuts import has_message, is_queued
from statebus.web._following import Ending, RunWatch, relay
from statebus.web._settings import Settings
from statebus.web._show import Json, hides_call, shown_failure
from statebus.web._sse import Stream, Write, frame, frames
from statebus.web._submission import is_client_call

#: Tells a page that its messages may no longer be the session's. It goes only to ``onData``.
_RELOAD: Json = {"type": "data-reload", "data": {}, "transient": True}
_CHANGED: Json = {"type": "error", "errorText": "The conversation has changed. Load it again."}
#: Seconds for which the end of a stream waits for a write that may never come.
_PATIENCE = 1.0
_DONE = b"data: [DONE]\n\n"


class Reply:
    """Follows the reply to ``question`` until its run ends, needs the client, or turns to another.

    ``posted`` holds the parts that the client has already. A client that ``rejoins`` a reply has no
    request open for the messages that follow it, so it is told to load their replies afterwards.
    """

    def __init__(
        self,
        renderer: Renderer,
        state: ImmutableState,
        question: str,
        posted: Sequence[Json] = (),
        rejoins: bool = False,
    ) -> None:
        self.state = state
        self._renderer = renderer
        self._app = renderer.app
        self._question = question
        self._watch = RunWatch(
            state, question, is_clients=lambda r: is_client_call(self._app, self.state, r.call.key)
        )
        self._render()
        is_earlier = self._places is not None and self._places.stop < len(state.messages)
        self._is_followed = rejoins and (is_earlier or any(m.id != question for m in state.inbox))
        self._copy = Copy(posted, self._metadata)
        self._start = {
            "type": "start",
            "messageId": question + REPLY,
            "messageMetadata": self._metadata,
        }
        self._ending: Ending | None = None
        self.finished = self._has_changed = self._has_erasure = False

    def begin(self) -> Iterator[Json]:
        if self._start:
            yield self._start
            self._start = {}
        yield from self._catch_up(None)

    def advance(self, event: Event) -> Iterator[Json]:
        self.state = self.state.apply(event)
        if not isinstance(event, events.ReplyDelta):
            self._render()
        yield from self._catch_up(event)

    def start_again(self, state: ImmutableState) -> Iterator[Json]:
        self.state, self._has_erasure = state, True
        self._render()
        yield from self._catch_up(None)

    def expects_more(self, newest: ImmutableState) -> bool:
        """Whether a write that changes how the stream should end may be on its way.

        The first call that asks may have others close behind it. And a handler's turn may have been
        cancelled for another tab's edit, which only the next turn stores.
        """
        kind = None if self._has_changed or self._ending is None else self._ending.kind
        if kind == "waiting":
            is_pending = any(record.status == "pending" for record in newest.open_calls)
            return is_pending and newest.turn_id is not None
        if kind == "cancelled" and not self._app.dispatcher.uses_inbox:
            return newest.messages[-1:] == self.state.messages[-1:]
        return False

    def conclude(self, newest: ImmutableState) -> Iterator[Json]:
        """End the stream, unless the ``newest`` state shows that it should go on."""
        ending = self._ending
        if not self._has_changed and ending and ending.kind in ("waiting", "cancelled"):
            self.state = newest
            self._render()
            yield from self._catch_up(None)
            if ending.kind == "cancelled":
                self.finished, self._ending = True, ending
        if self._has_changed:
            yield from (_RELOAD, _CHANGED)
        elif self._ending is not None:
            yield from self._end(self._ending)

    def _render(self) -> None:
        """Render all but the draft, which alone changes with each piece."""
        state, renderer = self.state, self._renderer
        self._places: range | None = None
        if self._question == START or has_message(state, self._question):
            self._places = answer_to(state, self._question, self._app.show)
        self._stored = renderer.stored_parts(state, self._places) if self._places else []
        self._metadata = renderer.reply_metadata(state, self._places)

    def _catch_up(self, event: Event | None) -> Iterator[Json]:
        state, places = self.state, self._places
        if places is None and not is_queued(state, self._question):
            self.finished = self._has_changed = True
            return
        draft = [] if places is None else self._renderer.draft_parts(state, places)
        try:
            yield from self._copy.update(self._stored + draft, self._metadata)
        except NotAContinuationError:
            self._has_changed = True
        if places is not None:  # A queued message waits, whatever the run before it does.
            self._ending = self._due(places, event)
        self.finished = self._has_changed or self._ending is not None

    def _due(self, places: range, event: Event | None) -> Ending | None:
        state = self.state
        if places.stop < len(state.messages):  # The run goes on under the next question's reply.
            return Ending("finished")
        ending = self._watch.ending(state, event)
        if ending is None:
            return None
        if ending.kind == "finished" and event is None and state.status == "error":
            return Ending("failed")
        if ending.kind == "waiting":
            # The client posts its answers only once every other call that it shows has a result.
            shown = [
                r for r in state.open_calls if not hides_call(state, r.call.key, self._app.show)
            ]
            started = [record for record in shown if record.status != "pending"]
            if not started or any(record not in ending.calls for record in started):
                return None
        return ending

    def cut_off(self) -> bytes:
        return frame({"type": "error", "errorText": "The stream was cut off."}) + _DONE

    def _end(self, ending: Ending) -> Iterator[Json]:
        yield from self._copy.end_step()
        has_next = self._is_followed and ending.kind != "waiting"
        # A turn may be stopped for an edit that is not stored yet.
        if self._has_erasure or ending.kind == "cancelled" or has_next:
            yield _RELOAD
        if ending.kind == "failed":
            text = shown_failure(self.state, self._app.show)
            yield {"type": "error", "errorText": text}
        elif ending.kind == "cancelled":
            yield from ({"type": "abort"}, {"type": "finish", "finishReason": "other"})
        else:
            reason = "tool-calls" if self.state.has_awaiting_tool_calls else "stop"
            yield {"type": "finish", "finishReason": reason}


def stream(app: Settings, request: Request, session: Session, reply: Reply) -> Response:
    produce = partial(_produce, session, reply, app.recover)
    is_allowed = app.recheck(request, session.id)
    response = Stream(produce, app.heartbeat, app.send_timeout, reply.cut_off, is_allowed)
    response.headers["x-vercel-ai-ui-message-stream"] = "v1"
    return response


async def _produce(session: Session, reply: Reply, recover: bool, write: Write) -> None:
    while not reply.finished:
        await relay(session, reply, recover, write)
        if not reply.finished:
            return
        newest = await session.snapshot()
        if reply.expects_more(newest):
            with anyio.move_on_after(_PATIENCE):
                async with session.watch(lambda state: state) as states:
                    async for newest in states:
                        if not reply.expects_more(newest):
                            break
        chunks = frames(reply.conclude(newest))
        await write(chunks + (_DONE if reply.finished else b""))
