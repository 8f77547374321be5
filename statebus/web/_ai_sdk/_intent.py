"""What a request asks for: to send, to edit, to regenerate, or to go on with a reply.

A client posts its whole history, but the session is the truth. The history only says what is new,
and where in the conversation the tab stands.
"""

import contextlib
from typing import NamedTuple

import attrs
from starlette.exceptions import HTTPException

from statebus import FileBlock, ImageBlock, ImmutableState, Message, Session
from statebus.errors import InvalidValueError, NotFoundError, RefusedError
from statebus.web._ai_sdk._messages import REPLY, START, Renderer, answer_to
from statebus.web._ai_sdk._posted import Posted, answer_of, history_of, result_of, seen_of, tools_of
from statebus.web._answers import Answer, refuse_if_run_ended
from statebus.web._cuts import Cut, has_message, is_queued, is_users, stale
from statebus.web._http import optional, refuse_fields, required
from statebus.web._show import Json, allows
from statebus.web._submission import (
    Result,
    Said,
    Submission,
    check_message_count,
    is_client_call,
    is_known,
)

_TOOLS = "client_tools"


class Intent(NamedTuple):
    """``question`` is set if the submission brings none, and ``reply`` is the client's copy."""

    submission: Submission
    question: str | None = None
    reply: Posted | None = None


class Reader:
    def __init__(
        self, renderer: Renderer, session: Session, state: ImmutableState, body: Json
    ) -> None:
        self._renderer, self._app = renderer, renderer.app
        self._session, self._state, self._body = session, state, body
        self._history = history_of(body)
        self._named = optional(body, "messageId", str)
        self._seen = seen_of(body)
        self._inputs = optional(body, "inputs", dict) or {}

    async def intent(self) -> Intent:
        intent = await self._by_trigger()
        answered = {answer.key for answer in intent.submission.answers}
        for key in self._inputs.keys() - answered:
            # The client repeats a request's fields in those that it then makes by itself.
            if (record := self._state.tool_calls.get(key)) is None or record.status == "asking":
                raise InvalidValueError(f"inputs: this request does not approve {key!r:.300}")
        if self._body.get("tools") is None or not allows(self._app.client_variables, _TOOLS):
            return intent
        variables = {_TOOLS: tools_of(self._body)}
        return intent._replace(submission=attrs.evolve(intent.submission, variables=variables))

    async def _by_trigger(self) -> Intent:
        trigger = optional(self._body, "trigger", str)
        if trigger == "regenerate-message":
            return await self._regenerate()
        if trigger not in (None, "submit-message"):
            raise InvalidValueError("trigger: expected 'submit-message' or 'regenerate-message'")
        if not self._history:
            raise InvalidValueError("messages: the list is empty", "messages")
        named = [posted for posted in self._history if posted.id == self._named]
        if (subject := (named or self._history)[-1]).role == "assistant":
            return await self._go_on(subject)
        if subject.role != "user" or self._history[-1].role != "user":
            raise InvalidValueError("messages: a page may send only a user's message", "messages")
        if self._named is not None and await self._is_known(self._named):
            return await self._edit(self._named)
        if self._named is not None and not named:
            raise NotFoundError(f"messageId: there is no message {self._named!r:.300}")
        return await self._send()

    async def _send(self) -> Intent:
        last = self._history[-1]
        if await self._is_known(last.id):  # The request is a repeat.
            return Intent(Submission(), self._stored_as(last))
        start = len(self._history) - 1
        while start and await self._is_new_question(self._history[start - 1]):
            start -= 1
            check_message_count(len(self._history) - start)
        said = self._said(start)
        if self._has_cut() and (replaced := self._question_at(start)):
            return Intent(Submission(said=said, cut=Cut("edit", replaced, seen=self._seen)))
        answers, results = self._left_behind()
        mode = self._body.get("mode")
        return Intent(Submission(said=said, mode=mode, answers=answers, results=results))

    def _said(self, start: int) -> list[Said]:
        """A tab keeps a message that was refused, which must not block each later one."""
        said = []
        for posted in self._history[start:-1]:
            with contextlib.suppress(InvalidValueError):
                said.append(posted.said(self._renderer.addresses))
        return [*said, self._history[-1].said(self._renderer.addresses)]

    async def _edit(self, named: str) -> Intent:
        said = self._history[-1].said(self._renderer.addresses)
        if said.id == named:
            said = said._replace(id=None)  # The old message keeps its id, as an alternative.
        elif await self._is_known(self._history[-1].id):
            return Intent(Submission(), self._stored_as(self._history[-1]))
        cut = Cut("edit", self._in_place_of(named), seen=self._seen)
        return Intent(Submission(said=[said], cut=cut))

    async def _regenerate(self) -> Intent:
        named = self._named
        while self._history and self._history[-1].role == "system":
            self._history.pop()
        if named is not None and named.endswith(REPLY) and named != REPLY:
            question = named.removesuffix(REPLY)
        elif not self._history or self._history[-1].role != "user":
            raise InvalidValueError("messages: there is no question to answer again", "messages")
        elif named not in (None, self._history[-1].id):
            raise NotFoundError(f"messageId: there is no reply {named!r:.300}")
        elif not await self._is_known(self._history[-1].id):  # A send that failed is tried again.
            return await self._send()
        else:
            question = self._stored_as(self._history[-1])
        if is_queued(self._state, question):
            return Intent(Submission(), question)
        # A request that names no reply means the last one, so no later question may exist.
        last_seen = question if named is None and self._seen is None else None
        return Intent(Submission(cut=Cut("regenerate", question, last_seen, self._seen)))

    async def _go_on(self, reply: Posted) -> Intent:
        state, question = self._state, reply.id.removesuffix(REPLY)
        is_there = question == START or has_message(state, question) or is_queued(state, question)
        if question == reply.id or not is_there:
            raise stale()
        answers, results = [], []
        for key, part in dict(reply.calls()).items():
            record = state.tool_calls.get(key)
            if part.get("state") == "approval-responded":
                refuse_fields(self._body, ["input", "editedArgs"], "send them as inputs, by call")
                answers.append(answer_of(state, key, part, self._inputs, self._app.show))
                if record and answers[-1].approved and self._app.dispatcher.uses_inbox:
                    await refuse_if_run_ended(self._session, key)
            elif record and record.result is None and (result := result_of(key, part)):
                if not is_client_call(self._app, state, key):
                    raise HTTPException(403, f"call {key!r} does not wait for a page's result")
                results.append(result)
        return Intent(Submission(answers=answers, results=results), question, reply)

    def _left_behind(self) -> tuple[list[Answer], list[Result]]:
        """Take what a tab has settled but not posted, since its new message would wait for that.

        assistant-ui marks each open call as failed when the user moves on.
        """
        state, answers, results = self._state, [], []
        asking = {record.call.key for record in state.open_calls if record.status == "asking"}
        for key, part in (call for posted in self._history for call in posted.calls()):
            if key in asking and part.get("state") == "approval-responded":
                answers.append(answer_of(state, key, part, self._inputs, self._app.show))
            elif key in asking and part.get("state") == "output-error":
                answers.append(Answer(key, False, optional(part, "errorText", str)))
            elif is_client_call(self._app, state, key) and (result := result_of(key, part)):
                results.append(result)
        return answers, results

    async def _is_known(self, message_id: str) -> bool:
        return await is_known(self._app, self._session, self._state, message_id)

    async def _is_new_question(self, posted: Posted) -> bool:
        return posted.role == "user" and not await self._is_known(posted.id)

    def _has_cut(self) -> bool:
        """Whether the posted history lacks a message that the tab has shown."""
        ids = {posted.id.removesuffix(REPLY) for posted in self._history}
        return not ids.issuperset(self._seen or ())

    def _in_place_of(self, message_id: str) -> str:
        """A tab keeps the id of a message that it has edited. Find what stands there now."""
        state = self._state
        if has_message(state, message_id) or is_queued(state, message_id):
            return message_id
        with contextlib.suppress(NotFoundError):
            for id in state.alternatives(message_id):
                if has_message(state, id):
                    return id
        raise stale()

    def _stored_as(self, posted: Posted) -> str:
        """Return the id of the message that a tab shows, unless it shows another branch."""
        state, id = self._state, self._in_place_of(posted.id)
        queued = [message for message in state.inbox if message.id == id]
        stored = queued[0] if queued else state.messages[state.index_of(id)]
        if not (stored.erased or self._reads_as(stored, posted)):
            raise stale()
        return id

    def _reads_as(self, stored: Message, posted: Posted) -> bool:
        """Files are only counted, since a tab holds as data what is stored as a reference."""
        files = sum(isinstance(block, FileBlock | ImageBlock) for block in stored.content)
        posted_files = sum(part.get("type") == "file" for part in posted.parts)
        if not is_users(stored, self._app.show) or files != posted_files:
            return False
        texts = [required(part, "text", str) for part in posted.parts if part.get("type") == "text"]
        if "".join(texts).split() == stored.text.split():
            return True
        message = Message.user(texts, id=stored.id)
        with contextlib.suppress(RefusedError):  # The tab has the text from before the guards.
            return self._app.bus.guarded(self._session.id, message).text == stored.text
        return False

    def _question_at(self, place: int) -> str | None:
        """Return the stored question that stood at a place of the posted history, if any did."""
        state = self._state
        earlier = [posted for posted in self._history[:place] if posted.role != "system"]
        if earlier:
            before = earlier[-1].id.removesuffix(REPLY)
            before = before and self._in_place_of(before)
        elif self._renderer.page(state)[1]:
            raise HTTPException(
                409, "this page lacks the earliest messages; name the edited one as messageId"
            )
        else:
            before = START
        if is_queued(state, before):
            return None
        end = answer_to(state, before, self._app.show).stop
        later = [*state.messages[end : end + 1], *state.inbox]
        return later[0].id if later else None
