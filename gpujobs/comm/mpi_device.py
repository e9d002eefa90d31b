"""Which device a rank of an MPI job takes on its node."""

import ctypes
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from dataclasses import dataclass, replace

from threadpoolctl import threadpool_limits

from gpujobs import devices
from gpujobs.devices import DeviceList, Placement
from gpujobs.devices.gpus import nvml, visible_gpus
from gpujobs.errors import DeviceError

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")

_occupied: set[str] = set()


@dataclass(frozen=True)
class MpiDevice:
    placement: Placement
    gpu_id: str
    """Equal for ranks on one GPU, whatever each of them calls it; empty for a CPU."""


def take_seat(
    device_list: DeviceList, threads: int | None, rank: int, on_node: int, cores: list[set[int]], host: str
) -> MpiDevice:
    """`on_node` is the rank's number on its node, and `cores` the cores of each rank there."""
    entries = node_entries(device_list, len(cores), len(visible_gpus()), host)
    sharing = sum(1 for theirs in cores if theirs & cores[on_node])
    with redirect_stderr(io.StringIO()) if rank else nullcontext():  # one line about a fallback is enough
        placements = devices.place(
            entries, threads=devices.thread_share(sharing) if threads is None else threads
        )
    placement = replace(placements[on_node], rank=rank)
    if placement.gpu and placement.gpu != os.environ.get("CUDA_VISIBLE_DEVICES"):
        _refuse_started_cuda(placement.gpu)
    return MpiDevice(placement, placement.gpu and f"{host} {_uuid(placement.gpu)}")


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


@contextmanager
def occupying(placement: Placement) -> Iterator[None]:
    """Confine the caller's own process to a placement for a while."""
    before = {name: os.environ.get(name) for name in placement.environment()}
    torch = sys.modules.get("torch")
    torch_threads = torch and torch.get_num_threads()
    os.environ.update(placement.environment())
    devices.set_current_device(placement.device)
    _occupied.add(placement.gpu)
    try:
        with threadpool_limits(placement.threads):
            if torch:
                torch.set_num_threads(placement.threads)
            yield
    finally:
        if torch:
            torch.set_num_threads(torch_threads)
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _refuse_started_cuda(gpu: str) -> None:
    """CUDA reads `CUDA_VISIBLE_DEVICES` once, so after its start every rank would land on the first GPU."""
    if gpu not in _occupied and len(visible_gpus()) > 1 and _cuda_has_started():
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


def _uuid(gpu: str) -> str:
    """A launcher may show each rank a different GPU under the same number."""
    with nvml() as library:
        if library and gpu.isdecimal():
            return str(library.nvmlDeviceGetUUID(library.nvmlDeviceGetHandleByIndex(int(gpu))))
    return gpu
