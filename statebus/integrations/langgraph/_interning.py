"""Storing each message once, and showing it in the transcript."""

from collections.abc import Hashable, Iterable
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langgraph.checkpoint.serde.base import SerializerProtocol

from statebus import AppState, ImmutableState, Message
from statebus.errors import InvalidValueError
from statebus.integrations.kit import find_call, put_message, strip_content
from statebus.integrations.langgraph._reading import FORMS, Reader, identity_of
from statebus.integrations.langgraph._records import (
    BODY,
    EDITED,
    SHOWN,
    UNSHOWN,
    VALUE,
    Body,
    Ref,
    Typed,
    digest,
    new_key,
    pack,
)
from statebus.integrations.langgraph._threads import Thread, session_id_of
from statebus.integrations.langgraph._values import copied, is_same
from statebus.integrations.langgraph._views import role_of, view_of


class Shown:
    """What a live run has put in the transcript, or taken from it, before the saver sees it."""

    def __init__(self) -> None:
        #: The view of each reply, by the id of the model's message.
        self.replies: dict[str, Message] = {}
        #: The ids of messages that were made from the transcript, which must not edit it.
        self.adopted: set[str] = set()


class Interner(Reader):
    """One attempt at a commit. The thread's cache learns of it in `remember`, once it is stored."""

    state: AppState

    def __init__(
        self, state: AppState, thread: Thread, serde: SerializerProtocol, live: Shown | None
    ) -> None:
        super().__init__(state, thread, serde)
        self._live = live
        self._replies = live.replies if live else {}
        self._written: dict[str, tuple[int, Any]] = {}
        self._known: dict[Hashable, tuple[Any, Ref]] = {}
        self._size, self._seq = 0, state.seq
        self._families: dict[str, list[str]] = {}
        self._claimed: list[str] = []
        self._has_edited = False

    def get(self, key: str) -> Any:
        return self._written[key][1] if key in self._written else super().get(key)

    def need(self, keys: Iterable[str]) -> None:
        super().need(key for key in keys if key not in self._written)

    def write(self, key: str, record: object, about: list[str] | None) -> None:
        data = pack(record)
        self.state.set_record(key, data, about)
        self._seq = self.state.seq
        self._written[key] = self._seq, record
        self._size += 0 if key.startswith(VALUE) else len(data)

    def remember(self) -> None:
        thread = self.thread
        thread.records |= {k: v for k, v in self._written.items() if not k.startswith(VALUE)}
        thread.index(self._written, self._seq)
        thread.known |= self._known
        thread.size += self._size
        if self._has_edited:
            thread.checked.clear()
        for id in self._claimed:
            self._replies.pop(id, None)

    def recall(self, value: Any, message: BaseMessage) -> Ref | None:
        """Return the ref of a message that is as it was when it was last seen."""
        identity = identity_of(message)
        known = self._known.get(identity) or self.thread.known.get(identity)
        return known[1] if known and is_same(known[0], value) else None

    def intern(self, value: Any, message: BaseMessage) -> Ref:
        """Return the ref of a message that is not for the transcript, at least not yet."""
        if ref := self.recall(value, message):
            return ref
        if message.id in self._replies:
            return self.present(value, message, None, may_add=False)
        return self._note(value, message, self._find(value, message) or self._hide(value, message))

    def _find(self, value: Any, message: BaseMessage) -> Ref | None:
        if not message.id:
            return None
        refs = (body.ref for body in self._family(message) if body.ref.id == message.id)
        return next((ref for ref in refs if is_same(self.message(ref), value)), None)

    def _hide(self, value: Any, message: BaseMessage) -> Ref:
        view_id = self._view_id(message) if message.id else None
        ref = self._new_ref(value, message, view_id)
        view = self.state.find_message(ref.view)
        if view is not None and view.erased:
            return ref
        # With no id, nothing says which message of the transcript this repeats.
        about = sorted({ref.view, session_id_of(message.id)}) if message.id else None
        return self._store(message, Body(ref, *self._dump(value, view), UNSHOWN, about))

    def present(self, value: Any, message: BaseMessage, ref: Ref | None, may_add: bool) -> Ref:
        """Return the ref of a message, and have the transcript show this version of it."""
        ref = ref or self._find(value, message)
        body: Body | None = self.get(ref.key) if ref else None
        if ref and (body is None or (body.stage == SHOWN and not self.is_cut_off(ref.view))):
            return self._note(value, message, ref)
        view_id = ref.view if ref and body and body.stage else self._view_id(message)
        old = self.state.find_message(view_id)
        is_summary = message.additional_kwargs.get("lc_source") == "summarization"
        if (old and old.erased) or (self.place(view_id) < 0 and (is_summary or not may_add)):
            return self._note(value, message, ref or self._hide(value, message))
        try:
            built, view = self._show(message, view_id, old)
        except InvalidValueError:  # It is too large for the transcript, for example.
            return self._note(value, message, ref or self._hide(value, message))
        if ref is None or ref.view != view.id:
            ref = self._new_ref(value, message, view.id)
        self._update_family(message, ref, old, view)
        ref = self._store(message, Body(ref, *self._dump(value, built), SHOWN, [view.id]))
        return self._note(value, message, ref)

    def _show(
        self, message: BaseMessage, view_id: str, old: Message | None
    ) -> tuple[Message, Message]:
        """Return the view as it was before the guards, and as it is stored."""
        if old and self._live and old.id in self._live.adopted:
            return old, old
        built = view_of(message, view_id)
        if old or self._live:  # A live run counts usage as each call of a model ends.
            built = built.replace(usage=None)
        if old and old.role == built.role == "assistant":
            built = built.replace(source=old.source)
        for before, after in zip(old.tool_results if old else (), built.tool_results, strict=False):
            outcome = before.error_type if before.is_error and after.is_error else after.error_type
            built = built.replace(
                content=after.replace(error_type=outcome, call_key=before.call_key)
            )
        self._has_edited |= old is not None
        return built, put_message(self.state, built)

    def _update_family(
        self, message: BaseMessage, ref: Ref, old: Message | None, view: Message
    ) -> None:
        """Store in full the other versions that quoted an edited view, and tie them to the view."""
        is_edited = old is not None and old.content != view.content
        # An edit may change a message's kind or its call, and so its family.
        for body in map(self.get, self._body_keys()) if is_edited else self._family(message):
            is_related = body.ref.view == view.id or (message.id and body.ref.id == message.id)
            if body.ref.key == ref.key or body.about is None or not is_related:
                continue
            new = body._replace(about=sorted({*body.about, view.id}))
            if is_edited and body.ref.view == view.id:
                new = self._whole(new, old)
            if new != body:
                self.write(body.ref.key, new, new.about)

    def keep_versions(self, before: ImmutableState) -> None:
        """Store in full those whose view's id names another message since a switch of branches."""
        for body in map(self.get, self._body_keys()):
            old, new = (state.find_message(body.ref.view) for state in (before, self.state))
            if body.form and old and new and old.content != new.content:
                self.write(body.ref.key, self._whole(body, old), body.about)

    def _whole(self, body: Body, view: Message | None) -> Body:
        data = self.serde.dumps_typed(self.build(body, view))
        return body._replace(data=data, form=None, stage=min(body.stage, EDITED))

    def _view_id(self, message: BaseMessage) -> str:
        """Return the id that a message has in the transcript, or should get there."""
        if message.id in self._replies:
            return self._claim(message.id)
        for body in self._family(message) if message.id else ():
            if body.ref.id == message.id and body.stage:
                return body.ref.view
        if isinstance(message, ToolMessage):
            call = find_call(self.state, message.tool_call_id)
            if call and call.result_message_id:
                return call.result_message_id
        if isinstance(message, AIMessage) and message.text:
            # A node may have put the model's text in a message of its own.
            for id, view in list(self._replies.items()):
                if view.text == message.text and id not in self._claimed:
                    return self._claim(id)
        return session_id_of(message.id or new_key("lg-"))

    def _claim(self, id: str) -> str:
        self._claimed.append(id)
        return self._replies[id].id

    def has_stored(self, message_id: str) -> bool:
        return f"{BODY}{digest(message_id, 6)}/" in self.thread.folders

    def _body_keys(self) -> list[str]:
        return [*dict.fromkeys(self.keys(BODY) + [k for k in self._written if k.startswith(BODY)])]

    def _family(self, message: BaseMessage) -> list[Body]:
        return [self.get(key) for key in self._family_keys(message)]

    def _family_keys(self, message: BaseMessage) -> list[str]:
        if (prefix := _prefix_of(message)) is None:
            return []
        if prefix not in self._families:
            self._families[prefix] = list(self.thread.folders.get(prefix, ()))
        return self._families[prefix]

    def _new_ref(self, value: Any, message: BaseMessage, view_id: str | None) -> Ref:
        key, id = new_key(_prefix_of(message) or BODY), message.id or None
        return Ref(
            key, id, None if view_id == id else view_id, role_of(message), value is not message
        )

    def _dump(self, value: Any, view: Message | None) -> tuple[Typed, str | None]:
        form = type(value).__name__
        if view is None or FORMS.get(form) is not type(value):
            return self.serde.dumps_typed(value), None
        data = value if type(value) is dict else value.model_dump(exclude_defaults=True)
        return self.serde.dumps_typed(strip_content(data, view)), form

    def _store(self, message: BaseMessage, body: Body) -> Ref:
        """Equal bytes find a version that did not compare equal, such as one a guard changed."""
        keys = self._family_keys(message)
        for other in self._family(message):
            if other[1:] == body[1:] and other.ref[1:] == body.ref[1:]:
                return other.ref
        self.write(body.ref.key, body, body.about)
        if body.ref.key not in keys:
            keys.append(body.ref.key)
        return body.ref

    def _note(self, value: Any, message: BaseMessage, ref: Ref) -> Ref:
        if self.recall(value, message) != ref:
            self._known[identity_of(message)] = _copy_or_none(value), ref
            self._size += len(str(message.content))
            if not message.id:
                self._known[ref] = self._known[identity_of(message)]
        return ref


def _prefix_of(message: BaseMessage) -> str | None:
    """Results of one call share a view, so they are one family whatever their ids."""
    name = f"call {message.tool_call_id}" if isinstance(message, ToolMessage) else message.id
    return f"{BODY}{digest(name, 6)}/" if name else None


def _copy_or_none(value: Any) -> Any:
    try:
        return copied(value)
    except TypeError:  # An artifact cannot be copied.
        return None
