"""The small values that an agent's state holds beside its messages."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from statebus._model.data import Data, checked, value_class
from statebus._model.values import (
    EMPTY,
    FrozenDict,
    check_choice,
    check_flag,
    check_name,
    clean_text,
    freeze_mapping,
    new_id,
    optional_text,
    wrong_type,
)

ACTIONS = ("deny", "ask", "allow")
TASK_STATUSES = ("pending", "in_progress", "completed", "cancelled")


def _action(value: object, path: str) -> Any:
    return check_choice(value, path, ACTIONS)


def _texts(value: object, path: str) -> Mapping[str, str]:
    items = freeze_mapping(value, path).items()
    return FrozenDict({key: clean_text(item, f"{path}[{key!r}]") for key, item in items}) or EMPTY


def listed(value: object, path: str) -> tuple[Any, ...]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise wrong_type(path, "a list", value)
    return tuple(value)


@value_class
class Rule(Data):
    """Deny, ask about or allow the calls that match.

    ``tool`` and the values of ``arguments`` are shell-style patterns, as in `fnmatch`. A call
    matches when its name does, and so does each named argument (as JSON, if it is not a string).
    With ``exact`` it may have no other arguments.
    """

    action: str = checked(_action)
    tool: str = checked(clean_text, default="*")
    arguments: Mapping[str, str] = checked(_texts, default=EMPTY)
    exact: bool = checked(check_flag, default=False, kw_only=True)


def _rules(value: object, path: str) -> tuple[Rule, ...]:
    rules = listed(value, path)
    for index, rule in enumerate(rules):
        if type(rule) is not Rule:
            raise wrong_type(f"{path}[{index}]", "a Rule", rule)
    return rules


@value_class
class Permissions(Data):
    """The rules, and the ``mode`` that decides a call which none of them matches."""

    mode: str = checked(_action, default="allow")
    rules: Sequence[Rule] = checked(_rules, default=())


def _ids(value: object, path: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(check_name(item, path) for item in listed(value, path)))


@value_class
class Task(Data):
    """An item of the session's to-do list."""

    title: str = checked(clean_text)
    id: str = checked(check_name, factory=new_id, kw_only=True)
    status: str = checked(
        lambda value, path: check_choice(value, path, TASK_STATUSES),
        default="pending",
        kw_only=True,
    )
    owner: str | None = checked(optional_text, default=None, kw_only=True)
    blocked_by: Sequence[str] = checked(_ids, default=(), kw_only=True)
    description: str = checked(clean_text, default="", kw_only=True)


def _folder(value: object, path: str) -> str | None:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    return None if value is None else check_name(value, path, limit=32_768)


def _groups(value: object, path: str) -> Mapping[str, Any]:
    groups = freeze_mapping(value, path)
    for name, settings in groups.items():
        if not isinstance(settings, dict):
            raise wrong_type(f"{path}[{name!r}]", "a dict of settings", settings)
    return groups


@value_class
class ToolContext(Data):
    """Where a session's tools work. ``groups`` maps each active tool group to its settings."""

    cwd: str | None = checked(_folder, default=None)
    env: Mapping[str, str] = checked(_texts, default=EMPTY, repr=False)
    groups: Mapping[str, Any] = checked(_groups, default=EMPTY)
