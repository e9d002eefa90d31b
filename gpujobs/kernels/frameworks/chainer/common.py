"""What inference and training with Chainer both need."""

from typing import Any

import chainer

from gpujobs.devices import Device
from gpujobs.errors import DeviceError


def check_device(device: Device) -> None:
    if device.is_gpu and not chainer.cuda.available:
        raise DeviceError("Chainer needs CuPy for the GPUs: pip install 'gpujobs[cuda13]' (or cuda12)")


def to_array(value: Any) -> Any:
    return value.array if isinstance(value, chainer.Variable) else value
