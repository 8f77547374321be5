"""Names each session after its first question: ``StateBus(plugins=["titler"])``.

The title is a copy, which stays if that question is erased.
"""

import attrs

from statebus import AppState, Plugin, on
from statebus.events import Event, MessageAdded


@attrs.frozen
class Titled(Event):
    type = "titler.titled"
    title: str


class Titler(Plugin):
    @on(MessageAdded, concurrency=8)
    async def title(self, event: MessageAdded) -> None:
        title = " ".join(event.message.text.split()[:6])[:60]
        if event.message.role != "user" or not title:
            return

        def name_once(state: AppState) -> None:
            if state.messages and "title" not in state.metadata:
                state.set_metadata(title=title)
                state.emit(Titled(title))

        await self.bus.session(event.session_id).update(name_once)
