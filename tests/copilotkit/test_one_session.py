import anyio
import pytest

from statebus import Message, Snapshot, StateBus
from tests.copilotkit.support import said

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("mode", ["inbox"])
async def test_one_sqlite_session_is_live_in_the_ai_sdk_copilotkit_and_python(open_site, tmp_path):
    """Each has a bus of its own on the file, and sees each one's reply while it is half written."""
    sdk = await (await open_site()).loaded(sdk=True)
    copilot = await (await open_site(works=False)).loaded()
    async with StateBus(str(tmp_path / "chat.db")) as bus, bus.session("s").follow() as feed:
        session, state, texts = bus.session("s"), None, []

        async def python_sees(expected):
            nonlocal state
            with anyio.fail_after(30):
                async for item in feed:
                    state = item.state if isinstance(item, Snapshot) else state.apply(item)
                    if [m.text for m in (*state.messages, state.draft) if m] == expected:
                        return

        for name, sender in {"useChat": sdk, "CopilotKit": copilot, "Python": None}.items():
            text = f"hold for {name}"
            half, texts = [*texts, text, "re: "], [*texts, text, f"re: {text}"]
            await (sender.start("send", text) if sender else session.send(Message.user(text)))
            await python_sees(half)
            for tab in (sdk, copilot):
                if tab is not sender:  # Neither protocol reaches an idle tab.
                    await tab.start("connect")
                await tab.until(lambda view, half=half: said(view) == half)
            await session.set_variable("go", True)
            assert said(await sdk.done()) == said(await copilot.done()) == texts
            await python_sees(texts)
            await session.delete_variable("go")
