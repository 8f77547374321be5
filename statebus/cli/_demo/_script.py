"""The demo's stand-in for a language model: a script that reads the window and picks a reply.

Like a real model it keeps nothing between calls, so it goes on correctly after a restart.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from statebus import Message, ToolResultBlock, ToolUseBlock
from statebus.cli._demo._arithmetic import SIGNS
from statebus.values import load_json

CITIES = ("Lisbon", "Oslo", "Kyoto", "Nairobi", "Montreal", "Valparaiso")
SUGGESTIONS = {
    "Plan a day in Oslo": "runs tools in parallel, lets one time out and asks for your approval",
    "Tell me a story": "streams for long enough to press Stop or reload the page",
    "What is 12 * (3 + 4)?": "calls one tool, which fails if you divide by zero",
    "Remember that I like otters": "sets a variable",
}
MENU = "\n".join(f"- **{prompt}** {effect}." for prompt, effect in SUGGESTIONS.items())
STORY = """\
The lighthouse on Skarv Rock had two keepers, and they agreed about nothing but the logbook. \
Whatever happened was written down first and talked about afterwards: the wind, the oil, each ship \
that passed. Every line had a number, and no line was ever rubbed out. A mistake got a new line.

One winter night a wave took the door, the stove and the elder keeper's memory of the evening. \
He woke at dawn and asked whether the lamp had been filled. The younger could not say, for she had \
been asleep. Filling it twice would flood the burner. Not filling it would leave the channel dark.

So they opened the book. Line 4,112 said that he had gone up with the can. No line said that he \
had come down. They did not guess. They wrote "outcome unknown" as line 4,113, climbed the stairs \
and looked.

The lamp was full, and the ships came home. That spring an inspector asked how they had known what \
to do, and they handed him the book. He began at line one, and by the last page he knew the winter \
as well as they did. The end."""


class Response(NamedTuple):
    text: str
    calls: Sequence[tuple[str, Mapping[str, Any]]] = ()
    thinking: str = ""


class Exchange(NamedTuple):
    """What was asked last, and by tool name the results that have come since."""

    question: str
    results: Mapping[str, ToolResultBlock]


def opening_question(turns_so_far: int) -> str:
    return f"Plan a day in {CITIES[turns_so_far % len(CITIES)]}, and book dinner for two."


def respond(window: Sequence[Message]) -> Response:
    """Give the next response, less what the replies that were cut off have said of it."""
    whole, said = _whole_response(_latest_exchange(window)), _said_so_far(window)
    if not said:
        return whole
    return Response(whole.text.removeprefix(said), whole.calls)


def _said_so_far(window: Sequence[Message]) -> str:
    said = ""
    for message in window:
        if message.source.kind != "system":  # That is the request to continue.
            said = said + message.text if message.interrupted else ""
    return said


def _whole_response(exchange: Exchange) -> Response:
    for pattern, scene in _SCENES:
        if found := re.search(pattern, exchange.question, re.IGNORECASE | re.DOTALL):
            return scene(exchange, found)
    quoted = " ".join(exchange.question.split())
    quoted = quoted if len(quoted) <= 80 else f"{quoted[:79]}…"
    return Response(
        f"I am a script, not a language model, so I have no answer to “{quoted}”. Your message is "
        f"stored all the same. These I do know:\n\n{MENU}"
    )


def _latest_exchange(window: Sequence[Message]) -> Exchange:
    question = ""
    calls: dict[str, ToolUseBlock] = {}
    results: dict[str, ToolResultBlock] = {}
    for message in window:
        calls |= {call.id: call for call in message.tool_calls}
        results |= {calls[result.tool_use_id].name: result for result in message.tool_results}
        if message.source.kind == "user" and message.text:
            # The mark keeps the start of a long sum from passing for all of it.
            question, results = message.text[:2000] + "…" * (len(message.text) > 2000), {}
    return Exchange(question, results)


def _city(question: str) -> str:
    known = next((city for city in CITIES if city.lower() in question.lower()), None)
    named = re.search(r"\b(?:in|to) ([A-Z][\w-]*(?: [A-Z][\w-]*)?)", question)
    last = re.search(r"\bin (\w+)\W*$", question)
    return known or (named[1] if named else last[1].title() if last else CITIES[0])


def _trouble(result: ToolResultBlock) -> str:
    return {
        "timeout": "timed out",
        "denied": "was denied",
        "interrupted": "was interrupted",
        "outcome_unknown": "was cut off by a crash",
    }.get(result.error_type or "", f"failed ({result.text})")


def _finding(subject: str, result: ToolResultBlock) -> str:
    return f"The {subject} lookup {_trouble(result)}." if result.is_error else result.text


def _plan(exchange: Exchange, found: re.Match[str]) -> Response:
    city, results = _city(exchange.question), exchange.results
    lookups = [name for name in ("get_weather", "find_sights") if name not in results]
    if lookups:
        return Response(
            f"I'll look up the weather and the sights of {city} at the same time.",
            [(name, {"city": city}) for name in lookups],
            thinking="Neither lookup needs the other, so they can run in parallel.",
        )
    if "check_trams" not in results:
        weather = _finding("weather", results["get_weather"])
        return Response(f"{weather} Now for the trams.", [("check_trams", {"city": city})])
    if "book_table" not in results:
        return Response(
            f"{_finding('tram', results['check_trams'])} We'll walk. Booking dinner commits you "
            "to something, so it needs your approval.",
            [("book_table", {"city": city, "time": "19:30", "guests": 2})],
        )
    return Response(_itinerary(city, results["find_sights"], results["book_table"]))


def _itinerary(city: str, sights: ToolResultBlock, booking: ToolResultBlock) -> str:
    stops: Any = ["a stroll", "another stroll"] if sights.is_error else load_json(sights.text)
    dinner = f"no table, as the booking {_trouble(booking)}" if booking.is_error else booking.text
    return (
        f"Here is your day in {city}:\n\n- **Morning:** {stops[0]}\n- **Afternoon:** {stops[1]}\n"
        f"- **Evening:** {dinner}"
    )


def _one_tool(exchange: Exchange, lead: str, name: str, **arguments: str) -> Response:
    result = exchange.results.get(name)
    if result is None:
        return Response(lead, [(name, arguments)])
    return Response(f"The `{name}` tool {_trouble(result)}." if result.is_error else result.text)


def _weather(exchange: Exchange, found: re.Match[str]) -> Response:
    return _one_tool(exchange, "Let me look.", "get_weather", city=_city(exchange.question))


def _calculate(exchange: Exchange, found: re.Match[str]) -> Response:
    expression = " ".join(re.sub(_AFTER_SUM, "", found[1], flags=re.IGNORECASE).split())
    result = exchange.results.get("calculate")
    if result and result.is_error:
        return Response(f"I cannot work that out: the `calculate` tool {_trouble(result)}.")
    return _one_tool(exchange, "I'll work it out.", "calculate", expression=expression)


def _remember(exchange: Exchange, found: re.Match[str]) -> Response:
    return _one_tool(exchange, "I'll note that.", "remember", note=found[1].strip())


def _recall(exchange: Exchange, found: re.Match[str]) -> Response:
    return _one_tool(exchange, "Let me check my notes.", "recall")


def _say(text: str) -> Callable[[Exchange, re.Match[str]], Response]:
    return lambda exchange, found: Response(text)


_SIGN = "|".join([*SIGNS.values(), r"[%^]"])
#: Only these words around a sum are left out. Any other may change it, as "half of" does.
_BEFORE_SUM = (
    r"(?:(?:so|ok|okay|and|now|hi|hey|hello|please|can you|could you|tell me|what(?:['’]?s| is)"
    r"|how much is|calculate|compute|work out)\b[,:!]?\s*)*"
)
_AFTER_SUM = r"(?:\s|[?=.,]|\b(?:please|thanks|thank you)\b!?)*$"
_SCENES = (
    (r"\b(recall|(what|do) .{0,20}remember|what('s| is) my|what do I)\b", _recall),
    (r"\bremember (?:that )?(\S.*)", _remember),
    (r"\b(my name is \S.*)", _remember),
    (r"\b(plan|trip|visit|book|dinner|itinerary)\b", _plan),
    (r"\b(weather|forecast|rain)\b", _weather),
    (r"\b(story|tale)\b", _say(STORY)),
    (rf"^(?=.*\d.*\d)(?=.*(?:{_SIGN}))\s*{_BEFORE_SUM}(.*)", _calculate),
    (r"\b(thanks|thank you|bye)\b", _say("You're welcome. The session keeps until next time.")),
    (
        r"\b(hello|hi|hey|help|who are you|what can you)\b",
        _say(f"Hello! I am a scripted model in a real agent loop. Try one of these:\n\n{MENU}"),
    ),
)
