"""Waiting for a run, and checking what its model was shown."""

import anyio


async def until(session, test):
    with anyio.fail_after(90):
        async with session.watch(lambda state: state) as states:
            while not test(state := await anext(states)):
                pass
    return state


def is_telling(state):
    return state.draft is not None and "word2 " in state.draft.text


def is_digging(state):
    return any(record.status == "running" for record in state.open_calls)


def assert_fit_for_a_model(seen):
    """Every call has its result before anyone says more."""
    unanswered = 0
    for kind, _ in seen:
        unanswered += {"call": 1, "result": -1}.get(kind, 0)
        assert unanswered >= 0 and not (unanswered and kind == "user"), seen
    assert not unanswered and seen[-1][0] in ("user", "result"), seen
