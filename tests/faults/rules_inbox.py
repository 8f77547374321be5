"""Rules of the state machine: sending messages, and the turns and workers that take them."""

import functools

import pytest
from hypothesis import strategies as st

from statebus import Message, ToolUseBlock
from statebus.errors import DuplicateMessageError, InvalidValueError
from statebus.formats import anthropic
from statebus.plugins import Worker
from tests.engine.support import eventually
from tests.faults.machine import flags, pick, picks, step, texts
from tests.faults.model import OPEN, secrets_in
from tests.faults.rules_turns import Turns
from tests.loop.support import check_anthropic

modes = st.sampled_from(["queue", "steer", "interrupt"])


class Inbox(Turns):
    @step(text=texts, ways=st.lists(modes, min_size=1, max_size=3))
    async def send(self, text, ways):
        if not text.strip():
            with pytest.raises(InvalidValueError, match="it is empty"):
                await self.session.send(Message.user(text), ways[0])
        for mode in ways:
            await self.send_new(text + self.secret(), mode)

    async def send_new(self, content, mode):
        message = Message.user(content)

        async def send():
            assert await self.session.send(message, mode)

        await (self.end_turn(send) if mode == "interrupt" and self.puppet else send())
        self.model.send(self.model.note(message), mode)
        if mode == "interrupt":
            self.model.run = None

    @step(lambda model: model.sent, number=picks, mode=modes, same=flags)
    async def send_again(self, number, mode, same):
        """It changes nothing, and does not interrupt, wherever the first one has gone."""
        model, node = self.model, pick(self.model.sent, number)
        same = same and node.line.text.strip() and not node.line.files
        message = Message.user(node.line.text if same else self.secret(), id=node.id)
        if not (same or node.line.erased) and (node in model.inbox or node in model.path):
            with pytest.raises(DuplicateMessageError, match="with other content"):
                await self.session.send(message, mode)
        else:
            assert not await self.session.send(message, mode)

    @step(lambda model: model.sent, number=picks)
    async def withdraw(self, number):
        node = pick(self.model.sent[::-1], number)
        assert await self.session.withdraw(node.id) == bool(self.model.inbox.pop(node, None))

    @step(lambda model: model.inbox)
    async def take_in_a_turn(self):
        await self.take_turn()
        await self.puppet.turn.add_message(self.state.inbox[0])
        self.model.add_in_turn(next(iter(self.model.inbox)))

    @step(lambda model: model.run and not model.in_turn)
    async def stop_run(self):
        assert await self.session.cancel()
        self.model.run = None

    @step(lambda model: model.inbox or model.run, with_tools=flags)
    async def run_a_worker(self, with_tools):
        await self.work(with_tools)

    async def work(self, with_tools):
        """Open a bus with a worker, until it has answered everything or waits for a person."""
        model = self.model
        if self.puppet:
            await self.end_turn(self.abort_turn)
        if model.run:
            await self.unblock_run()
        script = list(self.predict_replies(with_tools))

        async def has_finished():
            state = await self.cold.session(self.id).snapshot()
            found = len(state.messages), state.run_id, state.turn_id, len(state.open_calls)
            expected = len(model.path), model.run, None, len(model.with_status(*OPEN))
            is_waiting = state.has_awaiting_tool_calls or not model.run
            return self.failures or (found == expected and is_waiting)

        worker = Worker(functools.partial(self.agent, script), retries=0)
        async with self.new_bus(self.target, plugins=[worker]):
            await eventually(has_finished)
        assert not self.failures
        assert not script

    async def agent(self, script, turn):
        async for window in turn.steps({"tool": lambda q: "done"}):
            check_anthropic(anthropic.to_request(window))
            assert window[-1].role == "user"
            assert not secrets_in([message.to_dict() for message in window]) & self.model.gone
            assert all(
                file.data == self.contents[file.id] for m in window for file in m.attachments
            )
            message = script.pop(0)
            if message.tool_calls:
                await turn.add_message(message)
            else:
                async with turn.reply(id=message.id) as reply:
                    await reply.text(message.text)

    async def unblock_run(self):
        """Approve what the run waits for. Stop it if other steps have left it hard to predict."""
        model = self.model
        open_keys = model.with_status(*OPEN)
        *_, before, last = [None, None, *(node.line for node in model.path)]
        if last and open_keys:
            goes_on = [key for key, _ in last.calls] == open_keys and len(open_keys) == 1
            goes_on = goes_on and model.calls[open_keys[0]] != "submitted"
        elif last and last.answers:
            goes_on = before and last.answers in dict(before.calls)
        else:
            goes_on = last and last.role == "user" and last.text.strip()
        if not goes_on:
            assert await self.session.cancel()
            model.run = None
        for key in model.with_status("asking") if goes_on else ():
            await self.session.approve(key)
            model.status[key] = "allowed"

    def predict_replies(self, with_tools):
        """Take the model through the runs, and yield each reply that the agent is to give."""
        model = self.model
        while model.run or model.inbox:
            if not model.run:
                model.give_up(model.with_status("submitted"))
                model.add_in_turn(question := next(iter(model.inbox)))
                model.run = question.id
            for key in model.with_status(*OPEN):
                if model.mode == "ask" and model.status[key] == "pending":
                    model.status[key] = "asking"
                    return
                model.close(key, "denied" if model.mode == "deny" else "success")
            for node in [node for node, mode in model.inbox.items() if mode == "steer"]:
                model.add_in_turn(node)
            if with_tools and model.path[-1].speaks:
                reply = Message.assistant([ToolUseBlock("tool", {"q": self.secret()}, id="one")])
            else:
                reply, model.run = Message.assistant(self.secret()), None
            model.add(model.note(reply))
            yield reply
