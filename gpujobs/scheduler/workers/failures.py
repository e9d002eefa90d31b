"""Why a job failed, in a form that always reaches the caller, and what that says about its worker."""

import io
import re
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import cloudpickle

from gpujobs.errors import GpujobsError, JobError
from gpujobs.scheduler.pickling import ResultPickler

_SCHEDULER = Path(__file__).parent.parent
# The frameworks raise no common types for these, but all pass on CUDA's own words.
_GPU_FAULT = (
    r"uncorrectable (ECC|NVLink) error|cudaErrorECCUncorrectable|GPU is lost"
    r"|CUDA-capable device.* busy or unavailable"
    r"|no CUDA-capable device|No CUDA GPUs are available|CUDA unknown error|CUDA error: unknown error"
)
_BROKEN_CONTEXT = (
    r"OutOfMemoryError|CUDA out of memory|CUDA error|cudaError[A-Z]|CUDA_ERROR_|CUDA failure"
    r"|CU(BLAS|DNN)_STATUS_|device-side assert|illegal memory access"
    r"|[Uu]nable to find (an engine|a valid cuDNN algorithm)|Failed to allocate memory for requested buffer"
)


@dataclass(frozen=True)
class Failure:
    reason: str
    traceback: str = ""
    cause: bytes = b""
    """The pickled exception, if it could be pickled."""
    lost: bool = False
    """The worker or its GPU failed, perhaps through no fault of the job."""
    spoils_worker: bool = False
    """Its CUDA context may be unusable, so the worker must be replaced."""

    @classmethod
    def of(cls, error: BaseException, context: str = "") -> Self:
        summary = traceback.TracebackException.from_exception(error, lookup_lines=False)
        text = f"{type(error).__name__}: {summary}".removesuffix(": ")
        trace = "".join(traceback.format_exception(type(error), error, _below_our_frames(error)))
        lost = bool(re.search(_GPU_FAULT, text))
        spoils = lost or bool(re.search(_BROKEN_CONTEXT, text))
        return cls(f"{context}: {text}" if context else text, trace, _pickled(error), lost, spoils)

    @classmethod
    def timeout(cls, seconds: float) -> Self:
        reason = f"timed out after {seconds:g} s"
        return cls(reason, cause=_pickled(TimeoutError(reason)))

    def error(self, index: int, device: str, subject: str = "") -> JobError:
        """The error that the caller sees. `subject` names what failed if that is no job, such as "rank 2"."""
        what = f"{subject or f'job {index}'} failed" if subject or index >= 0 else "no job could run"
        error = JobError(f"{what}{device and f' on {device}'}: {self.reason}", index, device, self.traceback)
        error.reason = self.reason
        if self.traceback or self.cause:
            error.__cause__ = GpujobsError(self.reason)  # stands in for one that can't be rebuilt here
            with suppress(Exception):
                error.__cause__ = cloudpickle.loads(self.cause)
        return error


def _below_our_frames(error: BaseException) -> TracebackType | None:
    trace = error.__traceback__
    while trace and trace.tb_next and Path(trace.tb_frame.f_code.co_filename).is_relative_to(_SCHEDULER):
        trace = trace.tb_next
    return trace


def _pickled(error: BaseException) -> bytes:
    """Pickle an exception, also one whose constructor doesn't take its own `args` or that holds a lock."""
    for form in (error, _Bare(error, vars(error)), _Bare(error, {})):
        with suppress(Exception):
            ResultPickler(file := io.BytesIO(), protocol=5).dump(form)
            if str(cloudpickle.loads(data := file.getvalue())) == str(error):
                return data
    return b""


class _Bare:
    def __init__(self, error: BaseException, attributes: dict[str, object]) -> None:
        self._parts = (type(error), error.args, attributes)

    def __reduce__(self) -> tuple[object, ...]:
        return _without_constructor, self._parts


def _without_constructor(kind: Any, args: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error
