"""Chats in which editing or regenerating a message starts a branch."""

from collections.abc import Mapping

from statebus.formats.files._types import Node


def shown_branch(
    messages: Mapping[str, Node], parents: Mapping[str, str], leaf: object
) -> list[Node]:
    """Return the messages from the root to ``leaf``, and report the others.

    ``parents`` has every node of the tree, in the file's order, and "" for a root's parent. Where
    the leaf is not named, it is the last one. Where a parent is lost, the file's order stands in.
    """
    order = list(parents)
    before = dict(zip(order[1:], order, strict=False))
    if not (isinstance(leaf, str) and leaf in parents):
        inner = set(parents.values())
        leaf = next((key for key in reversed(order) if key not in inner), "")
    path: dict[str, None] = {}
    while leaf in parents and leaf not in path:
        path[leaf] = None
        parent = parents[leaf]
        leaf = before.get(leaf, "") if parent and parent not in parents else parent
    for key, node in messages.items():
        if key not in path:
            node.report("skipped: an abandoned branch")
    return [messages[key] for key in reversed(path) if key in messages]
