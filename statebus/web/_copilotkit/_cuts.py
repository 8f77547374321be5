"""Telling an edit or a regeneration from a history that is only old, or is posted again.

CopilotKit has no request for either. A page shortens its history and runs, and the mark on its
messages says how far it had seen before it did so.
"""

from itertools import pairwise

import attrs

from statebus import ImmutableState, Message
from statebus.web._agui._input import RunInput
from statebus.web._agui._marks import Mark
from statebus.web._agui._transcript import Transcript, content_of
from statebus.web._cuts import Cut, has_message, is_queued, is_users
from statebus.web._settings import Settings
from statebus.web._show import Json
from statebus.web._submission import Submission


def with_cut(app: Settings, state: ImmutableState, asked: RunInput, new: Submission) -> Submission:
    if not asked.history or asked.history[-1].get("role") != "user" or new.answers or new.results:
        return new
    if new.said:
        return attrs.evolve(new, cut=_replaced(app, state, asked, len(new.said)))
    item = asked.history[-1]
    id, mark = item["id"], Mark.read(asked.history)
    last_seen = (mark and mark.last_seen) or id
    if has_message(state, id) and _is_edited(app, state, asked, item):
        said = asked.said(item)._replace(id=None)  # The old message keeps its id, on its branch.
        return attrs.evolve(new, said=[said], cut=Cut("edit", id, last_seen))
    # A message with no mark was never sent back to this page, so the page is trying again.
    if Mark.read([item]) is None or is_queued(state, id) or id in (state.run_id, state.turn_id):
        return new
    if last_seen != id and last_seen in asked.known:  # The page saw it only in the inbox.
        return new
    return attrs.evolve(new, cut=Cut("regenerate", id, last_seen))


def _replaced(app: Settings, state: ImmutableState, asked: RunInput, count: int) -> Cut | None:
    """Find the user's message that the page has dropped to make way for ``count`` new ones."""
    old = asked.history[:-count]
    mark = Mark.read(old)
    if mark is None or mark.last_seen is None or mark.last_seen in asked.known:
        return None
    for before, after in pairwise(Transcript(app.show, asked.addresses).snapshot(state)):
        if before["id"] == old[-1].get("id") and after["role"] == "user":
            return Cut("edit", after["id"], mark.last_seen)
    return None


def _is_edited(app: Settings, state: ImmutableState, asked: RunInput, item: Json) -> bool:
    stored = state.messages[state.index_of(item["id"])]
    if stored.erased or not is_users(stored, app.show):
        return False
    text, files = _gist(item.get("content"))
    stored_text, stored_files = _gist(content_of(stored.content, asked.addresses))
    if files != stored_files:
        return True
    if text == stored_text:
        return False
    # A page that tries again still has the text that a guard has since changed.
    return app.bus.guarded(state.session_id, Message.user(text, id=stored.id)).text != stored_text


def _gist(content: object) -> tuple[str, int]:
    """Return a message's text, and the number of its files, whose form changes once stored."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else "", 0
    texts = [part.get("text") for part in content if isinstance(part, dict)]
    words = [text for text in texts if isinstance(text, str)]
    return "".join(words), len(content) - len(words)
