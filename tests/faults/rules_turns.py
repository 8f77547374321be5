"""Rules of the state machine: turns, replies and tool calls."""

import functools

import pytest
from hypothesis import strategies as st

from statebus.errors import ToolStateError
from tests.engine.support import Gate, eventually
from tests.faults.machine import call_ids, flags, pick, picks, step, texts
from tests.faults.model import NOT_STARTED, OPEN, Line, secrets_in
from tests.faults.puppet import Failed, Puppet
from tests.faults.rules_writes import Writes


class Turns(Writes):
    @step(lambda model: not model.in_turn, if_busy=st.sampled_from(["wait", "reject", "interrupt"]))
    async def start_turn(self, if_busy):
        await self.take_turn(if_busy)

    async def take_turn(self, if_busy="wait"):
        if self.puppet:
            return
        self.puppet, self.puppet_side = Puppet(self.session.turn(if_busy)), self.side
        self.buses[self.side].spawn(self.puppet.run)
        await self.puppet.started.wait()
        self.model.in_turn = True

    @step(lambda model: model.in_turn, how=st.sampled_from(["return", "raise", "cancel", "abort"]))
    async def stop_turn(self, how):
        if how == "return" and self.model.draft is not None:
            await self.close_reply()
        ways = {
            "return": self.puppet.finish,
            "raise": functools.partial(self.puppet.finish, Failed()),
            "cancel": self.session.cancel,
            "abort": self.abort_turn,
        }
        await self.end_turn(ways[how])
        if how == "cancel":
            self.model.run = None

    @step(pieces=st.lists(texts, max_size=3))
    async def stream(self, pieces):
        async def is_stored():
            return (await self.cold.session(self.id).snapshot()).draft.text == draft.line.text

        await self.take_turn()
        if self.model.draft is None:
            self.model.draft = self.model.say(Line("assistant"), f"reply {next(self.numbers)}")
            await self.puppet.begin_reply(self.model.draft.id)
        draft, pieces = self.model.draft, [self.marked(piece) for piece in pieces]
        draft.line = draft.line._replace(text=draft.line.text + "".join(pieces))
        draft.secrets |= secrets_in(pieces)
        for piece in pieces:
            await self.puppet.reply.text(piece)
        await eventually(is_stored)

    @step(lambda model: model.draft is not None, ids=st.lists(call_ids, max_size=2))
    async def end_reply(self, ids):
        await self.close_reply(ids)

    async def close_reply(self, ids=()):
        reply, draft = self.puppet.reply, self.model.draft
        for id in ids:
            draft.secrets.add(secret := self.secret())
            await reply.tool_call("tool", {"q": secret}, id=id)
        await self.puppet.end_reply()
        if draft.line.text or ids:
            keys = [call.key for call in reply.tool_calls]
            draft.line = draft.line._replace(calls=tuple(zip(keys, ids, strict=True)))
            self.model.add(draft)
        self.model.draft = None

    @step(lambda model: model.with_status("pending", "allowed"), number=picks, submit=flags)
    async def start_call(self, number, submit):
        await self.take_turn()
        model = self.model
        key = pick(model.with_status("pending", "allowed"), number)
        if model.mode == "deny":
            await self.puppet.turn.run_tool(key, print)
            model.close(key, "denied")
        elif model.mode == "ask" and model.calls[key] == "pending":
            waiting = self.puppet.start_tool(key, print)
            await self.expect(key, "asking")
            waiting.cancel()
        elif submit:
            assert await self.puppet.turn.submit_tool(key)
            model.status[key] = "submitted"
        else:
            gate = self.gates[key] = Gate()

            async def tool(q):
                await gate()

            self.puppet.start_tool(key, tool)
            await gate.reached.wait()
            model.status[key] = "running"

    async def expect(self, key, status):
        async def has_it():
            record = (await self.cold.session(self.id).snapshot()).tool_calls[key]
            return (record.outcome or record.status) == status

        await eventually(has_it)
        self.model.status[key] = status

    @step(lambda model: model.with_status("running"), number=picks)
    async def let_a_tool_return(self, number):
        key = pick(self.model.with_status("running"), number)
        self.gates[key].open()
        await self.expect(key, "success")
        self.model.close(key, "success")

    @step(lambda model: model.calls, number=picks, how=st.sampled_from(["approve", "deny", "end"]))
    async def answer_call(self, number, how):
        model, key = self.model, pick(self.model.calls, number)
        if how == "end":
            text = self.secret() if model.calls[key] in OPEN else "too late"
            await self.session.finish_tool(key, text, is_error=True)
            if model.calls[key] in OPEN:
                model.close(key, "error", text)
        elif model.calls[key] not in (NOT_STARTED if how == "deny" else ("pending", "asking")):
            with pytest.raises(ToolStateError):
                await getattr(self.session, how)(key)
        elif how == "deny":
            await self.session.deny(key)
            model.close(key, "denied")
        else:
            await self.session.approve(key)
            model.status[key] = "allowed"
