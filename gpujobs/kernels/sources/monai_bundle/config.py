"""A bundle's JSON or YAML, with its `%` macros, `@` references and `_disabled_` resolved as data."""

import json
import re
from typing import Any

from gpujobs.errors import InputError, require
from gpujobs.kernels.sources.monai_bundle.entries import Code, Component
from gpujobs.kernels.sources.monai_bundle.expressions import REFERENCE, Expression
from gpujobs.kernels.sources.packages import Package
from gpujobs.nested import leaves

INFERENCE = tuple(f"configs/inference.{suffix}" for suffix in ("json", "yaml", "yml"))
METADATA = "configs/metadata.json"
_MACRO = re.compile(r"%(?:(.*\.(?:json|ya?ml))(?:::|$))?(.*)", re.IGNORECASE | re.DOTALL)
_RELATIVE = re.compile(r"([@%])((?:::)+)")
_NO_ARGUMENTS = ("_target_", "_disabled_", "_requires_", "_desc_", "_mode_")
_MOST_ENTRIES = 200_000
_ABSENT = object()


class Config:
    """Entries go by MONAI's ids, such as `preprocessing::transforms::2`."""

    def __init__(self, package: Package) -> None:
        self._package, self._count = package, 0
        self.files: dict[str, Any] = {}
        """Those that have been read."""
        self.required: list[Code] = []
        """The statements in the `_requires_` of the components that have been read."""
        self._values: dict[str, Any] = {}
        self._tree = self._file(next(filter(package.has, INFERENCE)))
        # The bundle is where it is now, wherever its author kept it.
        self._tree = {"_meta_": self._file(METADATA) if package.has(METADATA) else {}} | self._tree
        self._tree["bundle_root"] = "."
        try:
            self._tree = self._expanded(self._tree, ())
        except RecursionError:
            raise InputError("its config has a macro or an alias that holds itself") from None

    @property
    def tree(self) -> dict[str, Any]:
        """All of it without macros, as MONAI's parser can take it."""
        return self._tree

    def get(self, id: str) -> Any:
        """Plain values, a `Component` or `Code`. None for what is absent or disabled."""
        return None if _find(self._tree, id) is _ABSENT else self._look_up(id)

    def _look_up(self, id: str) -> Any:
        if id not in self._values:
            self._values[id] = Code(id, f"@{id}, which refers to itself")
            raw = _find(self._tree, id)
            self._values[id] = (
                Code(id, f"@{id}, which isn't defined") if raw is _ABSENT else self._read(raw, id)
            )
        return self._values[id]

    def _read(self, raw: Any, id: str) -> Any:
        if isinstance(raw, str) and raw.startswith("$"):
            return Expression(Code(id, raw), self._look_up, self._package).value()
        if isinstance(raw, str) and (reference := REFERENCE.fullmatch(raw)):
            return self._look_up(reference[1])
        if not isinstance(raw, dict | list):
            return raw
        parts = {}
        for key, part in raw.items() if isinstance(raw, dict) else enumerate(raw):
            value = self._read(part, f"{id}::{key}")
            if value is not None or not (isinstance(part, dict) and "_target_" in part):
                parts[key] = value
        if isinstance(raw, list):
            return list(parts.values())
        if "_target_" not in parts:
            return parts
        if component := _component(parts, id):
            self.required += [each for each in leaves(parts.get("_requires_")) if isinstance(each, Code)]
        return component

    def _expanded(self, raw: Any, place: tuple[str, ...]) -> Any:
        self._count += 1
        if self._count > _MOST_ENTRIES:
            raise InputError(f"its config has more than {_MOST_ENTRIES} entries")
        if isinstance(raw, dict):
            return {key: self._expanded(part, (*place, str(key))) for key, part in raw.items()}
        if isinstance(raw, list):
            return [self._expanded(part, (*place, str(key))) for key, part in enumerate(raw)]
        if not (isinstance(raw, str) and raw.startswith(("@", "%", "$")) and place[0] != "_meta_"):
            return raw

        def absolute(match: re.Match[str]) -> str:
            return match[1] + "".join(f"{key}::" for key in place[: -len(match[2]) // 2])

        text = _RELATIVE.sub(absolute, raw.replace("#", "::"))
        if not (macro := _MACRO.fullmatch(text)):
            return text
        found = _find(self._file(macro[1]) if macro[1] else self._tree, macro[2])
        if found is _ABSENT:
            raise InputError(f"the macro {raw} (at {'::'.join(place)}) names no entry")
        return self._expanded(found, place)

    def _file(self, name: str) -> dict[str, Any]:
        if name not in self.files:
            data = self._package.read(name)
            yaml = None if name.lower().endswith("json") else require("yaml", "monai", f"reading {name}")
            malformed = yaml.YAMLError if yaml else ValueError
            try:
                self.files[name] = yaml.safe_load(data) if yaml else json.loads(data)
            except (ValueError, RecursionError, malformed) as error:
                raise InputError(f"{name} can't be read: {' '.join(str(error).split())}") from None
            if not isinstance(self.files[name], dict):
                raise InputError(f"{name} holds no named entries")
        return self.files[name]


def _find(tree: Any, id: str) -> Any:
    for key in id.split("::") if id else ():
        if isinstance(tree, list):
            tree = {str(index): part for index, part in enumerate(tree)}
        if not (isinstance(tree, dict) and key in tree):
            return _ABSENT
        tree = tree[key]
    return tree


def _component(parts: dict[Any, Any], id: str) -> Component | Code | None:
    target, disabled = parts["_target_"], parts.get("_disabled_", False)
    if isinstance(disabled, Code):
        return Code(id, f"{target} with _disabled_={disabled.text}")
    if disabled.lower().strip() == "true" if isinstance(disabled, str) else disabled:
        return None
    if parts.get("_mode_", "default") != "default":
        return Code(id, f"{target} with _mode_={parts['_mode_']}")
    return Component(id, str(target), {key: part for key, part in parts.items() if key not in _NO_ARGUMENTS})
