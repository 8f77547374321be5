"""Random sequences of every public write, against a simple model. STATEBUS_LONG=1 runs many."""

import collections
import contextlib
import functools
from dataclasses import dataclass

import anyio
import anyio.from_thread
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, run_state_machine_as_test

from statebus import Bucket, ImmutableState, Message, Task, ToolUseBlock, Usage
from statebus.errors import MisuseError, ToolStateError
from statebus.events import UnknownEvent
from statebus.stores import MemoryStore
from tests.engine.support import LONG, Gate, cancelled_at, eventually, ways_to_cancel
from tests.faults.machine import Machine, step
from tests.faults.model import NOT_STARTED, OPEN, Line, Model, line_of
from tests.faults.puppet import Failed, Puppet
from tests.loop.support import check_window

texts = st.text(st.characters(exclude_categories=["Cs"]), max_size=8)
keys = st.sampled_from("abc")
call_ids = st.sampled_from(["one", "two"])
picks = st.integers(0, 99)
flags = st.booleans()
scalars = st.none() | flags | st.integers() | texts | st.binary(max_size=3) | st.dates()
values = scalars | st.lists(scalars, max_size=2) | st.dictionaries(texts, scalars, max_size=2)


@dataclass
class Profile:
    name: str


PROFILE = Bucket("profile", Profile)


def pick(items, number):
    return list(items)[number % len(items)]


class Writes(Machine):
    def writer(self, in_turn):
        return self.puppet.turn if in_turn and self.puppet else self.session

    def message_at(self, number):
        index = number % len(self.model.lines)
        return index, self.state.messages[index]

    @step(role=st.sampled_from(["user", "user", "assistant", "system"]), text=texts, in_turn=flags)
    async def add_message(self, role, text, in_turn):
        await self.writer(in_turn).add_message(Message(role, text))
        if in_turn and self.puppet and role == "user":
            for key in self.model.with_status(*NOT_STARTED):
                self.model.close(key, "not_run")
        self.model.add(Line(role, text))

    @step(ids=st.lists(call_ids, min_size=1, max_size=3))
    async def add_calls(self, ids):
        await self.ask_for(ids)

    async def ask_for(self, ids):
        message = Message.assistant([ToolUseBlock("tool", id=id) for id in ids])
        await self.session.add_message(message)
        self.model.add(line_of(message))

    @step(call_id=call_ids)
    async def add_result(self, call_id):
        key, message = self.model.nearest_open(call_id), Message.tool_result(call_id, "ok")
        with contextlib.nullcontext() if key else pytest.raises(ToolStateError):
            await self.session.add_message(message)
            self.unnamed[message.id] = key
            self.model.close(key, "success")

    @step(lambda model: model.lines, number=picks, text=texts, what=st.integers(0, 3))
    async def edit(self, number, text, what):
        index, message = self.message_at(number)
        if what == 0:
            await self.session.add_message(message)
        elif what == 1:
            self.model.pinned[index] ^= True
            await self.session.pin_message(message.id, self.model.pinned[index])
        elif what == 2 and not (message.tool_calls or message.tool_results):
            await self.session.replace_message(message.id, text)
            self.model.lines[index] = self.model.lines[index]._replace(text=text)
        else:
            await self.session.remove_message(message.id)
            self.model.remove(index)

    @step(lambda model: len(model.lines) > 2, number=picks, drop=flags, in_turn=flags)
    async def rewind(self, number, drop, in_turn):
        index, message = self.message_at(number)
        await self.writer(in_turn).rewind(message.id, drop=drop)
        if not in_turn:
            await self.abort_turn()
            self.model.end_turn()
        while len(self.model.lines) > index + (not drop):
            self.model.remove(-1)

    @step(lambda model: len(model.lines) > 2, keep=st.integers(0, 3))
    async def compact(self, keep):
        await self.session.compact(lambda messages: "In short", keep)

    @step(key=keys, value=values, scope=st.sampled_from(["session", "turn", None]), in_turn=flags)
    async def change_variable(self, key, value, scope, in_turn):
        model, writer = self.model, self.writer(in_turn)
        refused = scope == "turn" and not model.in_turn
        with pytest.raises(MisuseError) if refused else contextlib.nullcontext():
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
        message, returned = Message.user(text), []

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
            self.model.add(Line("user", text))
            self.model.variables["pair"] = message.id

    @step(lambda model: len(model.lines) > 3 and "churn" not in model.variables)
    async def outgrow_a_checkpoint(self):
        await self.session.update(lambda s: [s.set_variable("churn", n) for n in range(1100)])
        self.model.variables["churn"] = 1099

    @step(lambda model: len(model.lines) > 3, delete=flags)
    async def clear(self, delete):
        await (self.session.delete() if delete else self.session.reset())
        await self.abort_turn()
        self.model.reset()
        if delete:
            self.model, self.fold = Model(), ImmutableState(self.id)

    @step(lambda model: model.lines and "churn" not in model.variables)
    async def fork_and_restore(self):
        fork = await self.session.fork("fork")
        state = await fork.snapshot()
        assert state.messages[: len(self.state.messages)] == self.state.messages[:]
        assert (state.turn_id, state.draft) == (None, None)
        check_window(state)
        events = await fork.history()
        await fork.delete()
        await fork.restore(events)
        assert await fork.snapshot() == state
        await fork.delete()


class Loop(Writes):
    @initialize(calls=st.integers(0, 3))
    def begin(self, calls):
        """Start near the deep states, which short runs would seldom reach from nothing."""
        for machine in self.machines if calls else ():
            machine.call(machine.take_turn)
            machine.call(machine.ask_for, ["one"] * calls)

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

    @step(pieces=st.lists(texts, max_size=3))
    async def stream(self, pieces):
        async def is_stored():
            return (await self.cold.snapshot()).draft.text == self.model.draft

        await self.take_turn()
        if self.model.draft is None:
            await self.puppet.begin_reply()
        self.model.draft = (self.model.draft or "") + "".join(pieces)
        for piece in pieces:
            await self.puppet.reply.text(piece)
        await eventually(is_stored)

    @step(lambda model: model.draft is not None, ids=st.lists(call_ids, max_size=2))
    async def end_reply(self, ids):
        await self.close_reply(ids)

    async def close_reply(self, ids=()):
        reply, text = self.puppet.reply, self.model.draft
        for id in ids:
            await reply.tool_call("tool", id=id)
        await self.puppet.end_reply()
        if text or ids:
            keys = [call.key for call in reply.tool_calls]
            self.model.add(Line("assistant", text, calls=tuple(zip(keys, ids, strict=True))))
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
            model.calls[key] = "submitted"
        else:
            self.gates[key] = Gate()
            self.puppet.start_tool(key, self.gates[key])
            await self.gates[key].reached.wait()
            model.calls[key] = "running"

    async def expect(self, key, status):
        async def has_it():
            record = (await self.cold.snapshot()).tool_calls[key]
            return (record.outcome or record.status) == status

        await eventually(has_it)
        self.model.calls[key] = status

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
            await self.session.finish_tool(key, "failed", is_error=True)
            if model.calls[key] in OPEN:
                model.close(key, "error")
        elif model.calls[key] not in (NOT_STARTED if how == "deny" else ("pending", "asking")):
            with pytest.raises(ToolStateError):
                await getattr(self.session, how)(key)
        elif how == "deny":
            await self.session.deny(key)
            model.close(key, "denied")
        else:
            await self.session.approve(key)
            model.calls[key] = "allowed"


def run_machine(target, loop_name, twin=None):
    counts = collections.Counter()
    options = settings(
        max_examples=100 if LONG else 5,
        stateful_step_count=60 if LONG else 35,
        derandomize=not LONG,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # Shrinking real tasks' runs is slow, and seldom repeats them.
        suppress_health_check=list(HealthCheck),
    )
    with anyio.from_thread.start_blocking_portal(loop_name) as portal:
        run_state_machine_as_test(lambda: Loop(portal, target, counts, twin), settings=options)
    print(f"{counts.total()} steps: {dict(counts)}")
    return counts


@pytest.mark.timeout(3600 if LONG else 180)
def test_the_live_reopened_folded_and_followed_states_match_the_model(target, loop_name):
    assert run_machine(target, loop_name).total() > 50


@pytest.mark.timeout(3600 if LONG else 180)
def test_memory_and_sqlite_behave_alike(tmp_path):
    counts = run_machine(MemoryStore(), "asyncio", twin=str(tmp_path / "twin.db"))
    assert counts["compared with its twin"] > 50
