"""Items that the API takes only together with another item."""

from typing import NamedTuple

from statebus.formats._wire import NO_NOTE, Json, Note

#: The calls that can be sent without their id, and so without the reasoning that led to them.
ID_OPTIONAL = (
    "function_call",
    "custom_tool_call",
    "shell_call",
    "apply_patch_call",
    "tool_search_call",
)
#: The outputs that always need their id.
OUTPUTS_WITH_ID = ("program_output", "clock_call_output", "local_shell_call_output")


class Item(NamedTuple):
    data: Json
    note: Note = NO_NOTE


def linked(items: list[Item]) -> list[Json]:
    """Leave out unfit items, reasoning that lost the item after it, and what needs that reasoning.

    An item that can do without its id loses only that.
    """
    kept = _without_stranded_reasoning(items)
    ids = (data.get("id") for data, _ in kept if data.get("type") == "reasoning")
    reasoning = {None} | {item_id for item_id in ids if isinstance(item_id, str)}
    alone = [note.get("needs") not in reasoning for _, note in kept]
    orphans = [item.data for item, is_alone in zip(kept, alone, strict=True) if is_alone]
    if lost := [data for data in orphans if _needs_its_id(data)]:
        call_ids = [data["call_id"] for data in lost if data.get("call_id")]
        return linked([i for i in kept if i.data not in lost and _call_id(i.data) not in call_ids])
    return [
        _without_id(data) if is_alone else data
        for (data, note), is_alone in zip(kept, alone, strict=True)
        if data and not note.get("unfit")
    ]


def _without_stranded_reasoning(items: list[Item]) -> list[Item]:
    kept: list[Item] = []
    for item in reversed(items):
        item_id = item.data.get("id")
        if item.data.get("type") == "reasoning" and item_id and not item.note.get("alone"):
            after = kept[-1].note if kept else NO_NOTE
            if "signed_by" in item.note and not (after.get("next") and after["needs"] == item_id):
                continue
        kept.append(item)
    return kept[::-1]


def _needs_its_id(item: Json) -> bool:
    kind = str(item.get("type"))
    return (kind.endswith("_call") or kind == "program") and kind not in ID_OPTIONAL


def _call_id(item: Json) -> object:
    is_local_shell = item.get("type") == "local_shell_call_output"
    return item.get("call_id") or (item.get("id") if is_local_shell else None)


def _without_id(item: Json) -> Json:
    if "call_id" in item and item.get("type") not in OUTPUTS_WITH_ID:
        return {key: value for key, value in item.items() if key != "id"}
    if item.get("role") != "assistant":
        return item
    content = item["content"]
    if not isinstance(content, str):
        content = "".join(str(part.get("text") or part.get("refusal") or "") for part in content)
    phase = {"phase": item["phase"]} if item.get("phase") else {}
    return {"role": "assistant", "content": content, **phase}


def as_input(items: list[Json]) -> list[Json]:
    """Remove what only a response may hold, and callers whose program is not in the request."""
    programs = [item.get("call_id") for item in items if item.get("type") == "program"]
    calls: list[object] = []
    for item in items:
        caller = item.get("caller")
        is_stray = isinstance(caller, dict) and caller.get("caller_id") not in (None, *programs)
        if str(item.get("type")).endswith("_call"):
            calls.append(item.get("call_id"))
        if is_stray and item.get("call_id") in calls:
            del item["caller"]
        if item.get("status", "") is None:
            del item["status"]
        item.pop("created_by", None)
        for part in output if isinstance(output := item.get("output"), list) else ():
            if isinstance(part, dict):
                part.pop("created_by", None)
    # A request to compact is valid only as the last item.
    return [item for item in items if item.get("type") != "compaction_trigger" or item is items[-1]]
