"""The table of process-wide settings that workers take over from the script.

Only those that differ from their defaults travel, as plain values, so that none makes a worker import a
library. To add one, add a row.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from operator import attrgetter, methodcaller
from typing import Any, Literal, NamedTuple

import cloudpickle

from gpujobs.devices import current_device

Values = dict[tuple[str, str], Any]
"""By module and name."""


class Setting(NamedTuple):
    default: Any
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]
    kind: Literal["result", "report", "mode"] = "result"
    """A "report" changes no result. A "mode" reaches jobs only: inference and training set their own."""


def _attribute(path: str, default: Any, kind: Any = "result") -> Setting:
    parent, _, name = path.rpartition(".")
    owner = attrgetter(parent) if parent else lambda module: module
    return Setting(default, attrgetter(path), lambda module, value: setattr(owner(module), name, value), kind)


def _functions(read: str, write: str, default: Any, kind: Any = "result") -> Setting:
    get, put = attrgetter(read), attrgetter(write)
    return Setting(default, lambda module: get(module)(), lambda module, value: put(module)(value), kind)


def _packed(value: Any) -> bytes | None:
    return cloudpickle.dumps(value) if value else None


def _unpacked(data: bytes | None) -> Any:
    return data and cloudpickle.loads(data)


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


_NUMPY_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
_PRINTING = {"edgeitems": 3, "threshold": 1000, "floatmode": "maxprec", "precision": 8, "suppress": False}
_PRINTING |= {
    "linewidth": 75,
    "nanstr": "nan",
    "infstr": "inf",
    "sign": "-",
    "legacy": False,
    "formatter": None,
}


def _read_printing(numpy: Any) -> dict[str, Any]:
    options = numpy.get_printoptions()
    options.pop("override_repr", None)
    options["formatter"] = _packed(options["formatter"])
    return dict(options)


_PRECISIONS = {("generic", "all"): "none", ("cuda", "all"): "none", ("cuda", "matmul"): "none"}
_PRECISIONS |= {("cuda", "conv"): "tf32", ("cuda", "rnn"): "tf32"}
_PRECISIONS |= {("mkldnn", operation): "none" for operation in ("all", "matmul", "conv", "rnn")}
_OLD_PRECISIONS = {"float32_matmul_precision": "highest", "cudnn_allow_tf32": True}


def _read_precisions(torch: Any) -> dict[Any, Any]:
    """The old and the new switches are one setting, because each of the old ones also moves new ones."""
    found: dict[Any, Any] = {}
    for name, default in _OLD_PRECISIONS.items():
        with suppress(RuntimeError):  # it can't be read once a new switch contradicts it
            if (value := getattr(torch._C, f"_get_{name}")()) != default:
                found[name] = value
    if get := getattr(torch._C, "_get_fp32_precision_getter", None):
        found |= {key: value for key, default in _PRECISIONS.items() if (value := get(*key)) != default}
    return found


def _write_precisions(torch: Any, wanted: dict[Any, Any]) -> None:
    for name, default in _OLD_PRECISIONS.items():
        getattr(torch._C, f"_set_{name}")(wanted.get(name, default))
    if get := getattr(torch._C, "_get_fp32_precision_getter", None):
        for key, default in _PRECISIONS.items():  # the general ones first, which the others inherit from
            if get(*key) != (value := wanted.get(key, default)):
                torch._C._set_fp32_precision_setter(*key, value)


def _read_autocast(device: str, torch: Any) -> str | None:
    return str(torch.get_autocast_dtype(device))[6:] if torch.is_autocast_enabled(device) else None


def _write_autocast(device: str, torch: Any, dtype: str | None) -> None:
    torch.set_autocast_enabled(device, bool(dtype))
    torch.set_autocast_cache_enabled(not dtype)  # nothing would empty it when weights change
    if dtype:
        torch.set_autocast_dtype(device, getattr(torch, dtype))


def _read_device(torch: Any) -> str:
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)  # the public getter starts CUDA
    return str(context.device.type) if context else "cpu"


def _write_device(torch: Any, kind: str) -> None:
    torch.set_default_device(
        None if kind == "cpu" or (kind == "cuda" and not current_device().is_gpu) else kind
    )


def _reduction(half: str) -> Setting:
    name = f"cublas_allow_{half}_reduced_precision_reduction"

    def read(torch: Any) -> tuple[bool, ...] | None:
        value = getattr(torch._C, f"_get_{name}")()
        return None if value in (True, (True, True)) else value if isinstance(value, tuple) else (value,)

    return Setting(None, read, lambda torch, value: getattr(torch._C, f"_set_{name}")(*value or (True,)))


_TORCH = {
    "dtype": Setting(
        "float32", lambda t: str(t.get_default_dtype())[6:], lambda t, v: t.set_default_dtype(getattr(t, v))
    ),
    "precision": Setting({}, _read_precisions, _write_precisions),
    "deterministic": _functions("get_deterministic_debug_mode", "set_deterministic_debug_mode", 0),
    "flush_denormal": Setting(
        False, lambda _: not sys.float_info.min / 2, lambda t, v: t.set_flush_denormal(v)
    ),
    "anomaly": Setting(
        (False, True),
        lambda t: (t.is_anomaly_enabled(), t.is_anomaly_check_nan_enabled()),
        lambda t, v: t.set_anomaly_enabled(*v),
        "report",
    ),
    "warn_always": _functions("is_warn_always_enabled", "set_warn_always", False, "report"),
    "mha_fastpath": _functions(
        "backends.mha.get_fastpath_enabled", "backends.mha.set_fastpath_enabled", True
    ),
    "grad": _functions("is_grad_enabled", "_C._set_grad_enabled", True, "mode"),
    "device": Setting("cpu", _read_device, _write_device, "mode"),
    **{f"{half}_reduction": _reduction(half) for half in ("fp16", "bf16")},
    **{
        f"autocast_{device}": Setting(
            None, partial(_read_autocast, device), partial(_write_autocast, device), "mode"
        )
        for device in ("cpu", "cuda")
    },
    **{
        name: _functions(f"_C._get_{name}", f"_C._set_{name}", default)
        for default, names in {
            True: "cudnn_enabled mkldnn_enabled nnpack_enabled deterministic_fill_uninitialized_memory",
            False: "cudnn_benchmark cudnn_deterministic mkldnn_deterministic cublas_allow_fp16_accumulation",
        }.items()
        for name in names.split()
    },
    **{
        f"{name}_sdp": _functions(f"_C._get_{name}_sdp_enabled", f"_C._set_sdp_use_{name}", True)
        for name in ("flash", "mem_efficient", "math", "cudnn")
    },
    **{
        f"print_{name}": _attribute(f"_tensor_str.PRINT_OPTS.{name}", default, "report")
        for name, default in {
            "precision": 4,
            "threshold": 1000,
            "edgeitems": 3,
            "linewidth": 80,
            "sci_mode": None,
        }.items()
    },
}


def _chainer(name: str, default: Any, kind: Any = "result") -> Setting:
    return _attribute(f"global_config.{name}", default, kind)._replace(read=attrgetter(f"config.{name}"))


def _write_chainer_dtype(chainer: Any, name: str) -> None:
    chainer.global_config.dtype = chainer.mixed16 if "mixed16" in name else sys.modules["numpy"].dtype(name)


_CHAINER = {
    "dtype": Setting("float32", lambda chainer: str(chainer.config.dtype), _write_chainer_dtype),
    **{name: _chainer(name, True, "mode") for name in ("train", "enable_backprop")},
    **{name: _chainer(name, False, "report") for name in ("debug", "warn_nondeterministic")},
    **{name: _chainer(name, "auto") for name in ("use_cudnn", "use_cudnn_tensor_core")},
    **{
        name: _chainer(name, False)
        for name in ("cudnn_deterministic", "autotune", "lazy_grad_sum", "cudnn_fast_batch_normalization")
    },
    "type_check": _chainer("type_check", True, "report"),
    "use_ideep": _chainer("use_ideep", "never"),
}

_DECIMAL = {
    "prec": 28,
    "rounding": "ROUND_HALF_EVEN",
    "Emin": -999999,
    "Emax": 999999,
    "capitals": 1,
    "clamp": 0,
}

SETTINGS: dict[str, dict[str, Setting]] = {
    "sys": {
        "recursion": _functions("getrecursionlimit", "setrecursionlimit", 1000, "report"),
        "digits": _functions("get_int_max_str_digits", "set_int_max_str_digits", 4300, "report"),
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
    "csv": {"field_size": _functions("field_size_limit", "field_size_limit", 131072, "report")},
    "numpy": {
        "errors": Setting(_NUMPY_ERRORS, methodcaller("geterr"), lambda np, v: np.seterr(**v)),
        "error_call": Setting(
            None, lambda np: _packed(np.geterrcall()), lambda np, v: np.seterrcall(_unpacked(v)), "report"
        ),
        "printing": Setting(
            _PRINTING,
            _read_printing,
            lambda np, v: np.set_printoptions(**v | {"formatter": _unpacked(v["formatter"])}),
        ),
    },
    "torch": _TORCH,
    "chainer": _CHAINER,
    "PIL.Image": {"pixels": _attribute("MAX_IMAGE_PIXELS", 89_478_485, "report")},
    "PIL.ImageFile": {"truncated": _attribute("LOAD_TRUNCATED_IMAGES", False)},
}


def read_settings(modes: bool = True) -> Values:
    """This thread's settings, where they are not the defaults."""
    values = {}
    for library, module in _loaded():
        for name, (default, read, _, kind) in SETTINGS[library].items():
            try:
                if (modes or kind != "mode") and (value := read(module)) != default:
                    values[library, name] = value
            except Exception:  # this version of the library lacks it
                continue
    return values


def _loaded() -> Iterator[tuple[str, Any]]:
    return ((library, module) for library in SETTINGS if (module := sys.modules.get(library)))


def write_settings(old: Values, new: Values) -> None:
    """Make the changes from `old` to `new` in the libraries that are loaded. The rest stays as it is."""
    for key in old | new:
        library, name = key
        setting = SETTINGS[library][name]
        value = new.get(key, setting.default)
        if value != old.get(key, setting.default) and (module := sys.modules.get(library)):
            setting.write(module, value)


def result_settings() -> Values:
    """Those that can change what a job returns."""
    return {key: value for key, value in read_settings().items() if SETTINGS[key[0]][key[1]].kind != "report"}
