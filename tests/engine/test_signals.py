import gc

import pytest

from statebus import Message, StateBus, ToolUseBlock, signals
from tests.engine.support import increment

pytestmark = [pytest.mark.anyio, pytest.mark.embedded]


async def test_each_signal_has_the_bus_as_sender_and_follows_the_subscriptions(bus, session):
    def receiver(sender, event):
        order.append((sender, event.type))

    order, call = [], ToolUseBlock("search")
    names = ["message_added", "message_added", "tool_executed", "variable_changed", "state_reset"]
    for name in names:
        getattr(signals, name).connect(receiver, sender=bus)
    bus.subscribe(lambda event: order.append("subscription"))
    await session.add_message(Message.assistant([call]))
    await session.add_message(Message.tool_result(call.id, "ok"))
    await session.update(increment)
    await session.reset()
    assert order == [item for name in names for item in ("subscription", (bus, name))]


async def test_a_receiver_of_one_bus_does_not_hear_another(bus, elsewhere):
    heard = []
    with signals.variable_changed.connected_to(lambda _, event: heard.append(event), sender=bus):
        await elsewhere.update(increment)
    assert heard == []


async def test_receivers_are_weak_and_can_be_muted(bus, session):
    def receiver(sender, event):
        heard.append(event.seq)

    heard = []
    signals.variable_changed.connect(receiver, sender=bus)
    with signals.variable_changed.muted():
        await session.update(increment)
    await session.update(increment)
    del receiver
    gc.collect(0)
    await session.update(increment)
    assert heard == [2]


async def test_a_receiver_that_raises_stops_no_other(target, failures):
    def make(index):
        def receiver(sender, event):
            heard.append(index)
            raise ValueError(index)

        return receiver

    heard, receivers = [], [make(index) for index in range(3)]
    async with StateBus(target, on_error=failures) as bus:
        for receiver in receivers:
            signals.variable_changed.connect(receiver, sender=bus)
        assert await bus.session("s").update(increment) == 1
    assert sorted(heard) == sorted(error.args[0] for error, _ in failures) == [0, 1, 2]
