"""The names in other modules that a source text writes to, such as `config.cfg.rate` or `numpy.load`.

A value that differs between the script and a worker may be each process's own, such as its device. Only the
code tells that the script has set it. Patterns read it, as parsing would slow every start, and a name too
many only carries a value that the worker would have had anyway.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.util import resolve_name
from typing import NamedTuple

_IMPORT = re.compile(r"(?:from +([\w.]+) +)?import +(?:\(([^)]*)|([\w.,* ]+))")
_ASSIGNED = re.compile(r"(?:^|;|: )([^=\n;#]{1,160})(?<![<>!])=(?!=)", re.M)
_PATCHED = re.compile(r"""(?:setattr|patch|patch\.object|vars)\(\s*["']?([\w.]+)(?:,\s*["'](\w+)["'])?""")
_EDITED = re.compile(
    r"(?<![\w.])(\w[\w.]*?)(?:\[.{0,80}?\]|\.__dict__)?\.(?:append|extend|insert|add|pop|remove|clear|eval"
    r"|train|half|double|(?:update|set|merge|load|read|parse|fit|register|configure|init)\w*)\("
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
        targets = re.sub(r"\[[^\]]*\]", "[]", targets).rpartition(": ")[2]
        for name, item in () if "(" in targets else re.findall(r"(?<![\w.\]])([\w.]+)(\[)?", targets):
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
    flagged = re.findall(r"(\w+)\.\w+ = True", text) if found.own else ()  # of work that a worker hasn't done
    found.own.difference_update(imports, flagged)
    return found


def written_by_calls(script: bytes, module: str, source: bytes) -> Iterator[tuple[str, str]]:
    """The globals that the script's calls to a module's functions assign or edit, and which of the two.

    A function that tests a global fills a cache, and does so in a worker too. One that sets a flag has
    effects that don't travel.
    """
    called = _called(script)
    for name in (full.rpartition(".")[2] for full in called if full.rpartition(".")[0] == module):
        found = re.search(rf"^def {name}\(.*?(?=^[^\s#)]|\Z)", source.decode(errors="replace"), re.M | re.S)
        body = found[0] if found else ""
        assigned = set(re.findall(r"\w+", " ".join(re.findall(r"^\s+global ([\w, ]+)", body, re.M))))
        edited = {*re.findall(r"\s(\w+)\[.*\] = ", body, re.M), *_EDITED.findall(body)} - assigned
        names = "|".join(map(re.escape, assigned | edited))
        if not re.search(rf"\b(if|try)\b.*\b({names})\b|\b({names}) = True|except KeyError", body):
            yield from ((f"{module}.{each}", "assigned") for each in assigned)
            yield from ((f"{module}.{each}", "edited") for each in edited)


@lru_cache(maxsize=1)
def _called(script: bytes) -> set[str]:
    imports = written_names(script).imports
    calls = re.findall(r"(?<![\w.])(?=(?<=@)|[\w.]+\()(\w+)([\w.]*)", script.decode(errors="replace"))
    return {imports[root] + rest for root, rest in calls if root in imports}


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
