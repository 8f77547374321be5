"""Random histories with a secret in them. After erasing, nothing gives any of it."""

import random

import anyio
import httpx
import pytest

from statebus import Message, StateBus, Usage, current_tool
from statebus.plugins import Catalog, JsonlSink
from statebus.web import Show, create_app
from tests.engine.support import LONG, eventually, take
from tests.erasure.support import SECRET, check_clean, leaks, shown

pytestmark = pytest.mark.anyio


class Story:
    """Plays moves on a session and its forks. ``secret`` has the messages that were given it.

    Each is noted with the session that first had it there, since only that one is asked to erase.
    """

    def __init__(self, bus, seed):
        self.random = random.Random(seed)
        self.sessions = [bus.session(f"s{seed}")]
        self.secret = []
        self.files = []

    def text(self, session, id):
        if self.random.random() < 0.6:
            return f"plain {self.random.random()}"
        self.secret.append((session, id))
        return f"the {SECRET} here"

    def pieces(self, text):
        cuts = sorted(self.random.sample(range(len(text)), 2))
        return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]

    async def play(self, moves):
        await self.sessions[0].add_message(Message.user(SECRET, id="first"))
        self.secret.append((self.sessions[0], "first"))
        choices = [self.speak, self.reply, self.reply, self.edit, self.cut, self.compact, self.fork]
        for n in range(moves):
            session = self.random.choice(self.sessions)
            await self.random.choice(choices)(session, f"m{n}")

    async def speak(self, session, id):
        content = [text := self.text(session, id)]
        if self.random.random() < 0.3:
            content.append(await session.attach(text.encode(), name=text))
            self.files += [content[-1].id] * leaks(text)
        write = self.random.choice([session.add_message, session.add_message, session.send])
        await write(Message.user(content, id=id, metadata={"raw": text}))

    async def reply(self, session, id):
        async def tool(word):
            is_told = leaks(word)
            await current_tool().progress(word)
            if self.random.random() < 0.3:
                child = await current_tool().child_session()
                await child.add_message(Message.user(word))
                await child.fork(f"{child.id} fork")
            return self.text(session, None) if is_told else "fine"

        async with session.turn() as turn:
            for message in (await turn.snapshot()).inbox[:1]:
                await turn.add_message(message)
            async with turn.reply(id=id) as reply:
                await reply.usage(Usage(output_tokens=3))
                for write in (reply.thinking, reply.text):
                    for piece in self.pieces(self.text(session, id)):
                        await write(piece)
                        await anyio.sleep(0.002)
                if self.random.random() < 0.6:
                    await reply.start_call("tool")
                    for piece in self.pieces(f'{{"word": "{self.text(session, id)}"}}'):
                        await reply.arguments(piece)
                    await reply.end_call()
            for call in reply.tool_calls:
                await turn.approve(call, remember=self.random.random() < 0.5)
                if self.random.random() < 0.8 and leaks(await turn.run_tool(call, tool)):
                    self.secret[-1] = session, (await turn.snapshot()).messages[-1].id

    async def pick(self, session):
        messages = (await session.snapshot()).messages
        return self.random.choice(messages) if messages else None

    async def edit(self, session, id):
        message = await self.pick(session)
        if message and not (message.tool_calls or message.tool_results):
            await session.replace_message(message.id, self.text(session, message.id))

    async def cut(self, session, id):
        if message := await self.pick(session):
            ways = [session.remove_message, session.rewind, lambda _: session.reset()]
            await self.random.choices(ways, [4, 3, 1])[0](message.id)
            state = await session.snapshot()
            places = [None, *(message.id for message in state.messages)]
            others = [id for place in places for id in state.alternatives(place) if id != place]
            if others and self.random.random() < 0.4:
                await session.switch_to(self.random.choice(others))

    async def compact(self, session, id):
        def repeat(messages):
            return str([[block.to_dict() for block in message.content] for message in messages])

        await session.compact(repeat, keep=self.random.randrange(3), max_tokens=10**6)

    async def fork(self, session, id):
        seq = self.random.randint(1, (await session.snapshot()).seq)
        self.sessions.append(await session.fork(f"{self.sessions[0].id} {id}", seq))


async def everything_served(client, session):
    last = (await session.snapshot()).seq
    for seq in range(1, last + 1, 1 + last // 12):
        yield shown(await session.snapshot(seq))
        response = await client.get("/sessions/-", params={"id": session.id, "seq": seq})
        yield response.raise_for_status().text
    async with session.follow(0) as feed:
        yield [event.to_dict() for event in await take(feed, last)]


@pytest.mark.parametrize("seed", range(40 if LONG else 3))
async def test_nothing_gives_an_erased_secret_and_no_other_message_changes(target, tmp_path, seed):
    catalog = Catalog(str(tmp_path / "catalog.db"))
    sinks = [catalog, JsonlSink(tmp_path / "logs")]
    async with (
        StateBus(target, flush_interval=0.001) as bus,
        StateBus(target, plugins=sinks) as worker,
    ):
        story = Story(bus, seed)
        await story.play(30)
        await worker.drain()
        sessions = [worker.session(info.id) async for info in worker.sessions()]
        before = [await session.snapshot() for session in sessions]
        assert await catalog.search(SECRET) or not leaks([shown(state) for state in before])
        if seed % 2 and bus.store.can_pack:
            assert await bus.store.pack(0, 100)

        for session, id in story.secret:
            await session.erase(id)

        app = create_app(worker, lambda *_: True, show=Show(thinking=True, system=True))
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            for session, old in zip(sessions, before, strict=True):
                new = await check_clean(session)
                assert not leaks([item async for item in everything_served(client, session)])
                assert new.usage == old.usage
                for was, now in zip(old.messages, new.messages, strict=False):
                    is_chosen = was.id in {id for _, id in story.secret} or "~" in session.id
                    assert now == was or (is_chosen and now.erased and now.id == was.id)
                assert len(new.messages) >= len(old.messages)
        assert not await bus.store.link_files("probe", story.files)

        async def sinks_are_clean():
            await worker.drain()
            files = [path.read_text() for path in (tmp_path / "logs").rglob("*.jsonl")]
            return files and not leaks(files) and not await catalog.search(SECRET)

        await eventually(sinks_are_clean)
