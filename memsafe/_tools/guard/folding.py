"""Arithmetic, comparisons and truth, where the operands are known."""

import ast
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from memsafe._tools.guard.values import (
    IF_GIVEN,
    NONE,
    UNKNOWN,
    UNSET,
    Class,
    Const,
    Container,
    Function,
    Instance,
    Lazy,
    Value,
    concatenate,
    either,
    many,
    options,
)

# A script may square a number or double a string again and again.
_LARGEST_NUMBER, _LONGEST_TEXT, _MOST_COMBINATIONS = 1 << 64, 1000, 64
_ZERO = Const(0)

_OPERATORS: dict[type[ast.AST], Callable[..., object]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: lambda left, right: (left + 0) * (right + 0),  # Numbers only: a repeated string can be huge.
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: lambda left, right: (left + 0) % right,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, whole: item in whole,
    ast.NotIn: lambda item, whole: item not in whole,
}


def fold(function: Callable[..., Any], operands: Sequence[Value]) -> Value:
    """The result of a harmless function, for every combination of what its operands may be."""
    choices = [options(operand) for operand in operands]
    if math.prod(map(len, choices)) > _MOST_COMBINATIONS:
        return UNKNOWN
    return either(_apply(function, combination) for combination in itertools.product(*choices))


def _apply(function: Callable[..., Any], operands: Sequence[Value]) -> Value:
    if IF_GIVEN in operands:
        return IF_GIVEN
    try:
        result = function(*map(_concrete, operands))
    except (TypeError, ValueError, ArithmeticError, LookupError, AttributeError):
        return UNKNOWN
    if isinstance(result, str):
        return Const(result) if len(result) <= _LONGEST_TEXT else UNKNOWN
    return Const(result) if isinstance(result, int | float) and abs(result) <= _LARGEST_NUMBER else UNKNOWN


def _concrete(value: Value) -> object:
    if isinstance(value, Const):
        return value.value
    if isinstance(value, Container) and value.is_exact:
        if value.is_mapping:
            return value.cells  # Good for `in` and `len`.
        constants = tuple(item.value for item in value.elements() if isinstance(item, Const))
        if len(constants) == len(value.cells):
            return constants
    raise ValueError("not a constant")


def operate(operation: ast.AST, *operands: Value) -> Value:
    left, right = operands[0], operands[-1]
    match operation:
        case ast.Not():
            known = truth(left)
            return UNKNOWN if known is None else Const(not known)
        case ast.Is() | ast.IsNot() | ast.Eq() | ast.NotEq() if left is UNSET and right == NONE:
            return operate(operation, NONE, NONE)
        case ast.Is() | ast.IsNot() if right == NONE and all(map(_is_an_object, options(left))):
            return Const(isinstance(operation, ast.IsNot))
        case ast.Mult() | ast.Div() | ast.FloorDiv() if _ZERO in operands:
            return _ZERO
        case ast.Add() if isinstance(left, Container) and isinstance(right, Container):
            return concatenate([left, right])
        case ast.Mult() if isinstance(left, Container):
            return many(either(left.elements()))
        case ast.BitOr() if isinstance(left, Container) and isinstance(right, Container) and left.is_mapping:
            return Container(left.cells | right.cells, is_mapping=True)
    function = _OPERATORS.get(type(operation))
    return fold(function, operands) if function else UNKNOWN


def truth(value: Value) -> bool | None:
    """None if it could be either."""
    answers = set(map(_truth_of_one, options(value)))
    return answers.pop() if len(answers) == 1 else None


def _truth_of_one(value: Value) -> bool | None:
    if isinstance(value, Const):
        return bool(value.value)
    if value is UNSET:
        return False
    if isinstance(value, Container):
        return None  # Code that is not read may have filled or emptied it.
    return True if _is_an_object(value) else None


def _is_an_object(value: Value) -> bool:
    if isinstance(value, Instance):
        return value.is_loader or isinstance(value.maker, Class)
    return isinstance(value, Container | Function | Class | Lazy)
