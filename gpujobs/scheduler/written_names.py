"""The names in other modules that a source text writes to, such as `config.cfg.rate` or `numpy.load`.

A value that differs between the script and a worker may be each process's own, such as its device. Only the
code tells that the script has set it. Patterns read it, as parsing would slow every start, and a name too
many only carries a value that the worker would have had anyway.
"""

import re
from contextlib import suppress
from functools import lru_cache
from importlib.util import resolve_name
from typing import NamedTuple

_IMPORT = re.compile(r"(?:from +([\w.]+) +)?import +(?:\(([^)]*)|([\w.,* ]+))")
_ASSIGNED = re.compile(r"(?:^|[;:]) *((?:[\w.]+(?:\[.*?\])? *, *)*\w+[.[][^=\n(]*?) *[-+*/|]*=(?!=)", re.M)
_PATCHED = re.compile(r"""(?:setattr|patch|patch\.object|vars)\(\s*["']?([\w.]+)(?:,\s*["'](\w+)["'])?""")
_EDITED = re.compile(
    r"(?<![\w.])(\w[\w.]*?)(?:\[.*?\]|\.__dict__)?\.(?:append|extend|insert|add|pop|remove|clear|eval|train|half"
    r"|double|(?:update|set|merge|load|read|parse|fit|register|configure|init)\w*)\("
)


class WrittenNames(NamedTuple):
    imports: dict[str, str]
    """The full name behind each imported one."""
    assigned: set[str]
    edited: set[str]
    """Those of objects that may be changed in place."""
    own: set[str]
    """Names that weren't imported, and whose attributes are assigned."""


@lru_cache(maxsize=4096)
def written_names(source: bytes, package: str = "") -> WrittenNames:
    text = source.decode(errors="replace")
    imports, starred = _imports(text, package)
    found = WrittenNames(imports, set(), set(), set())

    def add(names: set[str], name: str) -> None:
        root, dot, rest = name.partition(".")
        roots = [imports[root]] if root in imports else [f"{module}.{root}" for module in starred]
        names.update(each + dot + rest for each in roots)

    for targets in _ASSIGNED.findall(text):
        for name, item in re.findall(r"([\w.]+)(\[.*\])?", targets):
            if item or "." in name:
                add(found.edited if item else found.assigned, name)
            if "." in name:
                found.own.add(name.partition(".")[0])
    for name, attribute in _PATCHED.findall(text):
        add(found.assigned if attribute else found.edited, f"{name}.{attribute}".rstrip("."))
        found.own.add(name)
        if not attribute:  # the whole name in a string, or a module whose attributes a loop sets
            found.assigned.add(f"{imports[name]}.*" if name in imports else name)
    for name in _EDITED.findall(text):
        add(found.edited, name)
    found.own.difference_update(imports)
    return found


def _imports(text: str, package: str) -> tuple[dict[str, str], list[str]]:
    imports, starred = {}, []
    for module, enclosed, plain in _IMPORT.findall(text):
        with suppress(ImportError, ValueError):
            module = resolve_name(module, package)
        for name, alias in re.findall(r"([\w.*]+)(?: +as +(\w+))?", re.sub("#.*", "", enclosed) or plain):
            if name == "*":
                starred.append(module)
            elif module or alias:
                imports[alias or name] = f"{module}.{name}".lstrip(".")
            else:
                imports[name.partition(".")[0]] = name.partition(".")[0]
    return imports, starred
