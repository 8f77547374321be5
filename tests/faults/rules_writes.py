"""Rules of the state machine: the transcript, values, tasks and whole sessions."""

import contextlib
from dataclasses import dataclass

import pytest
from hypothesis import strategies as st

from statebus import Bucket, Message, MessageWindow, Task, ToolUseBlock, Usage
from statebus.errors import InvalidValueError, MisuseError, ToolStateError
from statebus.events import UnknownEvent
from tests.engine.support import cancelled_at, ways_to_cancel
from tests.faults.machine import Machine, call_ids, flags, pick, picks, step, texts
from tests.faults.model import secrets_in
from tests.faults.puppet import Failed
from tests.loop.support import check_window

keys = st.sampled_from("abc")
scalars = st.none() | flags | st.integers() | texts | st.binary(max_size=3) | st.dates()
values = scalars | st.lists(scalars, max_size=2) | st.dictionaries(texts, scalars, max_size=2)


@dataclass
class Profile:
    name: str


PROFILE = Bucket("profile", Profile)


class Writes(Machine):
    @step(role=st.sampled_from(["user", "user", "assistant", "system"]), text=texts, in_turn=flags)
    async def add_message(self, role, text, in_turn):
        message, model = Message(role, self.marked(text)), self.model
        await self.writer(in_turn).add_message(message)
        (model.add_in_turn if in_turn and self.puppet else model.add)(model.note(message))

    @step(ids=st.lists(call_ids, min_size=1, max_size=3))
    async def add_calls(self, ids):
        await self.ask_for(ids)

    async def ask_for(self, ids):
        message = Message.assistant(
            [ToolUseBlock("tool", {"q": self.secret()}, id=id) for id in ids]
        )
        await self.session.add_message(message)
        self.model.add(self.model.note(message))

    @step(call_id=call_ids)
    async def add_result(self, call_id):
        key, text = self.model.nearest_open(call_id), self.secret()
        message = Message.tool_result(call_id, text)
        with contextlib.nullcontext() if key else pytest.raises(ToolStateError):
            await self.session.add_message(message)
            self.unnamed[message.id] = key
            self.model.close(key, "success", text)

    @step(lambda model: model.path, number=picks, text=texts, what=st.integers(0, 3))
    async def edit(self, number, text, what):
        node, message = pick(self.model.path, number), pick(self.state.messages, number)
        if what == 0:
            await self.session.add_message(message)
        elif what == 1:
            node.pinned ^= True
            await self.session.pin_message(node.id, node.pinned)
        elif what == 2 and not (node.line.calls or node.line.answers):
            text = self.marked(text) or " "
            await self.session.replace_message(node.id, text)
            node.line = node.line._replace(text=text, files=(), erased=False)
            node.secrets |= secrets_in(text)
        else:
            await self.session.remove_message(node.id)
            self.model.remove(node)

    @step(lambda model: len(model.path) > 2, keep=st.integers(0, 3))
    async def compact(self, keep):
        """The summary repeats every secret that it is shown, so it must go with any of them."""

        def summarize(messages):
            return " ".join(["In short:", *sorted(secrets_in([m.to_dict() for m in messages]))])

        await self.session.compact(summarize, keep)
        self.model.has_compacted = True

    @step(key=keys, value=values, scope=st.sampled_from(["session", "turn", None]), in_turn=flags)
    async def change_variable(self, key, value, scope, in_turn):
        model, writer = self.model, self.writer(in_turn)
        outcome = contextlib.nullcontext()
        if scope == "turn" and not model.in_turn:
            outcome = pytest.raises(MisuseError)
        elif scope == "turn" and key in model.variables.keys() - model.scoped:
            outcome = pytest.raises(InvalidValueError, match="would go with the turn")
        with outcome:
            if scope is None:
                await writer.delete_variable(key)
                model.variables.pop(key, None)
            else:
                await writer.set_variable(key, value, scope=scope)
                model.variables[key] = value
            model.scoped = model.scoped | {key} if scope == "turn" else model.scoped - {key}

    @step(key=keys, value=scalars, text=texts, mode=st.sampled_from(["allow", "ask", "deny"]))
    async def change_settings(self, key, value, text, mode):
        model, session = self.model, self.session
        await session.set_metadata({key: value})
        await session.set_tool_context(cwd=key)
        await session.set_permissions(mode=mode)
        await session.set_bucket(PROFILE, Profile(text))
        await session.record_usage(Usage(3, 1))
        await session.emit(UnknownEvent("test.noted", {"value": value}))
        merged = model.metadata | {key: value}
        model.metadata = {key: value for key, value in merged.items() if value is not None}
        model.variables[PROFILE.key] = {"version": 1, "data": {"name": text}}
        model.cwd, model.mode, model.spent = key, mode, model.spent + 3

    @step(id=keys)
    async def advance_task(self, id):
        tasks = self.model.tasks
        if id not in tasks:
            await self.session.add_task(Task("Do it", id=id, blocked_by=list(tasks)))
            tasks[id] = "pending"
        elif tasks[id] == "pending":
            await self.session.update_task(id, status="completed")
            tasks[id] = "completed"
        else:
            await self.session.remove_task(id)
            del tasks[id]

    @step(transaction=flags, fails=flags, way=picks, point=st.integers(0, 3), text=texts)
    async def write_a_pair(self, transaction, fails, way, point, text):
        """It may raise halfway, and is cancelled if it awaits often enough."""
        message, returned = Message.user(self.marked(text)), []

        def change(state):
            state.add_message(message)
            state.set_variable("pair", message.id)
            if fails:
                raise Failed

        async def write():
            with contextlib.suppress(Failed):
                if transaction:
                    async with self.session.transaction() as state:
                        change(state)
                else:
                    await self.session.update(change)
                returned.append(True)

        point += 99 * self.is_paired  # Memory and SQLite await in different places.
        await cancelled_at(pick(ways_to_cancel(), way), point, write)
        stored = await self.session.update(lambda state: state.variables.get("pair") == message.id)
        assert bool(returned) <= stored <= (not fails)
        if stored:
            self.model.add(self.model.note(message))
            self.model.variables["pair"] = message.id

    @step(lambda model: len(model.path) > 3 and "churn" not in model.variables)
    async def outgrow_a_checkpoint(self):
        await self.session.update(lambda s: [s.set_variable("churn", n) for n in range(1100)])
        self.model.variables["churn"] = 1099

    @step(lambda model: len(model.path) > 3, delete=flags)
    async def clear(self, delete):
        if delete:
            await self.delete(self.log)
        else:
            await self.session.reset()
            await self.abort_turn()
            self.model.reset()

    @step(lambda model: model.path and "churn" not in model.variables)
    async def fork_and_restore(self):
        fork = await self.session.fork("fork")
        state = await fork.snapshot()
        assert state.messages[: len(self.state.messages)] == self.state.messages[:]
        assert (state.turn_id, state.draft) == (None, None)
        check_window(state, MessageWindow(max_bytes=0))
        events = await fork.history()
        await fork.delete()
        await fork.restore(events)
        assert await fork.snapshot() == state
        await fork.delete()
