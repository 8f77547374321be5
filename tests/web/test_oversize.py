"""What is over a limit is refused in little memory, and nothing of it is stored."""

import base64
import json
import tracemalloc

import httpx
import pytest

from statebus import Message
from statebus.plugins import Catalog
from statebus.web import create_app
from tests.web.support import anyone, http

pytestmark = pytest.mark.anyio

MIB = 2**20
JSON = {"content-type": "application/json"}
RUNS = ["/ag-ui", "/copilotkit/agent/default/run"]
WITH_HISTORY = ["/ai-sdk", *RUNS]


@pytest.fixture
async def bus(open_bus):
    return await open_bus()


@pytest.fixture
def refused(bus):
    """Post a body, and return the status and the reason. ``cap`` is the most MiB it may take."""

    async def post(path, content, cap, **options):
        app = create_app(bus, anyone, inbox=True, **options)
        async with http("http://localhost", transport=httpx.ASGITransport(app)) as client:
            tracemalloc.start()
            try:
                response = await client.post(path, content=content, headers=JSON)
                peak = tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()
        assert peak < cap * MIB
        assert await bus.session("s").info() is None
        return f"{response.status_code} {response.json()['error']}"

    return post


def body(messages, **more):
    return json.dumps({"id": "s", "threadId": "s", "runId": "r", "messages": messages} | more)


def user(text="Hi", id="m", files=()):
    """A message with ``files`` in base64, in the forms of both protocols."""
    parts = [{"type": "file", "url": f"data:a/b;base64,{data}"} for data in files]
    sources = [{"type": "data", "value": data, "mimeType": "a/b"} for data in files]
    content = [{"type": "document", "source": source} for source in sources]
    words = {"type": "text", "text": text}
    return {"id": id, "role": "user", "parts": [words, *parts], "content": [words, *content]}


async def endless():
    while True:
        yield b" " * MIB


@pytest.mark.parametrize("path", [*WITH_HISTORY, "/copilotkit/agent/default/connect"])
async def test_a_history_may_be_64_mib(refused, path):
    assert await refused(path, endless(), 70) == "413 the body is over 67,108,864 bytes"


async def test_an_upload_stops_at_its_limit(refused):
    answer = await refused("/attachments?session=s", endless(), 12, max_upload=4 * MIB)
    assert answer == "413 the body is over 4,194,304 bytes"


@pytest.mark.parametrize("path", WITH_HISTORY)
async def test_a_long_history_of_empty_objects_is_not_parsed(refused, path):
    content = b'{"messages":[' + b"{}," * (3 * MIB) + b"{}]}"
    assert await refused(path, content, 20) == "413 the body has over 4,194,304 commas and brackets"


@pytest.mark.parametrize("path", WITH_HISTORY)
async def test_only_the_history_may_be_over_max_body(refused, path):
    long = "x" * MIB
    answer = await refused(path, body([user()], more=long), 24, max_body=MIB)
    assert answer == "413 the body is over 1,048,576 bytes without its messages"
    answer = await refused(path, body([user(long)]), 48, max_body=MIB)
    assert answer == "413 the new content is over 1,048,576 bytes"


@pytest.mark.parametrize("path", WITH_HISTORY)
async def test_a_history_brings_1000_new_messages_at_most(refused, path):
    content = body([user(id=f"m{n}") for n in range(1001)])
    assert await refused(path, content, 8) == "413 messages: over the limit of 1,000 new messages"


@pytest.mark.parametrize("path", WITH_HISTORY)
async def test_files_in_a_history_are_limited_in_size_and_number(refused, path):
    large = base64.b64encode(bytes(MIB + 1)).decode()
    answer = await refused(path, body([user(files=[large])]), 48, max_upload=MIB)
    assert answer == "413 a file is over 1,048,576 bytes"
    answer = await refused(path, body([user(files=["AA=="] * 101)]), 4, max_upload=MIB)
    assert answer == "400 attachments: over the limit of 100 files"


async def test_a_data_url_of_escapes_is_decoded_in_pieces(refused):
    message = user() | {"parts": [{"type": "file", "url": "data:," + "%41" * 300_001}]}
    answer = await refused("/ai-sdk", body([message]), 16, max_upload=300_000)
    assert answer == "413 a file is over 300,000 bytes"


async def test_a_search_takes_250_words_and_gives_200_hits(open_bus, serve):
    bus = await open_bus(plugins=[catalog := Catalog()])
    await bus.session("s").update(lambda s: [s.add_message(Message.user("m")) for _ in range(201)])
    await catalog.rebuild()
    client = await serve(bus, catalog=catalog)
    assert len((await client.get("/search?q=m&limit=5000")).json()["hits"]) == 200
    response = await client.get("/search", params={"q": " ".join(map(str, range(251)))})
    assert response.status_code == 400 and "at most 250 different words" in response.text
