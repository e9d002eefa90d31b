"""The faster of PyTorch's equivalent ways to convolve. Only a worker's own copy of a network is changed.

With AVX-512 and channels last, oneDNN leaves most of its output unwritten if a convolution has one input
channel, strides along X but not along Y, and gives a single column. No such call may reach it.
"""

import itertools
import math
import re
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from gpujobs.grouping import ceil_div
from gpujobs.kernels.frameworks.predictor import PredictorOptions

LANES = 16
"""The output channels that one AVX-512 instruction computes. A layer with fewer leaves lanes idle."""
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_NEEDS_CONTIGUOUS = re.compile("view size is not compatible|contiguous")


class ConvolutionTuning:
    def __init__(self, net: Any, options: PredictorOptions) -> None:
        self._net = net
        self.finite = True
        """Whether the input is finite. If not, a packed kernel's zeros would spread its NaNs too far."""
        on_cpu = not options.device.is_gpu and torch.backends.mkldnn.is_available()
        wide = on_cpu and torch.backends.cpu.get_cpu_capability() == "AVX512"
        # Channels last is the layout of AVX-512 kernels and of tensor cores. With AVX2 it is slower.
        self.channels_last = wide or (options.device.is_gpu and options.precision != "fp32")
        self._unmoved = _may_stride_along_x_alone(net) if on_cpu else set()
        if self.channels_last:
            self._lay_out()
        for layer in filter(_is_plain, net.modules() if on_cpu else ()):
            narrow = wide and 2 * layer.out_channels <= LANES and layer.groups == 1
            if type(layer) is torch.nn.Conv3d:
                packs = narrow and layer.stride[2] == layer.dilation[2] == 1
                layer._conv_forward = partial(self._convolve, layer, _side_by_side(layer) if packs else None)
            elif narrow and set(layer.dilation) == {1}:
                layer.forward = partial(self._transpose, layer, _by_phase(layer))

    def give_up_layout(self, error: RuntimeError) -> bool:
        """Go back to the usual layout if `error` shows that the network needs it. Returns whether it did."""
        if not (self.channels_last and _NEEDS_CONTIGUOUS.search(str(error))):
            return False
        self.channels_last = False
        self._lay_out()
        return True

    def _lay_out(self) -> None:
        """Convolutions follow the layout of their weights."""
        for parameter in self._net.parameters():
            if not torch.nn.parameter.is_lazy(parameter) and parameter.ndim in _CHANNELS_LAST:
                parameter.data = _laid_out(
                    parameter.data, self.channels_last and parameter not in self._unmoved
                )

    def _can_pack(self, layer: Any, x: Any) -> bool:
        usual = x.ndim == 5 and x.shape[1] == layer.in_channels and layer.weight.dtype == torch.float32
        return usual and self.finite and self.channels_last

    def _convolve(self, layer: Any, packed: tuple[Any, Any] | None, x: Any, weight: Any, bias: Any) -> Any:
        if packed and weight is layer.weight and self._can_pack(layer, x):
            count = len(packed[0]) // layer.out_channels
            if (x.shape[4] + 2 * layer.padding[2] - layer.kernel_size[2] + 1) % count == 0:
                y = _convolution(x, *packed, layer.padding, (*layer.stride[:2], count), layer.dilation)
                rows = y.permute(0, 2, 3, 4, 1)
                return rows.reshape(*rows.shape[:3], -1, layer.out_channels).permute(0, 4, 1, 2, 3)
        return _convolution(x, weight, bias, layer.padding, layer.stride, layer.dilation, layer.groups)

    def _transpose(self, layer: Any, packed: Any, x: Any, output_size: Any = None) -> Any:
        if output_size is not None or not self._can_pack(layer, x):
            return type(layer).forward(layer, x, output_size)
        weight, bias, lowest = packed
        options = layer.stride, layer.padding, layer.kernel_size, layer.output_padding
        axes = zip(x.shape[2:], *options, strict=True)
        size = [(n - 1) * stride - 2 * padding + kernel + extra for n, stride, padding, kernel, extra in axes]
        coarse = [ceil_div(n, stride) for n, stride in zip(size, layer.stride, strict=True)]
        ends = zip(lowest, coarse, weight.shape[2:], x.shape[2:], strict=True)
        padding = [max(0, -low, count + low + taps - 1 - n) for low, count, taps, n in ends]
        y = _convolution(x, weight, bias, padding, (1, 1, 1), (1, 1, 1)).permute(0, 2, 3, 4, 1)
        y = y[:, *(slice(p + low, p + low + n) for p, low, n in zip(padding, lowest, coarse, strict=True))]
        phases = y.unflatten(4, (*layer.stride, layer.out_channels)).permute(0, 1, 4, 2, 5, 3, 6, 7)
        fine = phases.reshape(len(x), *map(math.prod, zip(coarse, layer.stride, strict=True)), -1)
        return fine[:, : size[0], : size[1], : size[2]].permute(0, 4, 1, 2, 3)


def _is_plain(layer: Any) -> bool:
    """Whether a layer can be rerouted: it is no subclass, pads with zeros, and no hook sets its weights."""
    plain = type(layer) in (torch.nn.Conv3d, torch.nn.ConvTranspose3d) and not layer._forward_pre_hooks
    return plain and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def _along_x_alone(stride: Any) -> bool:
    return len(stride) > 1 and stride[-2] == 1 and stride[-1] > 1


def _may_stride_along_x_alone(net: Any) -> set[Any]:
    """The weights of such convolutions of one input channel. A traced layer doesn't tell its stride."""
    found: set[Any] = set()
    for layer in net.modules():
        stride = getattr(layer, "stride", None)
        if not isinstance(stride, tuple) or _along_x_alone(stride):
            weights = (p for p in layer.parameters(recurse=False) if not torch.nn.parameter.is_lazy(p))
            found.update(weight for weight in weights if weight.shape[1:2] == (1,))
    return found


def _laid_out(tensor: Any, channels_last: bool = True) -> Any:
    # This copies into a new tensor, since with one channel `to` can't tell the layouts apart.
    layout = _CHANNELS_LAST[tensor.ndim] if channels_last else torch.contiguous_format
    return torch.empty_like(tensor, memory_format=layout).copy_(tensor)


def _convolution(
    x: Any, weight: Any, bias: Any, padding: Any, stride: Any, dilation: Any, groups: int = 1
) -> Any:
    columns = x.shape[-1] + 2 * padding[2] - dilation[2] * (weight.shape[4] - 1)
    if _along_x_alone(stride) and columns <= stride[2]:  # only the first is kept, which needs no stride
        return _convolution(x, weight, bias, padding, (*stride[:2], 1), dilation, groups)[..., :1]
    usual = (
        x.ndim == 5 and x.shape[1] == weight.shape[1] * groups and x.dtype == weight.dtype == torch.float32
    )
    if not usual or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
        return functional.conv3d(x, weight, bias, stride, padding, dilation, groups)
    # On its own, PyTorch takes a path that is several times slower for a single 3-D window.
    return torch.mkldnn_convolution(x, weight, bias, padding, stride, dilation, groups)


def _side_by_side(layer: Any) -> tuple[Any, Any]:
    """A kernel that computes several neighbours along X at once, as more channels."""
    count = 1 << ((LANES // layer.out_channels).bit_length() - 1)
    shifted = [functional.pad(layer.weight.detach(), (shift, count - 1 - shift)) for shift in range(count)]
    return _laid_out(torch.cat(shifted)), _repeated(layer.bias, count)


def _by_phase(layer: Any) -> tuple[Any, Any, list[int]]:
    """A transposed convolution as a plain one, with channels for each fine voxel within a coarse one.

    Also gives the offset of its first tap along each axis.
    """
    # Along an axis, the fine voxel j * stride + phase gets tap k of the coarse voxel j + offset.
    links = [
        [
            (phase, k, (phase + padding - k) // stride)
            for phase, k in itertools.product(range(stride), range(kernel))
            if (phase + padding - k) % stride == 0
        ]
        for stride, padding, kernel in zip(layer.stride, layer.padding, layer.kernel_size, strict=True)
    ]
    lowest = [min(offset for *_, offset in axis) for axis in links]
    taps = [max(offset for *_, offset in axis) - low + 1 for axis, low in zip(links, lowest, strict=True)]
    weight = layer.weight.new_zeros(*layer.stride, layer.out_channels, layer.in_channels, *taps)
    for link in itertools.product(*links):
        phase, tap, offset = zip(*link, strict=True)
        place = [a - low for a, low in zip(offset, lowest, strict=True)]
        weight[*phase, :, :, *place] = layer.weight.detach()[:, :, *tap].T
    return _laid_out(weight.flatten(0, 3)), _repeated(layer.bias, math.prod(layer.stride)), lowest


def _repeated(bias: Any, count: int) -> Any:
    return None if bias is None else bias.detach().repeat(count)
