"""The one walk over a function's code, for all that reads what a function does."""

from collections.abc import Iterator
from dis import Instruction, get_instructions
from types import CodeType


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and then that of the functions, classes and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def names_in(code: CodeType) -> list[str]:
    """Its globals and attributes."""
    return [name for each in codes_in(code) for name in each.co_names]


def steps_in(code: CodeType) -> Iterator[Instruction]:
    return (step for each in codes_in(code) for step in get_instructions(each))
