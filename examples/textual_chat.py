"""A chat in the terminal: ``python textual_chat.py [STORE]``. Needs ``textual``.

Run it twice on one store, and both show the same reply growing. Escape stops a reply.
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from typing import ClassVar

from textual.app import App, ComposeResult
from textual.containers import VerticalScroll
from textual.widgets import Footer, Input, Static

from statebus import ImmutableState, Message, StateBus


async def model(window: list[Message]) -> AsyncIterator[str]:
    """Stands for a call to your model."""
    for word in f"You said: {window[-1].text}".split():
        await asyncio.sleep(0.05)
        yield word + " "


def transcript(state: ImmutableState) -> str:
    messages = [*state.messages[-100:], *([state.draft] if state.draft else [])]
    text = "\n\n".join(f"{m.role}: {m.text}{'(stopped)' * m.interrupted}" for m in messages)
    # A terminal would obey control characters.
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)


class Chat(App[None]):
    BINDINGS: ClassVar = [("escape", "stop", "Stop")]
    AUTO_FOCUS = "Input"

    def __init__(self, bus: StateBus) -> None:
        super().__init__()
        self.bus = bus
        self.session = bus.session("chat")

    def compose(self) -> ComposeResult:
        yield VerticalScroll(Static(id="transcript", markup=False))
        yield Input(placeholder="Say something")
        yield Footer()

    def on_mount(self) -> None:
        self.query_one(VerticalScroll).anchor()
        self.run_worker(self.show(self.query_one("#transcript", Static)))

    async def show(self, view: Static) -> None:
        async with self.session.watch(transcript) as texts:
            async for text in texts:
                view.update(text)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.input.clear()
        if event.value.strip():
            self.bus.spawn(self.answer, event.value)

    async def answer(self, text: str) -> None:
        async with self.session.turn() as turn:
            await turn.add_message(Message.user(text))
            async for window in turn.steps():
                async with turn.reply() as reply:
                    async for piece in model(window):
                        await reply.text(piece)

    async def action_stop(self) -> None:
        await self.session.cancel()


async def main(store: str = "chat.db") -> None:
    async with StateBus(store) as bus:
        await Chat(bus).run_async()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:2]))
