"""Checks that bytes arrive as they were sent. Some hosts corrupt traffic between GPUs without an error."""

from itertools import permutations

import numpy as np

from gpujobs.checkup.catalogue import Devices, WrongAnswer, deviation, gpus_in
from gpujobs.comm.communicator import Communicator
from gpujobs.comm.copying import copy
from gpujobs.comm.group import on_separate_gpus
from gpujobs.comm.launching import launch
from gpujobs.devices import place
from gpujobs.loaders import ArrayLoader, prefetch

LENGTH = 1 << 20


def _pattern(*seed: int) -> np.ndarray:
    """Whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(1, 1 << 16, LENGTH).astype(np.float32)


def peer_copy(devices: Devices) -> str:
    pairs = list(permutations(gpus_in(devices, least=2), 2))
    corrupt = []
    for source, target in pairs:
        sent = _pattern(source, target)  # new each time, so that an earlier copy's remains don't pass
        if not np.array_equal(copy(copy(copy(sent, source), target), "cpu"), sent):
            corrupt.append(f"{source} to {target}")
    if corrupt:
        raise WrongAnswer(
            f"data is corrupted from GPU {', '.join(corrupt)}; look at the host's IOMMU and ACS settings"
        )
    return f"{len(pairs)} directions, exact"


def collectives(devices: Devices) -> str:
    ranks = devices if len(devices) > 1 else devices * 2
    launch(_take_part, ranks)
    over = "NCCL" if on_separate_gpus([placement.gpu for placement in place(ranks)]) else "shared memory"
    return f"{len(ranks)} ranks over {over}, exact"


def _take_part(comm: Communicator) -> None:
    terms = np.stack([_pattern(rank) for rank in range(comm.size)])
    own = copy(terms[comm.rank], comm.device)
    results = {
        "allgather": (comm.device.xp.stack(comm.allgather(own)), terms),
        "broadcast": (comm.broadcast(own, root=comm.size - 1), terms[-1]),
        "allreduce": (comm.allreduce(own), terms.sum(axis=0)),
        "allreduce(op='max')": (comm.allreduce(own, op="max"), terms.max(axis=0)),
    }
    for call, (found, expected) in results.items():
        deviation(call, copy(found, "cpu"), expected)


def prefetching(devices: Devices) -> str:
    gpu, samples = gpus_in(devices)[-1], _pattern(0).reshape(16, -1)
    for ipc in (False, True):
        with prefetch(ArrayLoader(samples, minibatch=2, shuffle=False), device=gpu, ipc=ipc) as loader:
            batches = list(loader.get(0))
        found = np.concatenate([copy(batch, "cpu") for batch in batches])
        deviation("a batch through CUDA IPC" if ipc else "a batch from pinned memory", found, samples)
    return f"to GPU {gpu}, from pinned memory and through CUDA IPC, exact"
