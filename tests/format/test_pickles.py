"""What a program pickled under release 1.0 loads, equals today's value, and can be used."""

import gzip
import pickle
from pathlib import Path

import pytest

from statebus import Message, MessageWindow
from statebus.errors import ConflictError
from tests.format import make_v1

PICKLES = pickle.loads(gzip.decompress(Path(__file__).with_name("v1.pickle.gz").read_bytes()))
UNEQUAL = {"busy stats", "mutable state", "error"}


def old(name):
    return pickle.loads(PICKLES[name])


@pytest.fixture(scope="module")
def today():
    return make_v1.values([type(event).from_dict(event.to_dict()) for event in old("long log")])


@pytest.mark.parametrize("name", sorted(PICKLES.keys() - UNEQUAL))
def test_it_equals_todays_value(name, today):
    assert old(name) == today[name]
    assert type(old(name)) is type(today[name])
    assert pickle.loads(pickle.dumps(old(name))) == today[name]


def test_every_state_takes_the_rest_of_its_log(today):
    for state in old("states"):
        for event in today["events"][state.seq :]:
            state = state.apply(event)
        assert state == today["states"][-1]


def test_a_long_state_can_be_read_and_changed(today):
    message = Message.user("More")

    def change(draft):
        draft.remove_message("u2")
        draft.rewind("u100")
        draft.add_message(message)
        draft.delete_variable("v1")
        draft.set_variable("v2", "new")
        draft.update_task("t3", status="completed")

    def readings(state):
        return (
            list(state.messages),
            dict(state.variables),
            dict(state.tool_calls),
            list(state.ready_tasks),
            state.token_count,
            MessageWindow().select(state),
        )

    loaded, made = old("long state"), today["long state"]
    assert readings(loaded) == readings(made)
    assert readings(loaded.evolve(change)) == readings(made.evolve(change))


def test_a_mutable_state_goes_on():
    state, heard = old("mutable state"), []
    state.subscribe(heard.append)
    state.add_message(Message.user("Again"))
    assert [message.text for message in state.messages] == ["Hello", "Again"]
    assert (dict(state.variables), [event.seq for event in heard]) == ({"a": [1]}, [3])


def test_subscriber_stats_and_errors_load():
    [subscriber] = old("busy stats").subscribers
    assert (subscriber.lag, subscriber.buffer_size) == (0, 7)
    assert (type(old("error")), str(old("error"))) == (ConflictError, "lost")
