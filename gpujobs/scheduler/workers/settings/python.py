"""The process-wide settings of Python's standard library."""

from functools import cache
from operator import attrgetter
from typing import Any

from gpujobs.scheduler.workers.settings.setting import Setting, functions


class _ByName(type):
    """A warning's category that matches by name, since the class itself might take an import."""

    def __subclasscheck__(cls, other: type) -> bool:
        return any(f"{base.__module__}.{base.__name__}" == cls.__name__ for base in other.__mro__)


_filters: tuple[list[Any], list[Any]] = ([], [])


def _read_filters(warnings: Any) -> list[Any]:
    global _filters
    if _filters[0] != warnings.filters:
        _filters = warnings.filters[:], [(*f[:2], _category_name(f[2]), *f[3:]) for f in warnings.filters]
    return _filters[1]


def _category_name(kind: Any) -> Any:
    if isinstance(kind, tuple):
        return tuple(map(_category_name, kind))
    if kind.__module__ == "builtins":
        return kind
    return kind.__name__ if isinstance(kind, _ByName) else f"{kind.__module__}.{kind.__name__}"


@cache
def _category(name: Any) -> Any:
    if isinstance(name, tuple):
        return tuple(map(_category, name))
    return _ByName(name, (Warning,), {}) if isinstance(name, str) else name


def _write_filters(warnings: Any, filters: list[Any] | None) -> None:
    warnings.resetwarnings()
    warnings.filters.extend((*f[:2], _category(f[2]), *f[3:]) for f in filters or ())


def _write_traps(decimal: Any, names: list[str]) -> None:
    traps = decimal.getcontext().traps
    for signal in list(traps):
        traps[signal] = signal.__name__ in names


def _decimal(name: str, default: Any) -> Setting:
    return Setting(
        default, lambda d: getattr(d.getcontext(), name), lambda d, v: setattr(d.getcontext(), name, v)
    )


def _locale(name: str) -> Setting:
    return Setting(
        "C", lambda m: m.setlocale(getattr(m, name)), lambda m, v: m.setlocale(getattr(m, name), v)
    )


_DECIMAL = {
    "prec": 28,
    "rounding": "ROUND_HALF_EVEN",
    "Emin": -999999,
    "Emax": 999999,
    "capitals": 1,
    "clamp": 0,
}

PYTHON: dict[str, dict[str, Setting]] = {
    "sys": {
        "recursion": functions("getrecursionlimit", "setrecursionlimit", 1000, "report"),
        "digits": functions("get_int_max_str_digits", "set_int_max_str_digits", 4300, "report"),
    },
    "warnings": {"filters": Setting(None, _read_filters, _write_filters, "report")},
    "logging": {
        "disable": Setting(0, attrgetter("root.manager.disable"), lambda m, v: m.disable(v), "report"),
        "warnings": Setting(
            False, lambda m: bool(m._warnings_showwarning), lambda m, v: m.captureWarnings(v), "report"
        ),
    },
    "decimal": {
        **{name: _decimal(name, default) for name, default in _DECIMAL.items()},
        "traps": Setting(
            ["DivisionByZero", "InvalidOperation", "Overflow"],
            lambda d: sorted(signal.__name__ for signal, on in d.getcontext().traps.items() if on),
            _write_traps,
        ),
    },
    "locale": {name: _locale(name) for name in ("LC_NUMERIC", "LC_TIME", "LC_COLLATE", "LC_MONETARY")},
    "csv": {"field_size": functions("field_size_limit", "field_size_limit", 131072, "report")},
}
