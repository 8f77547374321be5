"""Whatever the readers of records and events are given, only statebus's own errors come out."""

import copy
import json
import os
import random
from contextlib import suppress

import pytest

from statebus import ImmutableState, MessageWindow, StateBusError
from statebus._model.records import decode, encode, seal, unseal
from statebus.errors import CorruptLogError
from statebus.events import Event
from tests.format.test_version_1 import LINES, RECORDS

ROUNDS = 20_000 if os.environ.get("STATEBUS_LONG") else 1500
ODD = [
    *(None, True, -1, 0, 1.5, 2**63, "", "text", "\0", "a1:0", "u1", "system", [], [[]], [None]),
    *({}, {"type": "text"}, {"$int": "9" * 30}, {"$int": []}, {"$datetime": "x"}, {"$bytes": 1}),
]


def mutated(rng, data):
    """Return a copy with one value replaced or removed, at any depth."""
    data = parent = copy.deepcopy(data)
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.7:
            parent = parent[key]
        elif rng.random() < 0.2:
            del parent[key]
            return data
        else:
            parent[key] = copy.deepcopy(rng.choice(ODD))
            return data


def test_an_event_that_is_accepted_can_be_stored_shown_and_sent():
    rng, accepted = random.Random(1), 0
    events = [Event.from_dict(line) for line in LINES]
    states = [ImmutableState("fixture")]
    for event in events:
        states.append(states[-1].apply(event))
    for _ in range(ROUNDS):
        index = rng.randrange(len(LINES))
        try:
            event = Event.from_dict(mutated(rng, LINES[index]))
            state = states[index].apply(event)
        except StateBusError:
            continue
        accepted += 1
        assert decode([(event.seq, encode(event))], event.session_id, event.log_id) == [event]
        assert Event.from_dict(json.loads(json.dumps(event.to_dict()))) == event
        assert state.token_count >= 0 and state.status and (state.draft is None or state.draft.id)
        with suppress(StateBusError):
            for later in events[index + 1 :]:
                state = state.apply(later)
        with suppress(StateBusError):
            MessageWindow(5, 300).select(state)
    assert accepted > ROUNDS / 20


def test_a_record_with_a_sound_checksum_and_odd_content():
    rng, refused = random.Random(2), 0
    for _ in range(ROUNDS):
        seq = rng.randrange(len(RECORDS)) + 1
        record = seal(mutated(rng, unseal(RECORDS[seq - 1], seq)), seq)
        try:
            decode([(seq, record)], "fixture", "log")
        except StateBusError as error:
            refused += 1
            assert f"record {seq}" in str(error)
    assert refused > ROUNDS / 10


def test_any_changed_byte_is_noticed():
    rng = random.Random(3)
    for _ in range(ROUNDS):
        seq = rng.randrange(len(RECORDS)) + 1
        record = bytearray(RECORDS[seq - 1])
        record[rng.randrange(len(record))] ^= rng.randrange(1, 256)
        with pytest.raises(CorruptLogError, match=f"record {seq} is damaged"):
            decode([(seq, bytes(record))], "fixture", "log")
