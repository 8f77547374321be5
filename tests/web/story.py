"""Logs that use every kind of event. Whatever is private by default holds the word SECRET."""

import contextlib
import random
from datetime import date

import anyio
import attrs

from statebus import (
    ImageBlock,
    Message,
    OpaqueBlock,
    Rule,
    Source,
    Task,
    TextBlock,
    ThinkingBlock,
    ToolUseBlock,
    Usage,
    current_tool,
    events,
)
from statebus._state import runs, turns
from tests.engine.support import reached

#: Each of these is in the log as "SECRET-name".
SECRETS = {
    "variables": ["variable", "key"],
    "metadata": ["metadata", "message-metadata", "queued-metadata"],
    "plugin_events": ["plugin"],
    "system": ["system", "edited-system", "queued"],
    "thinking": ["thinking", "more-thinking"],
    "summaries": ["summary"],
    "errors": ["error", "run-error"],
    "permissions": ["rule"],
    "tool_context": ["env", "file"],
    "extras": ["signature", "redacted", "block-extra", "call-extra", "result-extra", "reply-extra"],
}


@attrs.frozen
class Noted(events.Event):
    type = "story.noted"
    patch: str


async def tell(session, tag=""):
    await session.set_metadata(owner="SECRET-metadata", flag=1)
    await session.set_metadata(flag=True)
    await session.set_tool_context(env={"TOKEN": "SECRET-env"})
    long = {"text": "x" * 5000}
    await session.set_permissions(rules=[Rule("ask", "pay"), Rule("deny", "SECRET-rule", long)])
    await session.add_message(Message.system("SECRET-system", id=f"system{tag}"))
    await session.replace_message(f"system{tag}", "SECRET-edited-system")
    await session.set_variable("SECRET-key", "SECRET-variable")
    for key in ("__proto__", "constructor", "2", "1", "$date"):
        await session.set_variable(key, {"day": date(2026, 1, 31), "big": 2**80, "x": [1.5, None]})
    await session.delete_variable("__proto__")
    await session.emit(Noted("SECRET-plugin"))
    first = await session.add_task(Task("Look", id=f"9{tag}"))
    await session.add_task(Task("Leap", id=f"1{tag}", blocked_by=[first.id]))
    await session.update_task(first.id, status="completed")
    await session.remove_task(first.id)
    hello = Message.user(
        ["Hi\r\n\ndata: x\u2028\x85\0🦦", ImageBlock("https://example.com/otter.png")],
        metadata={"ip": "SECRET-message-metadata"},
    )
    await session.add_message(hello)
    await session.pin_message(hello.id)
    await _converse(session)
    if tag in ("", "a"):  # Once is enough in a long log, before its rewind and its reset.
        await _fail_a_run(session, tag)
    await session.record_usage(Usage(7, 1))
    await session.compact(lambda messages: "SECRET-summary", 1, keep_files=["SECRET-file"])
    extra = Message.user("Forget this")
    await session.add_message(extra)
    await session.remove_message(extra.id)
    try:
        async with session.turn() as turn:
            async with turn.reply():
                pass
            async with turn.reply() as reply:
                await reply.text("Half")
                await session.cancel("another turn")
                raise RuntimeError("SECRET-error")
    except RuntimeError:
        pass
    return hello


async def _converse(session):
    async with session.turn() as turn:
        await turn.set_variable("scratch", 1, scope="turn")
        async with turn.reply(model="script") as reply:
            await reply.thinking("SECRET-thinking", part=0)
            await reply.usage(Usage(10, 1))
            await reply.thinking(" SECRET-more-thinking", part=0)
            await reply.block(OpaqueBlock("redacted_thinking", extra={"data": "SECRET-redacted"}))
            signed = ThinkingBlock(reply.current(0).thinking, "SECRET-signature")
            await reply.block(signed, part=0)
            await reply.block(TextBlock("Paying", extra={"cite": "SECRET-block-extra"}), part=2)
            await reply.text(" now", part=2)
            await reply.start_call("pay", "call_0")
            await reply.arguments('{"sum":')
            await reply.usage(Usage(10, 9))
            await reply.arguments(" 5}")
            await reply.end_call()
            for name in ("wait", "pay"):
                await reply.block(ToolUseBlock(name, id="call_0", extra={"s": "SECRET-call-extra"}))
            reply.extra = {"raw": "SECRET-reply-extra"}
        pay, wait, refused = reply.tool_calls
        await session.approve(pay.key)
        await turn.run_tool(pay, lambda sum: [TextBlock("Ok", extra={"x": "SECRET-result-extra"})])
        await turn.submit_tool(wait)
        await turn.wait_tool(wait, timeout=0.001)
        await session.finish_tool(wait.key, "Too late")
        await session.deny(refused.key, "No", remember=True)
        await session.cancel()


async def _fail_a_run(session, tag):
    """Write a run as a worker would: its first try is cut off in a tool, and its last raises."""

    async def dig():
        await current_tool().child_session()
        await current_tool().progress("1 of 2")
        await reached(session, lambda state: state.tool_progress)
        scope.cancel()
        await anyio.sleep_forever()

    await session.send(Message.user("SECRET-queued", id=f"a{tag}", source=Source("system")))
    await session.send(Message.user("Soon", id=f"b{tag}"), "steer")
    urgent = Message.user("Now", id=f"c{tag}", metadata={"ip": "SECRET-queued-metadata"})
    await session.send(urgent, "interrupt")
    await session.withdraw(f"b{tag}")
    with anyio.CancelScope() as scope:
        async with session.turn() as turn:
            await turn.update(runs.take_next)
            await turn.add_message(message := Message.assistant(ToolUseBlock("dig")))
            await turn.run_tool(message.tool_calls[0], dig, retry_safe=True)
    with contextlib.suppress(RuntimeError):
        async with session.turn() as turn:
            await turn.run_tool(message.tool_calls[0], lambda: "Dug")
            raise RuntimeError("SECRET-run-error")
    await session.update(lambda state: turns.end_run(state, "error", "SECRET-run-error"))
    await session.withdraw(f"a{tag}")


async def tell_all(session):
    """At least 200 events, of every type."""
    await session.rewind((await tell(session, "a")).id)
    await session.send(Message.user("Lost in the reset"))
    await session.reset()
    await session.set_record("theirs", b"\xff kept")
    await session.delete_records(["theirs"])
    await tell(session, "b")
    await session.rewind((cut_off := await tell(session, "c")).id, drop=True)
    before = len((await session.snapshot()).messages)
    await tell(session, "d")
    await session.switch_to(cut_off.id)
    await session.remove_message((await session.snapshot()).messages[before - 1].id)
    log = await session.history()
    known = {getattr(events, name).type for name in events.__all__ if "Event" not in name}
    notices = {"session_removed", "content_erased"}
    assert len(log) >= 200 and {event.type for event in log} >= known - notices
    return log


async def edit_at_random(session, seed, steps):
    """Add, replace, remove, rewind and switch anywhere in the transcript."""
    rng = random.Random(seed)

    def step(state):
        roll = rng.random()
        if roll < 0.5 or len(state.messages) < 150:
            return state.add_message(Message.user(f"m{state.seq}"))
        if roll < 0.55 and (others := state.alternatives(None)):
            return state.switch_to(rng.choice(others))
        if roll < 0.6:
            places = [state.alternatives(message.id) for message in state.messages]
            return state.switch_to(rng.choice(max(places, key=len)))
        if roll < 0.95:
            victim = rng.choice(state.messages).id
            if roll < 0.7:
                return state.remove_message(victim)
            return state.replace_message(victim, f"edit{state.seq}")
        return state.rewind(state.messages[-rng.randint(1, 30)].id, drop=roll < 0.97)

    for _ in range(steps):
        await session.update(step)
