import anyio
import pytest

from examples.textual_chat import Chat
from statebus import Message, StateBus

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def shown(app, pilot, wanted):
    with anyio.fail_after(30):
        while wanted not in (text := str(app.query_one("#transcript").render())):
            await pilot.pause(0.01)
    return text


async def test_a_reply_streams_and_escape_stops_the_next(tmp_path):
    async with StateBus(tmp_path / "chat.db") as bus:
        app = Chat(bus)
        async with app.run_test() as pilot:
            await pilot.press("h", "i", "enter")
            assert await shown(app, pilot, "said: hi") == "user: hi\n\nassistant: You said: hi "
            app.query_one("Input").value = "again " * 2000
            await pilot.press("enter")
            await shown(app, pilot, "said: again")
            await pilot.press("escape")
            await shown(app, pilot, "(stopped)")
        messages = (await bus.session("chat").snapshot()).messages
    assert [m.interrupted for m in messages] == [False, False, False, True]


async def test_another_writers_markup_and_escapes_stay_text(tmp_path):
    async with StateBus(tmp_path / "chat.db") as bus, StateBus(tmp_path / "chat.db") as other:
        app = Chat(bus)
        async with app.run_test() as pilot:
            await other.session("chat").add_message(Message.user("[/bold] \x1b[2J end"))
            assert await shown(app, pilot, "end") == "user: [/bold]  [2J end"
