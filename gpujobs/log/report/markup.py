"""HTML in which every plain string is text. Only `tag` makes markup."""

from collections.abc import Iterable
from html import escape
from typing import TypeAlias

Child: TypeAlias = "str | Iterable[Child] | None"
_VOID = {"meta", "img"}


class Markup(str):
    """Text that is already HTML."""


def tag(name: str, /, *children: Child, **attributes: object) -> Markup:
    """An element. In an attribute's name, `_` stands for `-`, and `cls` is the class."""
    written = "".join(
        f' {"class" if key == "cls" else key.replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>" + ("" if name in _VOID else f"{_joined(children)}</{name}>"))


def _joined(child: Child) -> str:
    if isinstance(child, str):
        return child if isinstance(child, Markup) else escape(child, quote=False)
    return "".join(map(_joined, child or ()))
