"""Which calls may run, and a person's answer when the rules say to ask."""

import fnmatch
import re
from collections.abc import Iterable

from statebus._model.agent import Permissions, Rule
from statebus._model.blocks import ToolUseBlock
from statebus._model.json import dump_json
from statebus._model.values import optional_text
from statebus._state import tools
from statebus._state.base import Reader, Writer, applies
from statebus._state.buckets import Root
from statebus._state.turns import EXPLANATIONS, close_call
from statebus.events import PermissionsChanged, ToolStarted, ToolStatusChanged


@applies(PermissionsChanged)
def _changed(root: Root, event: PermissionsChanged) -> None:
    root.permissions = event.permissions


def decide(permissions: Permissions, call: ToolUseBlock) -> str:
    """Return deny, ask or allow: the strictest rule that matches, or else the mode."""
    actions = {rule.action for rule in permissions.rules if _matches(rule, call)}
    for action in ("deny", "ask", "allow"):
        if action in actions and not (action == "ask" and _remembered(permissions, call)):
            return action
    return permissions.mode


def _remembered(permissions: Permissions, call: ToolUseBlock) -> bool:
    """An allow rule for exactly this call answers an ask rule, or "always" would ask again."""
    return _exact_rule("allow", call) in permissions.rules


def _matches(rule: Rule, call: ToolUseBlock) -> bool:
    if rule.exact and rule.arguments.keys() != call.input.keys():
        return False
    return fnmatch.fnmatchcase(call.name, rule.tool) and all(
        name in call.input
        and _fits(call.input[name], pattern, rule.action != "allow" and not rule.exact)
        for name, pattern in rule.arguments.items()
    )


def _fits(value: object, pattern: str, anywhere: bool) -> bool:
    """A rule that restricts also looks inside lists and objects, so that it does not fail open."""
    if fnmatch.fnmatchcase(_as_text(value), pattern):
        return True
    if anywhere and isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return any(_fits(item, pattern, anywhere) for item in items)
    return anywhere and isinstance(value, bool) and pattern == str(value)


def _exact_rule(action: str, call: ToolUseBlock) -> Rule:
    arguments = {name: _literal(_as_text(value)) for name, value in call.input.items()}
    return Rule(action, _literal(call.name), arguments, exact=True)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else dump_json(value)


def _literal(text: str) -> str:
    return re.sub(r"[*?\[]", r"[\g<0>]", text)


def admit(state: Writer, key: str, action: str) -> None:
    """Take a call as far towards ``action`` (run or submit) as the rules allow."""
    record = tools.find(state._root, key)
    call = record.call
    if record.status == "finished":
        return
    verdict = decide(state._root.permissions, call)
    if record.status not in tools.NOT_STARTED:
        tools.step(record, action)
    elif verdict == "deny":
        close_call(state, call, "denied")
    elif call.input_error is not None:
        problem = f"The arguments could not be read ({call.input_error}). Send the call again."
        close_call(state, call, "invalid_arguments", problem)
    elif record.status == "pending" and verdict == "ask":
        state._emit(ToolStatusChanged, call, tools.step(record, "ask"))
    elif record.status != "asking":
        status = tools.step(record, action)
        if status == "running":
            state._emit(ToolStarted, call)
        else:
            state._emit(ToolStatusChanged, call, status)


class PermissionReader(Reader):
    __slots__ = ()

    @property
    def permissions(self) -> Permissions:
        return self._root.permissions


class PermissionWriter(Writer):
    __slots__ = ()

    def set_permissions(
        self, rules: Iterable[Rule] | None = None, *, mode: str | None = None
    ) -> None:
        """Replace the rules, the mode (allow, ask or deny) for calls that match none, or both."""
        changes = {"mode": mode, "rules": rules}
        self._permit(**{name: value for name, value in changes.items() if value is not None})
        self._settle()

    def approve(self, call: str | ToolUseBlock, *, remember: bool = False) -> None:
        """Let one call run. With ``remember``, so may later ones with the very same arguments."""
        record = tools.find(self._root, call)
        self._emit(ToolStatusChanged, record.call, tools.step(record, "approve"))
        if remember:
            self._remember(_exact_rule("allow", record.call))
        self._settle()

    def deny(
        self, call: str | ToolUseBlock, reason: str | None = None, *, remember: bool = False
    ) -> None:
        """Close a call that has not started with an error result, which gives the reason."""
        record = tools.find(self._root, call)
        tools.step(record, "deny")
        text = f"{EXPLANATIONS['denied']} {optional_text(reason, 'reason') or ''}".strip()
        close_call(self, record.call, "denied", text)
        if remember:
            self._remember(_exact_rule("deny", record.call))
        self._settle()

    def _remember(self, rule: Rule) -> None:
        if rule not in self._root.permissions.rules:
            self._permit(rules=(*self._root.permissions.rules, rule))

    def _permit(self, **changes: object) -> None:
        permissions = self._root.permissions.replace(**changes)
        if permissions != self._root.permissions:
            self._emit(PermissionsChanged, permissions)
