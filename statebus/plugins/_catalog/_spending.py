"""Which events of a log are model calls, and what each used and cost. There is no I/O here."""

from datetime import datetime

import attrs

from statebus import Source, Usage, events
from statebus.events import Event
from statebus.plugins._catalog import _prices
from statebus.plugins._catalog._values import short


@attrs.frozen
class ModelCall:
    seq: int
    at: datetime
    kind: str
    provider: str | None
    model: str | None
    usage: Usage

    def dollars(self) -> float | None:
        return _prices.dollars(self.usage, self.provider, self.model, self.at)


@attrs.define
class Draft:
    """The reply that is streaming. It ends in an event that may not say whose usage it holds."""

    id: str
    provider: str | None
    model: str | None
    copied: bool
    has_usage: bool = False
    dropped_at: int = 0


@attrs.define
class Meter:
    """Takes a log's events in order."""

    draft: Draft | None = None

    def take(self, event: Event, copied: bool = False) -> ModelCall | None:
        """Return the call that an event reports, unless it is ``copied``: a fork inherited it."""
        call = self._call_in(event, copied)
        return None if copied else call

    def _call_in(self, event: Event, copied: bool) -> ModelCall | None:
        draft = self.draft
        match event:
            case events.ReplyDelta():
                if event.usage is not None and draft is not None:
                    draft.has_usage = True
            case events.MessageAdded(message=message):
                if draft is not None and draft.id == message.id:
                    self.draft = None
                    if draft.copied:  # A fork ends the reply, but its usage belongs to the parent.
                        return None
                return _call(event, "message", message.usage, message.source, message.timestamp)
            case events.Compacted(summary=summary):
                return _call(event, "summary", summary.usage, summary.source, event.at)
            case events.UsageReported():
                if draft is None or not draft.has_usage or draft.dropped_at != event.seq - 1:
                    return _call(event, "reported", event.usage, Source("model"), event.at)
                if not draft.copied:
                    source = Source("model", provider=draft.provider, model=draft.model)
                    return _call(event, "dropped", event.usage, source, event.at)
            case events.ReplyStarted(source=source):
                self.draft = Draft(event.reply_id, source.provider, source.model, copied)
            case events.ReplyDropped() if draft is not None and draft.has_usage:
                draft.dropped_at = event.seq
            case events.ReplyDropped() | events.StateReset():
                self.draft = None
        return None


def _call(
    event: Event, kind: str, usage: Usage | None, source: Source, at: datetime
) -> ModelCall | None:
    if usage is None:
        return None
    return ModelCall(event.seq, at, kind, short(source.provider), short(source.model), usage)
