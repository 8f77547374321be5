"""Binary content: inline in a view, and an image or an attachment in the transcript."""

import base64
from collections.abc import Awaitable, Callable, Iterable

from statebus import Block, FileBlock, ImageBlock, Message, Session, ToolResultBlock, ToolUseBlock


async def for_transcript(session: Session, view: Message) -> Message:
    async def convert(block: Block) -> Block:
        if not isinstance(block, ImageBlock) or block.data is None:
            return block
        data = base64.urlsafe_b64decode(block.data)
        if str(block.media_type).startswith("image/"):
            return block.replace(data=data)
        return await session.attach(data, media_type=block.media_type)

    return await _converted(view, convert)


async def from_transcript(session: Session, message: Message) -> Message:
    async def convert(block: Block) -> Block:
        if isinstance(block, FileBlock) and block.data is not None:
            data = base64.urlsafe_b64encode(block.data).decode()
            return ImageBlock(data=data, media_type=block.media_type)
        if isinstance(block, ImageBlock) and block.data is not None:
            return block.replace(data=block.data.replace("+", "-").replace("/", "_"))
        if isinstance(block, ToolUseBlock) and _has_old_text(block):
            return block.replace(arguments=None, input_error=None)
        return block

    if message.attachments:
        (message,) = await session.load_attachments([message])
    return await _converted(message, convert)


def _has_old_text(call: ToolUseBlock) -> bool:
    """An edit of ``input`` may leave in place the text that it was first read from."""
    return call.arguments is not None and call.with_arguments(call.arguments).input != call.input


async def _converted(message: Message, convert: Callable[[Block], Awaitable[Block]]) -> Message:
    async def each(blocks: Iterable[Block]) -> tuple[Block, ...]:
        return tuple([await one(block) for block in blocks])

    async def one(block: Block) -> Block:
        if isinstance(block, ToolResultBlock) and not isinstance(block.content, str):
            return block.replace(content=await each(block.content))
        return await convert(block)

    content = await each(message.content)
    return message if content == message.content else message.replace(content=content)
