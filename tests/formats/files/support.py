import json

from statebus import (
    AppState,
    MessageWindow,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from statebus.formats.files import read_file
from tests.formats.support import FORMATS, valid


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def asks(call_id, arguments='{"city":"Oslo"}'):
    function = {"name": "weather", "arguments": arguments}
    call = {"id": call_id, "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def answers(call_id, text="rain"):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


CHAT = [user("Weather in Tromsø?"), asks("c1"), answers("c1"), assistant("It rains.")]
OUTLINE = [
    ("user", "Weather in Tromsø?"),
    ("assistant", ("call", "weather", {"city": "Oslo"})),
    ("user", ("result", "rain")),
    ("assistant", "It rains."),
]


def lines(*values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


def save(folder, data, name="chat.json"):
    """Write bytes or text as they are, and anything else as indented JSON."""
    if not isinstance(data, bytes | str):
        data = json.dumps(data, indent=1, ensure_ascii=False)
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def read(path, **options):
    """Return the conversations, and each problem as (line, text)."""
    problems = []
    found = list(read_file(path, on_problem=lambda p: problems.append((p.line, p.text)), **options))
    return found, problems


def read_clean(path):
    (conversation,) = read_file(path, strict=True)
    return conversation


def requests(messages):
    """Return, as one text, the request for each provider. Each must keep that provider's rules."""
    state = AppState("s")
    for message in messages:
        state.add_message(message)
    window = MessageWindow().select(state)
    return json.dumps([valid(module, window) for module in FORMATS.values()])


def outline(messages):
    return [(m.role, *(said for b in m.content if (said := _said(b)))) for m in messages]


def _said(block):
    match block:
        case TextBlock():
            return block.text
        case ThinkingBlock():
            return "thinking", block.thinking
        case ToolUseBlock():
            return "call", block.name, block.input
        case ToolResultBlock():
            return "error" if block.is_error else "result", block.text
    return (block.type,)
