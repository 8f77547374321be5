import json
from datetime import UTC, date, datetime, timedelta

import pytest

from statebus import Message, ThinkingBlock, ToolUseBlock
from statebus.errors import InvalidValueError
from statebus.plugins._catalog import _search
from tests.plugins.catalog.support import everything, found, rows

pytestmark = pytest.mark.anyio
NOON = datetime(2025, 3, 1, 12, tzinfo=UTC)


async def say(session, **texts):
    for id, text in texts.items():
        await session.add_message(Message.user(text, id=id))


async def test_every_word_must_be_there_and_the_newest_comes_first(catalog):
    for id, days, text in [
        ("middle", 1, "A REFUND for the Café's flight, please"),
        ("old", 0, "refund my flight"),
        ("new", 2, "x " * 200 + "the flight\nhas a refund " + "y " * 200),
        ("other", 3, "refunds for flights"),
    ]:
        message = Message.user(text, id=id, timestamp=NOON + timedelta(days))
        await catalog.bus.session(f"s-{id}").add_message(message)

    assert await found(catalog, "flight refund") == ["new", "middle", "old"]
    assert await found(catalog, "flight refund", limit=1) == ["new"]
    assert await found(catalog, "cafe") == await found(catalog, "ＣＡＦÉ") == ["middle"]
    assert await found(catalog, "refund", since=date(2025, 3, 2)) == ["new", "middle"]
    assert await found(catalog, "refund", since=NOON, until=NOON + timedelta(1)) == ["old"]
    assert await found(catalog, "refund", until=NOON + timedelta(microseconds=1)) == ["old"]
    new, _, old = await catalog.search("refund")
    assert (old.session_id, old.seq, old.role, old.at) == ("s-old", 1, "user", NOON)
    assert old.snippet == "refund my flight"
    assert "x the flight has a refund y" in new.snippet
    assert new.snippet[0] == new.snippet[-1] == "…"
    assert len(new.snippet) < 170


@pytest.mark.parametrize("few", [1, 5000])
async def test_metadata_narrows_a_search_and_is_followed(catalog, few, monkeypatch):
    monkeypatch.setattr(_search, "_FEW_MESSAGES", few)
    a, b = catalog.bus.session("a"), catalog.bus.session("b")
    await say(a, a="refund")
    await say(b, b="refund")
    await a.set_metadata(user="u1", plan=1)
    await b.set_metadata(user="u2", plan="1")

    assert await found(catalog, "refund", where={"user": "u1"}) == ["a"]
    assert await found(catalog, "refund", where={"plan": "1"}) == ["b"]
    assert await found(catalog, "refund", where={"user": "u2", "plan": 1}) == []
    await a.set_metadata(user="u2")
    assert await found(catalog, "refund", where={"user": "u1"}) == []
    assert await found(catalog, "refund", where={"user": "u2", "plan": 1}) == ["a"]


async def test_roles_and_tools_narrow_a_search(catalog):
    session = catalog.bus.session("a")
    calls = [ToolUseBlock("book", {"to": "first\nOslo"}), ToolUseBlock("weather", {"in": "Oslo"})]
    asking = Message.assistant([ThinkingBlock("private"), *calls], id="calls")
    await say(session, question="Book Oslo")
    await session.add_message(asking)
    await catalog.bus.drain()
    result = json.dumps({"city": "Oslo", "note": "退款"})
    await session.add_message(Message.tool_result(asking.tool_calls[0], result, id="booked"))
    await session.add_message(Message.tool_result(asking.tool_calls[1], "Oslo", id="rain"))

    assert await found(catalog, "oslo", role="user") == ["question"]
    assert await found(catalog, "oslo", role="tool") == ["rain", "booked"]
    assert await found(catalog, "oslo", tool="book") == ["booked", "calls"]
    assert await found(catalog, "first oslo", tool="weather", role="assistant") == ["calls"]
    assert await found(catalog, "退款") == ["booked"]
    assert await found(catalog, "private") == await found(catalog, "oslo", tool="boo") == []
    edited = Message.tool_result(asking.tool_calls[0], "Bergen").content
    await session.replace_message("booked", edited)
    assert await found(catalog, "bergen", tool="book") == ["booked"]


async def test_scripts_without_spaces_are_found_by_any_part(catalog):
    await say(
        catalog.bus.session("a"),
        zh="我想申请退款，订单号是A123。" + "谢谢" * 200,
        ja="ー" * 300 + "東京都でホテルを予約したい",
        trap="東京と京都",
        ko="환불을 받고 싶어요",
        th="ฉันต้องการคืนเงิน",
        hi="मुझे किताब चाहिए",
    )
    wanted = {
        **dict.fromkeys(["退", "退款", "申请退款", "a123", "订单 退款", "是A123"], ("zh",)),
        **dict.fromkeys(["東京都", "ホテル", "ﾎﾃﾙ", "予約", "を"], ("ja",)),
        "京都": ("trap", "ja"),
        "환불": ("ko",),
        "คืนเงิน": ("th",),
        "किताब": ("hi",),
        **dict.fromkeys(["款退", "ボテル", "कातिब"], ()),
    }
    assert {query: tuple(await found(catalog, query)) for query in wanted} == wanted
    assert "東京都でホテルを予約" in (await catalog.search("ﾎﾃﾙ"))[0].snippet


async def test_a_query_is_never_syntax(catalog):
    await say(catalog.bus.session("a"), both="cats or not dogs near 50% it's", cats="cats")
    for query in ["cats OR dogs", "cats NOT dogs", 'NEAR(cats "dogs', "cats & !dogs:*", "-dogs"]:
        assert await found(catalog, query) == ["both"]
    for query in ["it's", "50%", "dogs\0", "{dogs}?", "\\dogs\ud800"]:
        assert await found(catalog, query) == ["both"]
    for query in ["", "*", '"', "cat*", "words: cats", "'; DROP TABLE x; --", "§"]:
        assert await found(catalog, query) == []


async def test_odd_text_parks_nothing(catalog):
    session = catalog.bus.session('it\'s 100% "odd"? \\u0000 {t}')
    call = ToolUseBlock("t\0" + "ö" * 9000, {"k\0": "v\0 needle"})
    asking = Message.assistant([call], id="call:\\", timestamp=datetime.max.replace(tzinfo=UTC))
    many = " ".join(f"w{n}" for n in range(200_000))
    await session.set_metadata({"k\0" + "ö" * 9000: "v\0" * 9000, "day": date(2025, 1, 1)})
    await session.add_message(asking)
    await session.add_message(Message.tool_result(asking.tool_calls[0], "\0", error_type="\0"))
    await say(session, nul="before\0needle \ud800", long="z" * 5000, many=many, empty="")
    early = datetime.min.replace(tzinfo=UTC)
    await session.add_message(Message.user('"\\ud800 \\u0000" needle', id="early", timestamp=early))

    assert await found(catalog, "needle") == ["call:\\", "nul", "early"]
    assert await found(catalog, "needle", tool=call.name) == ["call:\\"]
    assert await found(catalog, "z" * 5000, where={"day": date(2025, 1, 1)}) == ["long"]
    assert await found(catalog, "z" * 4999) == []
    assert "w49999 w50000 w50001" in (await catalog.search("w1 w50000"))[0].snippet
    assert [(info.lag, info.parked) for info in await catalog.bus.subscribers()] == [(0, ())]


async def test_what_leaves_a_transcript_leaves_the_tables(catalog, durable, place):
    session = catalog.bus.session("a")

    async def left():
        ids = await found(catalog, "common")
        assert ids[::-1] == [message.id for message in (await session.snapshot()).messages]
        held = await everything(place or durable)
        return [word for word in ("aaa", "bbb", "ccc", "ddd", "eee") if f"q{word}" in held]

    await say(session, **{id: f"common q{id * 3}" for id in "abcd"})
    await session.add_message(Message.assistant([ToolUseBlock("common", {"x": "qeee"})]))
    assert await left() == ["aaa", "bbb", "ccc", "ddd", "eee"]
    await session.replace_message("a", "common edited")
    await session.remove_message("b")
    assert await left() == ["ccc", "ddd", "eee"]
    assert await found(catalog, "edited") == ["a"]
    await session.rewind("d")
    assert await left() == ["ccc", "ddd"]
    await session.rewind("d", drop=True)
    assert await left() == ["ccc"]
    async with session.transaction() as state:
        state.reset()
        state.add_message(Message.user("common qbbb", id="a"))
        state.remove_message("a")
        state.add_message(Message.user("common qaaa", id="a"))
    assert await left() == ["aaa"]
    await session.delete()
    assert await left() == []
    await say(session, again="common qddd")
    assert await left() == ["ddd"]


async def test_the_table_of_calls_follows_each_one(catalog, durable, place):
    async def calls():
        await catalog.bus.drain()
        columns = "tool, input, status, is_error, result_message_id, duration IS NOT NULL"
        return await rows(place or durable, f"SELECT {columns} FROM {{t}}tool_calls ORDER BY tool")

    session = catalog.bus.session("a")
    asking = Message.assistant([ToolUseBlock("one", {"n": 1}), ToolUseBlock("two")], id="m")
    await session.add_message(asking)
    one, two = asking.tool_calls
    await session.replace_message("m", [one.replace(input={"n": 2}), two])
    await session.approve(two.key)
    await session.add_message(Message.tool_result(one, "no", is_error=True, id="r"))
    assert await calls() == [
        ("one", '{"n":2}', "finished", True, "r", True),
        ("two", "{}", "allowed", None, None, False),
    ]
    await session.remove_message("r")
    assert (await calls())[0] == ("one", '{"n":2}', "finished", True, None, True)


@pytest.mark.embedded
async def test_a_bad_argument_is_named(catalog):
    for name, value in [
        ("query", None),
        ("query", " ".join(map(str, range(1000)))),
        ("where", {"user": None}),
        ("where", "user"),
        ("role", "human"),
        ("tool", 3),
        ("since", datetime(2025, 1, 1)),
        ("until", "2025"),
        ("limit", 0),
    ]:
        with pytest.raises(InvalidValueError, match=f"^{name}"):
            await catalog.search(**{"query": "x", name: value})
    with pytest.raises(InvalidValueError, match="by: expected a list"):
        await catalog.usage("user")
