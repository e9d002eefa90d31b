"""What the choices need to know of the devices. Nothing here starts CUDA."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from gpujobs.autotrain import configure
from gpujobs.autotrain.options import TrainOptions
from gpujobs.comm import mpi
from gpujobs.comm.local_ranks import uses_mpi
from gpujobs.devices import DeviceList
from gpujobs.devices.gpus import lowest_compute_capability
from gpujobs.devices.limits import usable_cores
from gpujobs.devices.reservations import reserved

CPU_INFO = Path("/proc/cpuinfo")


@dataclass(frozen=True)
class Hardware:
    device_list: DeviceList
    """What `train_multi` is given."""
    local: list[int | str]
    """The devices that this process may start workers on."""
    workers: int
    on_gpu: bool
    threads: int

    @classmethod
    @contextmanager
    def reserved(cls, options: TrainOptions) -> Iterator["Hardware"]:
        """The cards stay ours from reading the data to scoring. Under MPI, every rank must call this."""
        on_mpi = uses_mpi(options.cluster)
        with ExitStack() as stack:
            if on_mpi:
                listed = stack.enter_context(mpi.free_on_node(options.devices))
                placements = mpi.planned_placements(listed, options.threads)
                own = [placements[mpi.world_rank()]]
            else:
                own = placements = stack.enter_context(reserved(options.devices, threads=options.threads))
            # As resolved, so that a fallback to the CPU is told only once.
            local = [each.device.id if each.device.is_gpu else "cpu" for each in own]
            on_gpu = any(each.gpu for each in own)
            yield cls(listed if on_mpi else local, local, len(placements), on_gpu, own[0].threads)

    @property
    def budget(self) -> configure.Budget:
        return configure.GPU if self.on_gpu else configure.CPU

    @property
    def loader_workers(self) -> int:
        """The caller's own process makes batches fast enough for a few CPU workers, but not for a GPU."""
        if not self.on_gpu:
            return self.workers * self.threads // 8
        return max(1, min(4 * self.workers, usable_cores() - len(self.local)))

    def fastest_precision(self) -> str:
        if not self.on_gpu:
            return "bf16" if {"avx512_bf16", "amx_bf16"} & set(CPU_INFO.read_text().split()) else "fp32"
        oldest = lowest_compute_capability()
        return "bf16" if oldest >= 8 else "fp16" if oldest == 7 else "fp32"
