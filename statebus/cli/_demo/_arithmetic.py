"""The demo's calculator. It reads all of a sum, in exact fractions, or refuses it."""

import ast
import operator
import re
from collections.abc import Callable
from decimal import Context, Decimal, Inexact
from fractions import Fraction

_REFUSAL = "only numbers, brackets and + - * / % are supported"
#: Commas may set off thousands. Any other comma is left over, and so refused.
_NUMBER = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d{1,2})?"
#: The ways to write each sign. A % that is not between two numbers, evenly spaced, is a percentage.
SIGNS = {
    "+": r"\+|\bplus\b",
    "-": r"[-−–]|\bminus\b",
    "*": r"[*×·]|\btimes\b|\bmultiplied by\b|(?<=[ )])x(?= )|(?<=[1-9])x(?=\d)",
    "/": r"[/÷]|\bdivided by\b",
    "%": r"(?<=[\d)])%(?=[\d(])|(?<= )%(?= +[\d(])",
}
_OPERATORS: dict[type, Callable[..., Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def calculate(expression: str) -> str:
    return f"`{expression}` is {_written(_value(expression))}."


def _value(expression: str) -> Fraction:
    text = expression.lower()
    for sign, spellings in SIGNS.items():
        text = re.sub(spellings, sign, text)
    numbers: dict[str, Fraction] = {}

    def name(number: re.Match[str]) -> str:
        """Python would round a decimal, so each number gets a name. Other letters are lowercase."""
        numbers[key := f"N{len(numbers)}"] = Fraction(number[0].replace(",", ""))
        return f" {key} "

    named = re.sub(_NUMBER, name, text)
    is_percentage = text.count("%") > len(re.findall(SIGNS["%"], text))
    if is_percentage or not re.fullmatch(r"[-+*/%() N\d]+", named):
        raise ValueError(_REFUSAL)
    try:
        return _evaluate(ast.parse(named.strip(), mode="eval").body, numbers)
    except SyntaxError:
        raise ValueError(_REFUSAL) from None
    except ZeroDivisionError:
        raise ZeroDivisionError("division by zero") from None


def _evaluate(node: ast.expr, numbers: dict[str, Fraction]) -> Fraction:
    if isinstance(node, ast.Name):
        return numbers[node.id]
    if isinstance(node, ast.UnaryOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_evaluate(node.operand, numbers))
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        left, right = _evaluate(node.left, numbers), _evaluate(node.right, numbers)
        return _OPERATORS[type(node.op)](left, right)
    raise ValueError(_REFUSAL)


def _written(value: Fraction) -> str:
    context = Context(prec=len(str(abs(int(value)))) + 12, traps=[])
    digits = context.divide(Decimal(value.numerator), Decimal(value.denominator))
    return f"{'about ' if context.flags[Inexact] else ''}{digits:f}"
