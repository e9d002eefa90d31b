"""What a bundle's config holds beside plain values, and how an argument is taken or refused."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from gpujobs.errors import InputError
from gpujobs.nested import leaves, one_or_many

NEEDED = object()
"""The default of an argument that has none."""
_FOR_EACH_KEY = (
    *("mode", "padding_mode", "align_corners", "scale_extent", "dtype", "nearest_interp", "orig_keys"),
    *("sigmoid", "softmax", "other", "argmax", "to_onehot", "threshold", "rounding"),
)


class UnsupportedError(InputError):
    """A bundle asks for something that we can't do as MONAI does."""


@dataclass(frozen=True)
class Code:
    """An entry whose value only running it would give. That matters only if the value is needed."""

    id: str
    text: str
    function: str = ""
    """If it is a call: the function's whole name, or that of a method of `owner`."""
    owner: Any = None
    args: tuple[Any, ...] = ()

    def __str__(self) -> str:
        return f"{self.text} (at {self.id})"


class OneOf:
    """The values of an argument that are honoured. The first is MONAI's default."""

    def __init__(self, *values: Any) -> None:
        self.values = values


@dataclass(frozen=True)
class Component:
    """An entry with a `_target_`."""

    id: str
    target: str
    args: dict[str, Any]

    @property
    def name(self) -> str:
        """MONAI's own classes go by their short names, and a transform has three spellings."""
        name = self.target.rpartition(".")[2] if self.target.startswith("monai.") else self.target
        return name.removesuffix("Dict").removesuffix("D") + "d" if name.endswith(("Dict", "D")) else name

    def __str__(self) -> str:
        return f"{self.target} (at {self.id})"

    def refusal(self, what: str = "") -> UnsupportedError:
        return UnsupportedError(f"{self} isn't supported{' ' * bool(what)}{what}")

    def take(self, ignored: str = "", /, **defaults: Any) -> SimpleNamespace:
        """Its arguments, of which any other is refused. Those `ignored` can't change the result."""
        taken = {name: each.values[0] if isinstance(each, OneOf) else each for name, each in defaults.items()}
        for name, value in self.args.items():
            if name in ignored.split():
                continue
            if code := next((each for each in leaves(value) if isinstance(each, Code)), None):
                raise self.refusal(f"with {name}={code}")
            allowed = defaults.get(name, OneOf())
            if isinstance(allowed, OneOf) and value not in allowed.values:
                raise self.refusal(f"with {name}={value}")
            taken[name] = value
        if missing := [name for name, value in taken.items() if value is NEEDED]:
            raise InputError(f"{self} lacks its {missing[0]}")
        return SimpleNamespace(**taken)

    def for_key(self, key: str) -> "Component | None":
        """A dictionary transform as it applies to one key. None if it leaves that alone."""
        keys = one_or_many(self.args.get("keys", []))
        if not (keys and all(isinstance(each, str) for each in keys)):
            raise self.refusal(f"with keys={', '.join(map(str, keys))}")
        if key not in keys:
            return None
        args = {
            name: value for name, value in self.args.items() if name not in ("keys", "allow_missing_keys")
        }
        for name in _FOR_EACH_KEY:
            if isinstance(value := args.get(name), list | tuple) and len(value) == len(keys):
                args[name] = value[keys.index(key)]
        return replace(self, args=args)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """For values of the wrong type or range, on which MONAI would fail too."""
        try:
            yield
        except UnsupportedError:
            raise
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            if str(self) in str(error):
                raise
            raise InputError(f"{self} has a wrong argument: {error}") from None


def flattened(transform: Any) -> list[Any]:
    """The transforms within any depth of `Compose`."""
    if not (isinstance(transform, Component) and transform.name == "Compose"):
        return [] if transform is None else [transform]
    transform.take("transforms log_stats map_items", lazy=OneOf(False), overrides=OneOf(None))
    return [each for part in one_or_many(transform.args.get("transforms")) for each in flattened(part)]


def known(entry: Any, *names: str) -> Component:
    """The entry, if it is one of these classes."""
    if not (isinstance(entry, Component) and entry.name in names):
        raise UnsupportedError(f"{entry} isn't supported")
    return entry


def one_number(entry: Component, name: str, value: Any) -> Any:
    """From an argument that may have a number for each axis, if they are all the same."""
    if len(set(one_or_many(value))) != 1:
        raise entry.refusal(f"with {name}={value}, which differs between the axes")
    return one_or_many(value)[0]
