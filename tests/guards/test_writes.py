"""Guards on the writes that a caller makes itself, which a refusal stops."""

import json

import pytest

from statebus import Message, Plugin, StateBus, ToolUseBlock, Usage, blocking, guard
from statebus.errors import DuplicateMessageError, InvalidValueError, MisuseError, RefusedError
from statebus.formats.files import import_file
from statebus.integrations.openai_agents import StateBusSession
from statebus.plugins import AutoCompact
from tests.guards.support import Censor, Guarding, logged, texts

pytestmark = [pytest.mark.anyio, pytest.mark.embedded]


async def directly(session, message):
    await session.add_message(message)


async def in_update(session, message):
    await session.update(lambda state: state.add_message(message))


async def in_transaction(session, message):
    async with session.transaction() as state:
        state.add_message(message)


async def from_agents_sdk(session, message):
    await StateBusSession(session).add_items([{"role": "user", "content": message.text}])


@pytest.mark.parametrize("add", [directly, in_update, in_transaction, from_agents_sdk])
async def test_a_message_is_changed_or_refused_before_it_is_stored(session, add):
    with pytest.raises(RefusedError, match="not here") as refusal:
        await add(session, Message.user("banned"))
    assert (refusal.value.reason, await session.info()) == ("not here", None)
    await add(session, Message.user("a secret"))
    assert await texts(session) == ["a #"]
    assert "secret" not in await logged(session)


async def test_a_retry_does_nothing_with_the_original_or_with_what_was_stored(session):
    message = Message.user("secret")
    await session.add_message(message)
    await session.add_message(message)
    (stored,) = (await session.snapshot()).messages
    await session.add_message(stored)
    await session.replace_message(stored)
    await session.replace_message(message)
    with pytest.raises(DuplicateMessageError, match="other content"):
        await session.add_message(message.replace(content="more"))
    assert (stored.text, len(await session.history())) == ("#", 1)


async def test_a_replacement_is_guarded(session):
    await session.add_message(Message.user("Hi", id="m"))
    await session.replace_message("m", "a secret")
    with pytest.raises(RefusedError, match="not here"):
        await session.replace_message("m", "banned")
    assert await texts(session) == ["a #"]


async def test_a_refused_message_in_a_turn_closes_no_call(session):
    async with session.turn() as turn, turn.transaction() as state:
        state.add_message(Message.assistant([ToolUseBlock("f")]))
        with pytest.raises(RefusedError, match="not here"):
            state.add_message(Message.user("banned"))
    assert len((await session.snapshot()).pending_calls) == 1


async def test_copies_and_snapshots_are_not_guarded(bus, session, elsewhere):
    await elsewhere.add_message(Message.user("banned secret"))
    await bus.session("restored").restore(await session.history())
    for copy in await session.fork("fork"), bus.session("restored"):
        assert await texts(copy) == ["banned secret"]
    scratch = (await session.snapshot()).add_message(Message.user("banned"))
    assert scratch.messages[-1].text == "banned"


async def test_a_summary_is_changed_or_refused_and_its_usage_counted(session):
    def saying(text):
        return lambda messages: Message.assistant(text, usage=Usage(5, 1))

    for text in "abc":
        await session.add_message(Message.user(text))
    with pytest.raises(RefusedError, match="not here"):
        await session.compact(saying("banned"), keep=1)
    assert (await session.snapshot()).summary is None
    summary = await session.compact(saying("a secret"), keep=1)
    state = await session.snapshot()
    assert (summary.text, state.summary, state.usage) == ("a #", summary, Usage(10, 2))


@pytest.mark.parametrize("blanks", [False, True])
async def test_auto_compact_does_not_pay_again_and_again_for_refused_summaries(failures, blanks):
    def no_summary(message):
        if message.source.kind != "summary":
            return None
        if blanks:
            return message.replace(content="")
        raise RefusedError("no summaries")

    async def summarize(messages):
        return Message.assistant("Short", usage=Usage(1, 1))

    plugins = [Guarding(no_summary), AutoCompact(summarize, threshold=100, keep=1)]
    async with StateBus(plugins=plugins, count_tokens=lambda m: 50, on_error=failures) as bus:
        for text in "abc":
            await bus.session("s").add_message(Message.user(text))
            await bus.drain()
        state = await bus.session("s").snapshot()
    assert (state.summary, state.usage, len(failures)) == (None, Usage(2, 2), 2)


async def test_an_import_is_guarded_once_and_can_be_repeated(bus, session, elsewhere, tmp_path):
    def file_of(*said):
        rows = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(said)]
        (path := tmp_path / "chat.json").write_text(json.dumps(rows))
        return path

    await elsewhere.add_message(Message.user("old secret"))
    said = ["old secret", "new secret", "last secret"]
    for count, added in (2, 1), (2, 0), (3, 1):
        assert (await import_file(bus, file_of(*said[:count]), session_id="s")).added == added
    with pytest.raises(RefusedError, match=r"(?s)not here.*chat\.json"):
        await import_file(bus, file_of(*said, "fine", "banned"), session_id="s")
    assert await texts(session) == ["old secret", "new #", "last #"]


async def test_guards_run_in_order_and_see_what_other_plugins_write_at_either_end(target):
    class Writer(Plugin):
        async def start(self):
            await self.bus.session("s").add_message(Message.user("x"))

        stop = start

    class Signer(Plugin):
        @guard
        def second(self, session_id, message):
            raise AssertionError("overridden")

        @guard
        @staticmethod
        def third(session_id, message):
            return message.replace(content=f"{message.text} in {session_id}")

    class Override(Signer):
        def second(self, session_id, message):
            return message.replace(content=message.text + "2")

    first = Guarding(lambda message: message.replace(content=message.text + "1"))
    async with StateBus(target, plugins=[Writer(), first, Override()]):
        pass
    async with StateBus(target) as bus:
        assert await texts(bus.session("s")) == ["x12 in s"] * 2


async def later():
    pass


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda m: int(m.text), "invalid literal"),
        (lambda m: "text", "a Message or None, not str"),
        (lambda m: False, "a Message or None, not bool"),
        (lambda m: later(), "a Message or None, not coroutine"),
        (lambda m: m.replace(id="other"), "must keep"),
        (lambda m: m.replace(content="no call"), "must keep"),
        (lambda m: m.replace(content=m.tool_calls[0].replace(id="other")), "must keep"),
        (lambda m: m.replace(content=ToolUseBlock("g", id="c")), "must keep"),
    ],
)
async def test_a_guard_that_fails_refuses_the_message(function, cause, caplog):
    async with StateBus(plugins=[Guarding(function)]) as bus:
        message = Message.assistant(["private", ToolUseBlock("f", id="c")])
        with pytest.raises(RefusedError, match=r"Guarding\.check failed") as refusal:
            await bus.session("s").add_message(message)
        assert await bus.session("s").info() is None
    assert cause in str(refusal.value.__cause__) and cause in caplog.text
    assert "private" not in refusal.value.reason
    caplog.clear()


def test_an_unfit_guard_is_refused_at_once():
    class Async(Censor):
        async def mask(self, session_id, message):
            pass

    class Short(Plugin):
        @guard
        def check(self, message):
            pass

    with pytest.raises(MisuseError, match="later must be plain"):
        guard(later)
    with pytest.raises(MisuseError, match=r"Async\.mask must be plain"):
        StateBus(plugins=[Async()])
    with pytest.raises(MisuseError, match=r"must take \(self, session_id, message\)"):
        StateBus(plugins=[Short()])


def test_the_blocking_bus_has_guards_and_can_try_them():
    with blocking.StateBus(plugins=[Censor()]) as bus:
        assert bus.guarded("s", Message.user("secret")).text == "#"
        with pytest.raises(InvalidValueError, match="message: expected a Message"):
            bus.guarded("s", "secret")
        with pytest.raises(RefusedError, match="not here"):
            bus.session("s").add_message(Message.user("banned"))
        assert bus.sessions() == []
