"""Which device a rank of an MPI job takes on its node."""

import ctypes
import io
import os
from contextlib import nullcontext, redirect_stderr
from dataclasses import replace

from gpujobs import devices
from gpujobs.devices import DeviceList, Placement
from gpujobs.devices.gpus import gpu_uuid, visible_gpus
from gpujobs.devices.reservations import note_occupants
from gpujobs.errors import DeviceError

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")

occupied_gpus: set[str] = set()
"""The GPUs that this process took in earlier calls. It is no error if CUDA has started on one of them."""


def choose_device(
    device_list: DeviceList, threads: int | None, rank: int, on_node: int, cores: list[set[int]], host: str
) -> tuple[Placement, str]:
    """The rank's placement, and a name for its GPU that is equal on all ranks that share it.

    `on_node` is the rank's number on its node, and `cores` the cores of each rank there.
    """
    entries = node_entries(device_list, len(cores), len(visible_gpus()), host)
    sharing = sum(1 for theirs in cores if theirs & cores[on_node])
    share = devices.thread_share(sharing) if threads is None else threads
    with redirect_stderr(io.StringIO()) if rank else nullcontext():  # one line about a fallback is enough
        placements = devices.place(entries, threads=share)
    if on_node == 0 and not occupied_gpus:  # after a first call, the other ranks would pass for strangers
        note_occupants(placements)
    placement = replace(placements[on_node], rank=rank)
    if placement.gpu and placement.gpu != os.environ.get("CUDA_VISIBLE_DEVICES"):
        _refuse_started_cuda(placement.gpu)
    return placement, placement.gpu and f"{host} {gpu_uuid(placement.gpu)}"


def node_entries(device_list: DeviceList, ranks: int, gpus: int, host: str) -> list[int | str]:
    """The device of each rank on a node, from the list that the user gave for every node."""
    if device_list is not None:
        entries = devices.parse_entries(device_list)
        if len(entries) != ranks:
            raise DeviceError(
                f"the device list has {len(entries)} entries, but MPI started {ranks} on {host}; "
                "give one entry for each rank on a node, or leave the list out"
            )
        return entries
    if 1 < gpus < ranks:
        raise DeviceError(
            f"MPI started {ranks} ranks on {host}, which has {gpus} GPUs; "
            "start one rank for each GPU, or repeat GPUs in the device list"
        )
    # A launcher that binds GPUs to tasks shows each rank only its own.
    return [0] * ranks if gpus == 1 else list(range(ranks))


def check_launcher(size: int) -> None:
    """Refuse to run alone when a launcher has started several ranks that MPI did not join up."""
    for name in _SIZE_VARIABLES:
        if size == 1 and (started := os.environ.get(name, "1")) != "1":
            raise DeviceError(
                f"{started} ranks were started ({name}), but MPI sees only one; "
                "use the mpiexec of the library that mpi4py loads, or srun with the right --mpi"
            )
        if name in os.environ:
            return


def _refuse_started_cuda(gpu: str) -> None:
    """CUDA reads `CUDA_VISIBLE_DEVICES` once, so after its start every rank would land on the first GPU."""
    if gpu not in occupied_gpus and len(visible_gpus()) > 1 and _cuda_has_started():
        raise DeviceError(
            "CUDA was started before this rank took its GPU; leave the model on the CPU and don't call "
            "torch.cuda or CuPy first, or (with a CUDA-aware MPI) have the launcher show each rank one GPU"
        )


def _cuda_has_started() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:  # nothing has even loaded it
        return False
    # Before cuInit this returns an error, and starts nothing.
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
