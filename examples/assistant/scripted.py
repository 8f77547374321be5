"""A stand-in for a language model, so that the example needs no key.

Like a real model it keeps nothing between calls, and decides from the window alone.
"""

import re
from itertools import takewhile

import anyio

from statebus import Message, ToolResultBlock, Turn

Calls = list[tuple[str, dict]]

STORY = """\
## The ferry's ledger

The ferry at Greywater crossed forty times a day, and whoever held the wheel wrote each crossing \
in a ledger: the hour, the tide, the number of sheep. The pilots thought it a waste of ink.

One foggy morning the old pilot fell asleep in midstream, so soundly that no bell could wake him. \
His apprentice had been below, and knew neither where they were nor which bank they had left. \
The passengers each had an opinion, and so did the sheep.

She opened the ledger. The last line said *east bank, ten past six, tide ebbing*. The clock said \
twenty past. She turned the wheel two points into the current, and before long the west landing \
came out of the fog, just where the arithmetic had left it.

When the old pilot woke, he asked who had finished his crossing. "It was never yours," she said. \
"It was the ledger's. We only take turns." The end."""
FINDINGS = """\
I compared the two on three points.

1. **Upkeep.** SQLite is one file. PostgreSQL is a server to run and to back up.
2. **Workers.** Processes on one machine can share SQLite. Several machines need PostgreSQL.
3. **Moving.** statebus keeps the same log in both, so the choice can be changed.

Start with SQLite, and move when you add a second machine."""
OPENINGS = ["Here is a first try.", "Let me put it another way.", "A third take, then."]
HELP = (
    "I am a script, so I know only a few things. Ask me for a **story**, an **email**, a "
    "**timer** or some **research**, or attach a file. To talk to a real model, set "
    "`ASSISTANT_MODEL`."
)


async def reply(turn: Turn, window: list[Message]) -> None:
    state = await turn.snapshot()
    asked = max(n for n, message in enumerate(window) if message.source.kind == "user")
    question, since = window[asked], window[asked + 1 :]
    results = [result for message in since for result in message.tool_results]
    if state.metadata["agent"] == "researcher":
        text, calls = FINDINGS, []
    elif results:
        text, calls = _conclusion(results[-1]), []
    else:
        tries = len(state.alternatives(since[0].id if since else None)) - bool(since)
        text, calls = _answer(question, OPENINGS[max(tries, 0) % len(OPENINGS)])
    async with turn.reply(provider="statebus", model="scripted") as out:
        for word in re.findall(r"\S+\s*", text.removeprefix(_said_before_a_cut(since))):
            await out.text(word)
            await pause(turn, word)
        for name, arguments in calls:
            await out.tool_call(name, arguments)


async def pause(turn: Turn, word: str) -> None:
    await anyio.sleep(0.07)


def _answer(question: Message, opening: str) -> tuple[str, Calls]:
    words = question.text.lower()
    if question.attachments:
        size = sum(file.size for file in question.attachments)
        return f"You attached {size:,} bytes. A real model would read them; I only count.", []
    if re.search(r"\bstory\b", words):
        return f"{opening}\n\n{STORY}", []
    if re.search(r"\be-?mail\b", words):
        email = {"to": "team@example.com", "subject": "Friday's demo", "body": "It is at 3 pm."}
        return "I have written a draft. Change it as you like.", [("send_email", email)]
    if re.search(r"\btimer\b", words):
        seconds = re.search(r"(?<![\d.,])\b(\d{1,4})[ -]second", words)
        seconds = int(seconds[1]) if seconds else 8
        return "I am starting the timer.", [("timer", {"seconds": seconds})]
    if re.search(r"\bresearch\b", words):
        task = {"question": "Should a small chat app use SQLite or PostgreSQL?"}
        return "I'll hand this to a researcher.", [("research", task)]
    return f"{opening} {HELP}", []


def _conclusion(result: ToolResultBlock) -> str:
    if result.error_type == "denied":
        return "All right, I have not sent it."
    if result.is_error:
        return "That did not work. The card above says why."
    if result.text == FINDINGS:
        return "The researcher's advice is to **start with SQLite**, and to move when you grow."
    return f"Done. {result.text}"


def _said_before_a_cut(since: list[Message]) -> str:
    """A system message after a cut reply is the request to continue it."""
    replies = [message for message in since if message.source.kind != "system"]
    cut = list(takewhile(lambda message: message.interrupted, reversed(replies)))
    return "".join(message.text for message in reversed(cut))
