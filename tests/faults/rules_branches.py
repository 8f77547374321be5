"""Rules of the state machine: cutting messages off, and bringing them back."""

import pytest

from statebus.errors import InvalidValueError
from tests.faults.machine import Machine, flags, pick, picks, step
from tests.faults.model import NOT_STARTED


class Branches(Machine):
    async def stop_for_cut(self, in_turn):
        """A cut ends the turn and the run, unless the turn makes it. Returns whether it did."""
        if in_turn and self.puppet:
            return False
        await self.abort_turn()
        self.model.end_turn()
        self.model.run = None
        return True

    @step(lambda model: len(model.path) > 1, number=picks, drop=flags, in_turn=flags)
    async def rewind(self, number, drop, in_turn):
        node = pick(self.model.path, number)
        await self.writer(in_turn).rewind(node.id, drop=drop)
        await self.stop_for_cut(in_turn)
        self.model.cut(self.model.path.index(node) + (not drop))

    @step(lambda model: model.path, number=picks, last=flags, in_turn=flags)
    async def regenerate(self, number, last, in_turn):
        await self.ask_again(None if last else pick(self.model.path, number), in_turn)

    async def ask_again(self, node, in_turn):
        model, writer = self.model, self.writer(in_turn)
        before = model.path[: model.path.index(node) + 1] if node else model.path
        question = next((one for one in reversed(before) if one.speaks), None)
        if question is None or question.line.erased:
            with pytest.raises(InvalidValueError, match="is erased" if question else "no question"):
                await writer.regenerate(node and node.id)
            return
        assert (await writer.regenerate(node and node.id)).id == question.id
        if await self.stop_for_cut(in_turn):
            model.run = question.id
        model.cut(model.path.index(question) + 1)
        model.give_up(model.with_status(*NOT_STARTED, "submitted"))

    @step(lambda model: model.cut_off, number=picks, in_turn=flags)
    async def switch(self, number, in_turn):
        node = pick(self.model.cut_off, number)
        await self.writer(in_turn).switch_to(node.id)
        await self.stop_for_cut(in_turn)
        self.model.switch_to(node)
        await self.session.switch_to(node.id)  # It is in the transcript, so this does nothing.
