"""The `$` expressions that are plain data: literals, arithmetic, choices and paths. None is ever run."""

import ast
import operator
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from gpujobs.kernels.sources.monai_bundle.entries import Code
from gpujobs.kernels.sources.packages import Package
from gpujobs.nested import leaves

REFERENCE = re.compile(r"@(\w*(?:::\w*)*)")
_LOOK_UP = "__reference__"
_LARGEST, _LONGEST = 2**63, 10_000
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (len, list, tuple, int, float, bool, min, max, round)},
    "os.path.join": posixpath.join,
}
_NAMED_WORD = re.compile(
    r"(?:torch|np|numpy)\.((?:float|u?int)\d+)|monai\.[\w.]*(?:CommonKeys|Mode)\.([A-Z]+)"
)
"""A dtype, or a member of one of MONAI's enumerations, for which MONAI also takes the plain word."""


class _NotDataError(Exception):
    pass


@dataclass(frozen=True)
class Expression:
    code: Code
    look_up: Callable[[str], Any]
    package: Package

    def value(self) -> Any:
        source = REFERENCE.sub(rf"{_LOOK_UP}('\1')", self.code.text[1:].strip())
        try:
            return self._value(ast.parse(source, mode="eval").body)
        except SyntaxError:  # an import, say
            return self.code

    def _value(self, node: ast.expr) -> Any:
        try:
            return self._read(node)
        except (_NotDataError, TypeError, LookupError, ArithmeticError, ValueError):
            return self.code

    def _data(self, node: ast.expr) -> Any:
        """An operand. Code can be moved about in a list, but nothing can be computed from it."""
        if isinstance(value := self._read(node), Code):
            raise _NotDataError
        return value

    def _plain(self, node: ast.expr) -> Any:
        value = self._read(node)
        if any(isinstance(each, Code) for each in leaves(value)):
            raise _NotDataError
        return value

    def _read(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.List(parts) | ast.Tuple(parts):
                return (list if isinstance(node, ast.List) else tuple)(map(self._value, parts))
            case ast.Dict(keys, values) if all(keys):
                return {self._plain(k): self._value(v) for k, v in zip(keys, values, strict=True) if k}
            case ast.UnaryOp(op, operand):
                return _OPERATORS[type(op)](self._data(operand))
            case ast.BinOp(left, op, right):
                return _arithmetic(op, self._data(left), self._data(right))
            case ast.Compare(left, [comparison], [right]):
                return _OPERATORS[type(comparison)](self._plain(left), self._plain(right))
            case ast.BoolOp(both, [left, right]):
                value = self._data(left)
                return self._read(right) if bool(value) == isinstance(both, ast.And) else value
            case ast.IfExp(test, body, otherwise):
                return self._read(body if self._data(test) else otherwise)
            case ast.Subscript(whole, index):
                return self._data(whole)[self._plain(index)]
            case ast.Slice(start, stop, step):
                return slice(*(each and self._plain(each) for each in (start, stop, step)))
            case ast.Attribute() if word := _NAMED_WORD.fullmatch(ast.unparse(node)):
                return (word[1] or word[2]).lower()
            case ast.Call():
                return self._call(node)
        raise _NotDataError

    def _call(self, node: ast.Call) -> Any:
        name = ast.unparse(node.func)
        if name == _LOOK_UP:
            return self.look_up(self._plain(node.args[0]))
        if name in _FUNCTIONS and not node.keywords:
            return _FUNCTIONS[name](*map(self._plain, node.args))
        if name in ("os.path.exists", "os.path.isfile"):
            return self.package.has(self._plain(node.args[0]))
        owner = None
        if isinstance(node.func, ast.Call):
            owner, name = self._value(node.func), "__call__"
        elif isinstance(node.func, ast.Attribute) and isinstance(node.func.value, ast.Call):
            owner, name = self._value(node.func.value), node.func.attr
            places = [ast.unparse(each) for each in (*node.args, *node.keywords)]
            if name in ("to", "cuda", "cpu", "eval") and all(re.search("device|cuda|cpu", p) for p in places):
                return owner  # the workers place the network
        return replace(self.code, function=name, owner=owner, args=tuple(map(self._value, node.args)))


def _arithmetic(op: ast.operator, left: Any, right: Any) -> Any:
    """Within limits, so that a slip can't fill the memory."""
    numbers = [abs(each) for each in (left, right) if isinstance(each, int | float)]
    lengths = [len(each) for each in (left, right) if isinstance(each, str | list | tuple)]
    too_long = lengths and (sum(lengths) * max(numbers, default=1) > _LONGEST or isinstance(op, ast.Mod))
    if too_long or max(numbers, default=0) > _LARGEST or (isinstance(op, ast.Pow) and abs(right) > 64):
        raise _NotDataError
    return _OPERATORS[type(op)](left, right)
