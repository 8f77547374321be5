from statebus.blocking import StateBus


def test_a_turn_is_cancelled_from_another_bus_on_every_store(bus, target):
    with StateBus(target) as other, bus.session("a").turn() as turn, turn.reply() as reply:
        reply.text("Half")
        assert other.session("a").cancel()
        while True:
            reply.text("")
    assert turn.cancelled
    assert bus.session("a").snapshot().messages[0].text == "Half"
