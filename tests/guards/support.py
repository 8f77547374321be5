"""Guards to test with."""

from statebus import Plugin, TextBlock, ToolResultBlock, ToolUseBlock, guard
from statebus.errors import RefusedError


class Censor(Plugin):
    """Refuses "banned" and masks "secret". Masking twice would show, as "##"."""

    @guard
    def refuse(self, session_id, message):
        if "banned" in str([block.to_dict() for block in message.content]):
            raise RefusedError("not here")

    @guard
    def mask(self, session_id, message):
        return message.replace(content=[_masked(block) for block in message.content])


def _mask(text):
    return text.replace("#", "##").replace("secret", "#")


def _masked(block):
    if isinstance(block, TextBlock):
        return block.replace(text=_mask(block.text))
    if isinstance(block, ToolResultBlock):
        return block.replace(content=_mask(block.text))
    if isinstance(block, ToolUseBlock):
        return block.replace(input={name: _mask(value) for name, value in block.input.items()})
    return block


class Guarding(Plugin):
    """Has any function of a message as its guard."""

    def __init__(self, function):
        self.function = function

    @guard
    def check(self, session_id, message):
        return self.function(message)


async def texts(session):
    return [message.text for message in (await session.snapshot()).messages]


async def logged(session):
    """Return the log as text, without the pieces of replies."""
    return str([e.to_dict() for e in await session.history() if e.type != "reply_delta"])
