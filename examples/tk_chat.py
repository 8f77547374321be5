"""A chat in a desktop window: ``python tk_chat.py [STORE]``.

Run it twice on one store, and both windows show the same reply growing.
"""

import sys
import time
import tkinter as tk
from collections.abc import Iterator
from tkinter import scrolledtext, ttk

from statebus import ImmutableState, Message
from statebus.blocking import StateBus


def model(window: list[Message]) -> Iterator[str]:
    """Stands for a call to your model."""
    for word in f"You said: {window[-1].text}".split():
        time.sleep(0.05)
        yield word + " "


def transcript(state: ImmutableState) -> str:
    messages = [*state.messages[-100:], *([state.draft] if state.draft else [])]
    return "\n\n".join(f"{m.role}: {m.text}{'(stopped)' * m.interrupted}" for m in messages)


class Chat(tk.Tk):
    def __init__(self, bus: StateBus) -> None:
        super().__init__()
        self.bus = bus
        self.session = bus.session("chat")
        self.title("statebus chat")
        self.view = scrolledtext.ScrolledText(self, wrap="word", state="disabled")
        self.view.pack(fill="both", expand=True)
        self.stop = ttk.Button(self, text="Stop", command=self.session.cancel)
        self.stop.pack(side="right")
        self.entry = ttk.Entry(self)
        self.entry.pack(fill="x")
        self.entry.bind("<Return>", self.submit)
        self.entry.focus()
        self.updates = self.session.watch(transcript).subscribe(self.show, via=self.after_idle)

    def show(self, text: str) -> None:
        self.view.configure(state="normal")
        self.view.replace("1.0", "end", text)
        self.view.configure(state="disabled")
        self.view.see("end")

    def submit(self, event: object) -> None:
        if text := self.entry.get().strip():
            self.entry.delete(0, "end")
            self.bus.spawn(self.answer, text)

    def answer(self, text: str) -> None:
        with self.session.turn() as turn:
            turn.add_message(Message.user(text))
            for window in turn.steps():
                with turn.reply() as reply:
                    for piece in model(window):
                        reply.text(piece)

    def destroy(self) -> None:
        self.updates.close()
        super().destroy()


if __name__ == "__main__":
    with StateBus(sys.argv[1] if sys.argv[1:] else "chat.db") as bus:
        chat = Chat(bus)
        chat.mainloop()
