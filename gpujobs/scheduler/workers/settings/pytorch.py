"""PyTorch's process-wide settings."""

import sys
from contextlib import suppress
from functools import partial
from typing import Any

from gpujobs.devices import current_device
from gpujobs.scheduler.workers.settings.setting import Setting, attribute, functions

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


TORCH = {
    "dtype": Setting(
        "float32", lambda t: str(t.get_default_dtype())[6:], lambda t, v: t.set_default_dtype(getattr(t, v))
    ),
    "precision": Setting({}, _read_precisions, _write_precisions),
    "deterministic": functions("get_deterministic_debug_mode", "set_deterministic_debug_mode", 0),
    "flush_denormal": Setting(
        False, lambda _: not sys.float_info.min / 2, lambda t, v: t.set_flush_denormal(v)
    ),
    "anomaly": Setting(
        (False, True),
        lambda t: (t.is_anomaly_enabled(), t.is_anomaly_check_nan_enabled()),
        lambda t, v: t.set_anomaly_enabled(*v),
        "report",
    ),
    "warn_always": functions("is_warn_always_enabled", "set_warn_always", False, "report"),
    "mha_fastpath": functions("backends.mha.get_fastpath_enabled", "backends.mha.set_fastpath_enabled", True),
    "grad": functions("is_grad_enabled", "_C._set_grad_enabled", True, "mode"),
    "device": Setting("cpu", _read_device, _write_device, "mode"),
    **{f"{half}_reduction": _reduction(half) for half in ("fp16", "bf16")},
    **{
        f"autocast_{device}": Setting(
            None, partial(_read_autocast, device), partial(_write_autocast, device), "mode"
        )
        for device in ("cpu", "cuda")
    },
    **{
        name: functions(f"_C._get_{name}", f"_C._set_{name}", default)
        for default, names in {
            True: "cudnn_enabled mkldnn_enabled nnpack_enabled deterministic_fill_uninitialized_memory",
            False: "cudnn_benchmark cudnn_deterministic mkldnn_deterministic cublas_allow_fp16_accumulation",
        }.items()
        for name in names.split()
    },
    **{
        f"{name}_sdp": functions(f"_C._get_{name}_sdp_enabled", f"_C._set_sdp_use_{name}", True)
        for name in ("flash", "mem_efficient", "math", "cudnn")
    },
    **{
        f"print_{name}": attribute(f"_tensor_str.PRINT_OPTS.{name}", default, "report")
        for name, default in {
            "precision": 4,
            "threshold": 1000,
            "edgeitems": 3,
            "linewidth": 80,
            "sci_mode": None,
        }.items()
    },
}
