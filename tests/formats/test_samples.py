"""Recorded requests, within one provider and across providers."""

import json

import pytest

from tests.formats.support import CHECKS, FORMATS, SAMPLED, histories, round_trip, stored, valid


@pytest.mark.parametrize("folder", SAMPLED)
def test_every_history_comes_back_as_it_was(samples, folder):
    for name, body in histories(samples, folder):
        assert round_trip(FORMATS[folder], body) == body, name


@pytest.mark.parametrize("folder", SAMPLED)
def test_the_checker_agrees_with_the_provider(samples, folder):
    for name, body in histories(samples, folder):
        if "rejected" in name:
            with pytest.raises(AssertionError, match="the item that followed it"):
                CHECKS[FORMATS[folder]](body)
        else:
            CHECKS[FORMATS[folder]](body)


@pytest.mark.parametrize(("source", "target"), [(a, b) for a in SAMPLED for b in FORMATS if a != b])
def test_every_history_is_valid_for_another_provider_and_keeps_its_substance(
    samples, source, target
):
    for name, body in histories(samples, source):
        messages = stored(FORMATS[source].from_request(body))
        request = valid(FORMATS[target], messages)
        assert substance(FORMATS[target].from_request(request)) == substance(messages), name
        signatures = [getattr(b, "signature", None) for m in messages for b in m.content]
        assert not [found for found in signatures if found and found in json.dumps(request)]


def substance(messages):
    return (
        [(message.role, char) for message in messages for char in "".join(message.text.split())],
        [(call.name, call.input) for message in messages for call in message.tool_calls],
        [result.text for message in messages for result in message.tool_results],
        sum(block.type == "image" for message in messages for block in message.content),
    )
