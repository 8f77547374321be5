"""Rules of the state machine: attachments and packing."""

import pytest
from hypothesis import strategies as st

from statebus import FileBlock, Message
from statebus.errors import InvalidValueError
from tests.faults.machine import Machine, flags, pick, picks, step

ways = st.sampled_from(["add", "queue", "steer"])


class Storage(Machine):
    @step(lambda model: model.path, size=st.integers(0, 300), use=flags, way=ways)
    async def attach(self, size, use, way):
        id = await self.upload(size)
        if use:
            await self.say_with(id, way)

    async def upload(self, size):
        content = f"file {next(self.numbers)}".encode().ljust(size)
        block = await self.session.attach(content, name="notes.txt")
        self.contents[block.id] = content
        self.model.uploads.add(block.id)
        return block.id

    @step(lambda model: model.readable or model.gone, number=picks, way=ways)
    async def use_a_file_again(self, number, way):
        """That works for as long as any session has it."""
        id = pick(self.contents, number) if self.contents else "unknown"
        if any(id in log.model.readable for log in self.logs):
            await self.say_with(id, way)
        else:
            with pytest.raises(InvalidValueError, match="attach"):
                await self.say_with(id, way)

    async def say_with(self, id, way):
        size = len(self.contents.get(id, b""))
        message = Message.user([self.secret(), FileBlock(id, media_type="text/plain", size=size)])
        if way == "add":
            await self.session.add_message(message)
            self.model.add(self.model.note(message))
        else:
            assert await self.session.send(message, way)
            self.model.send(self.model.note(message), way)

    @step(lambda model: model.said)
    async def pack(self):
        store = self.bus.store
        while store.can_pack and await store.pack(0, 10):
            pass
        for log in self.logs:
            events = log.events
            await log.read_again(self.cold)
            assert log.events == events
