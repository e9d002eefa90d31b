"""CUDA graphs for the simulated GPU: a capture records operations, and a replay repeats them without Python.

Reading a value during a capture is an error, its results hold garbage until a replay, and a replay is a
`Fault` if a tensor from before the capture has been freed.
"""

import weakref
from contextlib import contextmanager

import torch
from cuda_on_host import _counts, _memory, _streams
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class _Address:
    def __init__(self, tensor):
        self.storage, self._dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self._view = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        if self.storage() is None:
            raise _streams.Fault("a graph reads memory that has been freed since its capture")
        return torch.empty(0, dtype=self._dtype).set_(self.storage(), *self._view)


class CUDAGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._steps, self._own = [], []

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        result = operation(*args, **(kwargs or {}))
        if not any(each.alias_info for each in operation._schema.returns):
            self._own += [each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)]
        self._steps.append((operation, tree_map_only(torch.Tensor, _Address, (args, kwargs or {}, result))))
        return result

    def pool(self):
        return 0, 1

    def replay(self):
        _counts.add("kernels", name="graph")
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for operation, step in self._steps:
                args, kwargs, results = tree_map_only(_Address, _Address.tensor, step)
                for old, new in zip(*map(tree_leaves, (results, operation(*args, **kwargs))), strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)
        _streams.torch_stream()._run(
            [], [each.allocation for each in self._own if hasattr(each, "allocation")]
        )


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    if capture_error_mode == "global":
        raise _streams.Fault("another thread's copy would break this capture")
    torch.cuda.synchronize()
    with torch.cuda.stream(capturing := stream or torch.cuda.Stream()):
        with cuda_graph:
            yield
        _streams.finish(capturing._queue._clock)  # nothing was really queued
    for storage in cuda_graph._own:
        storage.fill_(_memory.GARBAGE)
