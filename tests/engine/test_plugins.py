import anyio
import attrs
import pytest

from statebus import Message, Plugin, StateBus, on, signals
from statebus.errors import InvalidValueError, SetupError, SubscriberTimeoutError
from statebus.events import Event, MessageAdded, StateReset, UnknownEvent, VariableChanged
from tests.engine.support import Tapped, eventually, increment, reopened

pytestmark = [pytest.mark.anyio, pytest.mark.embedded]


@attrs.frozen
class Titled(Event):
    type = "titler.titled"
    title: str
    words: object = None


class Titler(Plugin):
    @on(MessageAdded)
    async def title(self, event):
        session = self.bus.session(event.session_id)
        await session.set_variable(self.key("title"), event.message.text)
        await session.emit(Titled(event.message.text))


class Diary(Plugin):
    def __init__(self, label, lines):
        self.label, self.lines = label, lines

    async def start(self):
        self.lines.append(f"{self.label} starts")

    async def stop(self):
        self.lines.append(f"{self.label} stops")

    @on()
    async def hear(self, event):
        await anyio.sleep(0)
        self.lines.append(f"{self.label} hears {event.seq}")


class Farewell(Plugin):
    async def stop(self):
        await self.bus.session("s").update(increment)


async def test_a_plugin_writes_variables_and_events_of_its_own(target):
    titler, heard = Titler(), []
    async with StateBus(target, plugins=[titler]) as bus:
        bus.subscribe(heard.append, Titled)
        await bus.session("s").add_message(Message.user("Otters"))
    state = await reopened(target)
    assert dict(state.variables) == {"titler:title": "Otters"}
    assert titler.variables(state) == {"title": "Otters"}
    assert [(event.title, event.seq) for event in heard] == [("Otters", 3)]


async def test_hooks_surround_the_events_and_stop_in_reverse():
    lines = []
    async with StateBus(plugins=[Diary("a", lines), Diary("b", lines)]) as bus:
        await bus.session("s").update(increment)
    assert lines[:2] + lines[4:] == ["a starts", "b starts", "b stops", "a stops"]
    assert sorted(lines[2:4]) == ["a hears 1", "b hears 1"]


async def test_a_stop_hook_may_write_and_no_plugin_hears_anything_after_its_own(target):
    lines = []
    async with StateBus(target, plugins=[Diary("a", lines), Farewell(), Diary("b", lines)]):
        pass
    assert (await reopened(target)).seq == 1
    assert lines == ["a starts", "b starts", "b stops", "a hears 1", "a stops"]


async def test_a_plugin_stops_only_once_its_handler_has_returned(target):
    class Slow(Diary):
        async def hear(self, event):
            await eventually(lambda: not self.bus.stats().subscribers)
            await anyio.sleep(0.01)
            await super().hear(event)

    lines = []
    async with StateBus(target, plugins=[Slow("a", lines), Farewell()]):
        pass
    assert lines == ["a starts", "a hears 1", "a stops"]


async def test_a_plugin_that_fails_to_start_hears_nothing_more(target):
    class Broken(Plugin):
        async def start(self):
            self.bus.subscribe(self.hear, durable="broken")
            raise KeyError("mine")

        async def hear(self, event):
            heard.append(event)

    heard = []
    async with StateBus(target, plugins=[Farewell()]):
        pass
    with pytest.raises(KeyError, match="mine"):
        async with StateBus(target, plugins=[Broken()]):
            pass
    assert (heard, (await reopened(target)).seq) == ([], 1)


async def test_a_start_that_fails_stops_the_earlier_plugins_and_closes_the_store():
    class Broken(Diary):
        async def start(self):
            raise KeyError("mine")

    lines, store = [], Tapped()
    with pytest.raises(KeyError, match="mine"):
        async with StateBus(store, plugins=[Diary("a", lines), Broken("b", lines)]):
            lines.append("entered")
    assert (lines, store.calls["close"]) == (["a starts", "a stops"], 1)


async def test_a_stop_that_fails_is_reported_and_the_others_still_stop(failures):
    class Broken(Plugin):
        def stop(self):
            raise KeyError

    lines = []
    async with StateBus(plugins=[Diary("a", lines), Broken()], on_error=failures):
        pass
    assert (lines[-1], failures.kinds) == ("a stops", [KeyError])


async def test_a_stop_that_hangs_is_named_at_the_deadline(failures):
    class Stuck(Plugin):
        async def stop(self):
            await anyio.sleep(5)

    lines = []
    async with StateBus(
        plugins=[Diary("a", lines), Stuck()], on_error=failures, close_timeout=0.02
    ):
        pass
    assert (lines[-1], failures.kinds) == ("a stops", [SubscriberTimeoutError])
    assert "Stuck" in str(failures[0][0])


async def test_marks_add_up_and_an_override_inherits_them():
    class Base(Plugin):
        @on(VariableChanged)
        @on(StateReset)
        def hear(self, event):
            heard.append("base")

    class Derived(Base):
        def hear(self, event):
            heard.append(event.type)

    heard = []
    async with StateBus(plugins=[Derived()]) as bus:
        await bus.session("s").update(increment)
        await bus.session("s").add_message(Message.user("Hello"))
        await bus.session("s").reset()
    assert heard == ["variable_changed", "state_reset"]


def test_a_plugin_loads_by_its_entry_point_name_and_only_if_named(tmp_path, monkeypatch):
    folder = tmp_path / "titles-1.0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: titles\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(
        f"[statebus.plugins]\ntitler = {__name__}:Titler\nbroken = no_such_module:Plugin\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert StateBus().plugins == ()
    assert [plugin.name for plugin in StateBus(plugins=["titler"]).plugins] == ["titler"]
    with pytest.raises(SetupError, match=r"'titlr'.*titler"):
        StateBus(plugins=["titlr"])
    with pytest.raises(SetupError, match=r"'broken'.*no_such_module"):
        StateBus(plugins=["broken"])
    with pytest.raises(InvalidValueError, match="Plugin object"):
        StateBus(plugins=[Titler])


async def test_own_events_are_frozen_stored_and_signalled_and_change_no_state(bus, session):
    words, heard = ["sea", b"otter"], []
    with signals.signal("titler.titled").connected_to(lambda _, event: heard.append(event), bus):
        await session.emit(Titled("Otters", words))
    words.clear()
    assert await session.history() == heard
    assert (type(heard[0]), heard[0].words) == (Titled, ["sea", b"otter"])
    state = await session.snapshot()
    assert (state.seq, list(state.messages), dict(state.variables)) == (1, [], {})


async def test_an_event_whose_class_is_unknown_loads_with_its_data(session, elsewhere):
    await session.emit(UnknownEvent("absent.noted", {"n": 2**70}))
    (event,) = await elsewhere.history()
    assert (type(event), event.type, event.data) == (UnknownEvent, "absent.noted", {"n": 2**70})


async def test_emit_refuses_core_events_and_bad_values(session):
    for event in (StateReset(), UnknownEvent("state_reset"), Titled("t", {1, 2}), "titler.titled"):
        with pytest.raises(InvalidValueError):
            await session.emit(event)
    assert await session.history() == []
