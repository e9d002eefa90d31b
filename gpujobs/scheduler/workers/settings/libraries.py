"""The process-wide settings of NumPy and other libraries."""

import sys
from copy import deepcopy
from functools import reduce
from operator import attrgetter, getitem, methodcaller
from typing import Any

import cloudpickle

from gpujobs.scheduler.workers.settings.setting import Setting, attribute


def _packed(value: Any) -> bytes | None:
    return cloudpickle.dumps(value) if value else None


def _unpacked(data: bytes | None) -> Any:
    return data and cloudpickle.loads(data)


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


def _chainer(name: str, default: Any, kind: Any = "result") -> Setting:
    return attribute(f"global_config.{name}", default, kind)._replace(read=attrgetter(f"config.{name}"))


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


class _Options:
    """A library's table of options, as one setting that holds those that aren't the defaults."""

    def __init__(self, table: Any, defaults: Any, get: Any, put: Any) -> None:
        self._table, self._defaults, self._get, self._put = table, defaults, get, put
        self._last: tuple[Any, dict[str, bytes]] = None, {}
        self.setting = Setting({}, self._read, self._write)

    def _read(self, module: Any) -> dict[str, bytes]:
        if dict.__eq__(table := self._table(module), self._last[0]) is not True:
            pairs = ((key, self._get(table, key), default) for key, default in self._defaults(module).items())
            changed = {key: cloudpickle.dumps(value) for key, value, default in pairs if value != default}
            self._last = deepcopy(dict(dict.items(table))), changed
        return self._last[1]

    def _write(self, module: Any, changed: dict[str, bytes]) -> None:
        defaults = self._defaults(module)
        for key in [*self._read(module), *changed]:
            self._put(module, key, cloudpickle.loads(changed[key]) if key in changed else defaults[key])


_PANDAS = _Options(
    attrgetter("_config.config._global_config"),
    lambda pandas: {key: each.defval for key, each in pandas._config.config._registered_options.items()},
    lambda table, key: reduce(getitem, key.split("."), table),
    lambda pandas, key, value: pandas.set_option(key, value),
)
_SCIKIT_LEARN = _Options(
    methodcaller("get_config"),
    attrgetter("_config._global_config"),
    getitem,
    lambda sklearn, key, value: sklearn.set_config(**{key: value}),
)
_MATPLOTLIB = _Options(
    attrgetter("rcParams"),
    # A notebook's backend can't draw in a worker.
    lambda m: {
        key: value for key, value in dict.items(m.rcParamsOrig) if key not in ("backend", "interactive")
    },
    dict.__getitem__,
    lambda matplotlib, key, value: matplotlib.rcParams.update({key: value}),
)

LIBRARIES: dict[str, dict[str, Setting]] = {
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
    "pandas": {"options": _PANDAS.setting},
    "sklearn": {"config": _SCIKIT_LEARN.setting},
    "matplotlib": {"rcParams": _MATPLOTLIB.setting},
    "chainer": _CHAINER,
    "PIL.Image": {"pixels": attribute("MAX_IMAGE_PIXELS", 89_478_485, "report")},
    "PIL.ImageFile": {"truncated": attribute("LOAD_TRUNCATED_IMAGES", False)},
}
