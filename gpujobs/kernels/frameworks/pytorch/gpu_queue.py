"""The parts of a training step that would make the host wait for a GPU, done so that they don't."""

from collections.abc import Sequence
from typing import Any

import torch

from gpujobs.kernels.frameworks.pytorch.arrays import TensorFunctions


class GpuQueue:
    """A number here is a Python number or a tensor of one element on the GPU."""

    def __init__(self) -> None:
        self.xp, self._uploads = TensorFunctions("cuda"), torch.cuda.Stream()

    def upload(self, tensor: Any, dtype: Any) -> Any:
        """The copy runs beside the step before. `tensor` may change once this returns."""
        staged = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, pin_memory=True).copy_(tensor)
        with torch.cuda.stream(self._uploads):
            result = staged.to("cuda", non_blocking=True)
        (computing := torch.cuda.current_stream()).wait_stream(self._uploads)
        result.record_stream(computing)
        return result

    def download(self, tensors: Sequence[Any]) -> tuple[list[Any], Any]:
        """Copies in pinned memory, and the event after which they hold the values."""
        copies = [tensor.detach().to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        event = torch.cuda.Event(blocking=True)
        event.record()
        return copies, event

    def number(self, value: Any) -> Any:
        """As float64 on the GPU. Dividing by it rounds as on the host; by a Python number it doesn't."""
        if torch.is_tensor(value) and value.is_cuda:
            return value.detach().reshape(()).double()
        return torch.full((), float(value), dtype=torch.float64, device="cuda")

    def fsum(self, numbers: Sequence[Any]) -> Any:
        """As `math.fsum`, for numbers of like size: the sum of each half of their bits is exact."""
        if len(numbers) == 1:
            return self.number(numbers[0])
        terms = torch.stack([self.number(each) for each in numbers])
        high = terms.float().double()
        return high.sum() + (terms - high).sum()
