"""`torch.compile` and CUDA graphs, for the batches of a shape that recurs.

Nothing here falls back to eager mode. Whether a worker did would depend on the batches that it happened to
get, and so would the result's last bits.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, ClassVar
from weakref import WeakSet, ref

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpujobs.errors import InputError
from gpujobs.kernels.frameworks.predictor import PredictorOptions, is_out_of_memory
from gpujobs.nested import leaves, map_leaves

Forward = Callable[[Any], Any]
_INDUCTOR = {"deterministic": True, "compile_threads": 1}
"""No kernel that rounds differently is chosen by timing, and no process is started to compile."""
_COMPILE = "torch.compile", "--compile (compile=True)"
_GRAPHS = "a CUDA graph", "--cuda-graphs (cuda_graphs=True)"
_MOST_SHAPES = 1 << 16
"""Each member of an ensemble and each batch size counts as compiling the same code again."""
_TIED_SHARE = 0.02
"""Of a model's labels, so many may change with rounding."""


class FixedShapes:
    """`run` calls a network, or its compiled form, on a tensor that it may overwrite."""

    def __init__(self, net: Any, run: Callable[[Any, Any], Any], options: PredictorOptions) -> None:
        self._net, self._run, self._options = net, run, options
        self._ready: dict[tuple[int, ...], Forward] = {}
        if options.compile and any(isinstance(each, torch.jit.ScriptModule) for each in net.modules()):
            raise InputError("torch.compile can't compile TorchScript; leave out --compile (compile=True)")

    def __call__(self, batch: Any, tolerance: float) -> Any:
        if (shape := tuple(batch.shape)) in self._ready:
            return self._ready[shape](batch)
        # A compiled layer that met the observer would never be compiled again.
        with torch.compiler.set_stance("force_eager"), _Inputs() as inputs:
            expected = _copied(self._run(self._net, batch.clone()))
        forward: Forward = lambda tensor: self._run(self._net, tensor)  # noqa: E731
        if self._options.compile:
            with _refusing(*_COMPILE):
                forward = self._compiled(batch)
                _compare(forward(batch.clone()), expected, tolerance)
        if self._options.cuda_graphs and batch.is_cuda:
            with _refusing(*_GRAPHS):
                forward = _Graph(forward, batch, inputs.alive())
                _compare(forward(batch), expected, tolerance)
        self._ready[shape] = forward
        return forward(batch)

    def clear(self) -> None:
        """For when memory has run out, or the weights have moved."""
        self._ready.clear()

    def _compiled(self, batch: Any) -> Forward:
        net = getattr(self._net, "_orig_mod", self._net)  # the user may have compiled it already
        # A graph break could be followed by new code for each value that it reads, or by none after a limit.
        compiled = torch.compile(net, fullgraph=True, dynamic=False, options=_INDUCTOR)
        limits = {"recompile_limit": _MOST_SHAPES, "accumulated_recompile_limit": _MOST_SHAPES}
        with torch._dynamo.config.patch(limits):
            self._run(compiled, batch.clone())

        def forward(tensor: Any) -> Any:
            with _refusing(*_COMPILE), torch.compiler.set_stance("fail_on_recompile"):
                return self._run(compiled, tensor)

        return forward


class _Graph:
    """Capturing fails if the network reads a value on the host, so no branch on one can be captured."""

    _all: ClassVar[WeakSet[Any]] = WeakSet()

    def __init__(self, forward: Forward, batch: Any, inputs: list[Any]) -> None:
        self._held = inputs  # the graph has only their addresses, and a network may drop what it has cached
        self._input, self._graph, stream = batch.clone(), torch.cuda.CUDAGraph(), _capture_stream()
        # Graphs can share their working memory, since each one's outputs are copied before the next runs.
        pool = next((other._graph.pool() for other in self._all), None)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            forward(self._input)  # libraries set themselves up for each stream, which can't be captured
            # Other threads go on uploading and downloading.
            with torch.cuda.graph(self._graph, pool, stream, capture_error_mode="thread_local"):
                self._output = forward(self._input)
        self._all.add(self)

    def __call__(self, batch: Any) -> Any:
        self._input.copy_(batch)
        self._graph.replay()
        return _copied(self._output)


@cache
def _capture_stream() -> Any:
    """PyTorch hands out the streams of each priority in turn, so this is none that a copy uses."""
    return torch.cuda.Stream(priority=-1)


class _Inputs(TorchDispatchMode):
    """Finds the tensors that a call reads and that outlive it."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: list[Any] = []

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._seen += [ref(value) for value in leaves([args, kwargs]) if torch.is_tensor(value)]
        return operation(*args, **(kwargs or {}))

    def alive(self) -> list[Any]:
        return [tensor.detach() for each in self._seen if (tensor := each()) is not None]


def _copied(outputs: Any) -> Any:
    return map_leaves(lambda value: value.clone() if torch.is_tensor(value) else value, outputs)


def _compare(found: Any, expected: Any, tolerance: float) -> None:
    for one, other in zip(leaves(found), leaves(expected), strict=True):
        if torch.is_tensor(other) and other.numel():
            one, other = (each.float().nan_to_num(0, 1, -1) for each in (one, other))
            share = float(((one - other).abs() > tolerance * other.abs().max()).float().mean())
            if share > (_TIED_SHARE if torch.equal(other, other.round()) else 0):
                raise ValueError(
                    "its output differs from the model's own, as with a model that is random or keeps a state"
                )


@contextmanager
def _refusing(what: str, option: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        # A failed capture raises a second error, which says only that there was a first.
        first = error.__context__ if "previous error" in str(error) and error.__context__ else error
        if is_out_of_memory(first):
            raise first from None
        cause = " ".join(str(first).split("\n\n")[0].split())[:300]
        raise InputError(f"{what} doesn't work for this model, so leave out {option}: {cause}") from None
