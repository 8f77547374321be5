"""Which calls may run, and a person's answer when the rules say to ask."""

import fnmatch
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from statebus._model.agent import ACTIONS, Permissions, Rule
from statebus._model.blocks import ToolUseBlock
from statebus._model.json import dump_json
from statebus._model.values import optional_text
from statebus._state import tools
from statebus._state.base import Reader, Writer
from statebus._state.buckets import Root, ToolCall
from statebus._state.conversation import entry_of
from statebus._state.turns import EXPLANATIONS, close_call
from statebus.errors import RefusedError
from statebus.events import MessageReplaced, PermissionsChanged, RuleAdded, ToolStatusChanged

#: While the rules take fewer characters than this, a remembered one is logged with all the others.
_FEW_RULES = 4096
_HASHED = "erased:sha256"
_WITHOUT_WILDCARDS = re.compile(r"(?:[^*?\[]++|\[[*?\[]\])*+")


def apply_changed(root: Root, event: PermissionsChanged) -> None:
    root.permissions = event.permissions


def apply_rule_added(root: Root, event: RuleAdded) -> None:
    root.permissions = root.permissions.replace(rules=(*root.permissions.rules, event.rule))


def decide(permissions: Permissions, call: ToolUseBlock) -> str:
    """Return deny, ask or allow: the strictest rule that matches, or else the mode."""
    text_of = functools.cache(lambda name: _as_text(call.input[name]))
    digest = functools.cache(lambda: _digest(exact_rule("allow", call).arguments))
    actions = {rule.action for rule in permissions.rules if _matches(rule, call, text_of, digest)}
    for action in ("deny", "ask", "allow"):
        if action in actions and not (action == "ask" and _remembered(permissions, call)):
            return action
    return permissions.mode


def strictest(call: ToolUseBlock, *layers: Permissions | None) -> str:
    """Have each set of rules decide alone, so that nothing in one can lift a rule of another."""
    return min((decide(layer, call) for layer in layers if layer is not None), key=ACTIONS.index)


def _remembered(permissions: Permissions, call: ToolUseBlock) -> bool:
    """An allow rule for exactly this call answers an ask rule, or "always" would ask again."""
    rule = exact_rule("allow", call)
    is_literal = _HASHED not in call.input and rule in permissions.rules
    return is_literal or rule.replace(arguments=_digest(rule.arguments)) in permissions.rules


def hashed(rule: Rule) -> Rule:
    """Return a remembered rule in a form that matches the same call, but does not quote it."""
    is_literal = all(map(_WITHOUT_WILDCARDS.fullmatch, rule.arguments.values()))
    if rule.exact and is_literal and rule.arguments and _HASHED not in rule.arguments:
        return rule.replace(arguments=_digest(rule.arguments))
    return rule


def _digest(arguments: Mapping[str, str]) -> dict[str, str]:
    import hashlib

    return {_HASHED: hashlib.sha256(dump_json(sorted(arguments.items())).encode()).hexdigest()}


def _matches(
    rule: Rule, call: ToolUseBlock, text_of: Callable[[str], str], digest: Callable[[], object]
) -> bool:
    if rule.exact and _HASHED in rule.arguments:
        return _is_like(call.name, rule.tool) and rule.arguments == digest()
    if rule.exact and rule.arguments.keys() != call.input.keys():
        return False
    # A rule that restricts also looks inside lists and objects, so that it does not fail open.
    anywhere = rule.action != "allow" and not rule.exact
    return _is_like(call.name, rule.tool) and all(
        name in call.input
        and (_is_like(text_of(name), pattern) or (anywhere and _holds(call.input[name], pattern)))
        for name, pattern in rule.arguments.items()
    )


def _holds(value: object, pattern: str) -> bool:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return any(_is_like(_as_text(item), pattern) or _holds(item, pattern) for item in items)
    return isinstance(value, bool) and pattern == str(value)


def _is_like(text: str, pattern: str) -> bool:
    # A remembered argument can be a whole file, and compiling that as a pattern takes seconds.
    if not _WITHOUT_WILDCARDS.fullmatch(pattern):
        return fnmatch.fnmatchcase(text, pattern)
    return len(text) <= len(pattern) <= 3 * len(text) and _literal(text) == pattern


def exact_rule(action: str, call: ToolUseBlock) -> Rule:
    arguments = {name: _literal(_as_text(value)) for name, value in call.input.items()}
    return Rule(action, _literal(call.name), arguments, exact=True)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else dump_json(value)


def _literal(text: str) -> str:
    return text.replace("[", "[[]").replace("*", "[*]").replace("?", "[?]")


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

    def approve(
        self,
        call: str | ToolUseBlock,
        *,
        remember: bool = False,
        input: Mapping[str, Any] | None = None,
    ) -> None:
        """Let one call run. With ``remember``, so may later ones with the very same arguments.

        ``input`` replaces the arguments, in the transcript too. If a guard or a deny rule is
        against them, this raises `RefusedError` and the call stays as it was.
        """
        record = tools.find(self._root, call)
        status = tools.step(record, "approve")
        if input is not None:
            self._edit(record, input)
            record = tools.find(self._root, record.call.key)
        self._emit(ToolStatusChanged, record.call, status)
        if remember:
            self._remember(exact_rule("allow", record.call))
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
            self._remember(exact_rule("deny", record.call))
        self._settle()

    def _edit(self, record: ToolCall, input: Mapping[str, Any]) -> None:
        old = entry_of(self._root, record.message_id).message
        call = record.call.replace(input=input, arguments=None, input_error=None)
        place = [getattr(block, "key", None) for block in old.content].index(call.key)
        new = old.replace(content=(*old.content[:place], call, *old.content[place + 1 :]))
        guarded = next(c for c in self._guarded(new).tool_calls if c.key == call.key)
        if strictest(guarded, self._root.permissions, self._policy.permissions) == "deny":
            raise RefusedError("a rule denies the call with these arguments")
        if dump_json(guarded.input) != dump_json(record.call.input) or record.call.input_error:
            # The rest of the message has been through the guards once already.
            new = old.replace(content=(*old.content[:place], guarded, *old.content[place + 1 :]))
            self._emit(MessageReplaced, new, self._checked_tokens(new))

    def _remember(self, rule: Rule) -> None:
        rules = self._root.permissions.rules
        if rule in rules:
            return
        sizes = (64 + sum(map(len, each.arguments.values())) for each in rules)
        if self._policy.format_1 or all(n < _FEW_RULES for n in itertools.accumulate(sizes)):
            self._permit(rules=(*rules, rule))
        else:
            self._emit(RuleAdded, rule)

    def _permit(self, **changes: object) -> None:
        permissions = self._root.permissions.replace(**changes)
        if permissions != self._root.permissions:
            self._emit(PermissionsChanged, permissions)
