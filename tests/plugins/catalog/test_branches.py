"""The tables follow the transcript from one branch to another."""

import pytest

from statebus import Message, ToolUseBlock
from statebus.plugins import Catalog
from tests.plugins.catalog.support import answer, contents, everything, found, rows, spent
from tests.plugins.support import running

pytestmark = pytest.mark.anyio


@pytest.fixture
def place(target, where):
    return None if where == target else where


async def first_branch(session):
    await session.add_message(Message.user("Where do otters sleep?", id="q"))
    calling = answer([ToolUseBlock("atlas", {"n": 1}), ToolUseBlock("ask")], id="call")
    await session.add_message(calling)
    call = calling.tool_calls[0]
    await session.add_message(Message.tool_result(call, "kelp", True, id="result"))
    await session.add_message(answer("In a draft", (200, 1), id="first"))
    await session.replace_message("first", "In kelp, holding hands")


async def second_branch(session):
    await session.rewind("q")
    await session.add_message(answer("In holts", (30, 1), id="second"))


async def transcript(where, session_id="s"):
    query = f"SELECT message_id FROM {{t}}messages WHERE session_id = '{session_id}' ORDER BY seq"
    return [id for (id,) in await rows(where, query)]


async def test_a_branch_comes_back_with_the_rows_that_it_had(catalog, where):
    session = catalog.bus.session("s")
    await first_branch(session)
    await catalog.bus.drain()
    messages, calls, _ = await contents(where)
    await second_branch(session)
    assert await found(catalog, "kelp") == []

    await session.switch_to("call")
    assert await found(catalog, "kelp") == ["first", "result"]
    assert await found(catalog, "kelp", tool="atlas") == ["result"]
    assert await found(catalog, "holts") == await found(catalog, "draft") == []
    assert "holts" not in await everything(where)
    assert (await contents(where))[:2] == [messages, calls]
    assert await spent(catalog) == {(): 1230}

    await session.switch_to("second")
    assert await found(catalog, "holts") == ["second"]
    assert "kelp" not in await everything(where)
    assert await spent(catalog) == {(): 1230}


async def test_catching_up_and_rebuilding_agree_in_forks_too(target, place, where):
    async with running(target) as bus:
        session = bus.session("s")
        await first_branch(session)
        await second_branch(session)
        await (await session.fork("before")).switch_to("first")
        await session.switch_to("first")
        await session.fork("after")
        await session.rewind("result")
    async with running(target, catalog := Catalog(place)):
        assert await spent(catalog, "session") == {("s",): 1230}
        assert await transcript(where) == ["q", "call", "result"]
        for fork in "before", "after":
            assert await transcript(where, fork) == ["q", "call", "result", "first"]
        copied = "SELECT DISTINCT session_id FROM {t}messages WHERE NOT copied"
        assert [id for (id,) in await rows(where, copied)] == ["s"]
        caught_up = await contents(where)
        await catalog.rebuild()
        assert await contents(where) == caught_up


async def test_what_was_erased_while_cut_off_does_not_come_back(catalog, where):
    session = catalog.bus.session("s")
    await first_branch(session)
    await second_branch(session)
    await session.erase("first")
    await session.switch_to("call")
    assert await found(catalog, "kelp") == ["result"]
    await session.erase("result")
    assert await found(catalog, "kelp") == []
    assert "kelp" not in await everything(where)
    await catalog.rebuild()
    assert "kelp" not in await everything(where)
    assert await spent(catalog) == {(): 1230}


async def test_a_branch_may_start_the_transcript_nest_and_reuse_an_id(catalog, where):
    session = catalog.bus.session("s")
    await first_branch(session)
    await second_branch(session)
    await session.rewind("q", drop=True)
    await session.add_message(Message.user("And badgers?", id="q"))
    await session.switch_to("first")
    assert await found(catalog, "otters") == ["q"]
    assert await found(catalog, "badgers") == []
    assert await transcript(where) == ["q", "call", "result", "first"]


async def test_a_result_that_comes_back_is_joined_to_its_call_again(catalog, where):
    session = catalog.bus.session("s")
    await first_branch(session)
    await session.rewind("call")
    await catalog.bus.drain()
    await session.switch_to("result")
    assert await found(catalog, "kelp", tool="atlas") == ["result"]
    query = "SELECT result_message_id FROM {t}tool_calls WHERE tool = 'atlas'"
    assert [id for (id,) in await rows(where, query)] == ["result"]
