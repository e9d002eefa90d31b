"""What the choices need to know of the devices. Nothing here starts CUDA."""

from dataclasses import dataclass
from pathlib import Path

from gpujobs import devices
from gpujobs.autotrain import configure
from gpujobs.autotrain.options import TrainOptions
from gpujobs.comm import mpi
from gpujobs.comm.local_ranks import uses_mpi
from gpujobs.devices import DeviceList
from gpujobs.devices.gpus import nvml, visible_gpus
from gpujobs.devices.limits import usable_cores

CPU_INFO = Path("/proc/cpuinfo")


@dataclass(frozen=True)
class Hardware:
    device_list: DeviceList
    """For training."""
    local: list[int | str]
    """The devices that this process may start workers on."""
    workers: int
    gpus: list[str]
    threads: int

    @classmethod
    def find(cls, request: TrainOptions) -> "Hardware":
        if uses_mpi(request.cluster):
            return cls._of_rank(request)
        placements = devices.place(request.devices, threads=request.threads)
        # As resolved, so that a fallback to the CPU is told only once.
        local = [each.device.id if each.device.is_gpu else "cpu" for each in placements]
        gpus = [each.gpu for each in placements if each.gpu]
        return cls(local, local, len(local), gpus, placements[0].threads)

    @classmethod
    def _of_rank(cls, request: TrainOptions) -> "Hardware":
        """Every rank must call this."""
        everyone = mpi.library().COMM_WORLD
        node = everyone.Split_type(mpi.library().COMM_TYPE_SHARED)
        threads = request.threads or devices.thread_share(node.size)
        node.Free()
        first = 0 if request.devices is None else devices.parse_entries(request.devices)[0]
        gpus = [] if first == "cpu" else visible_gpus()[int(first) :][:1]
        return cls(request.devices, [first if gpus else "cpu"], everyone.size, gpus, threads)

    @property
    def budget(self) -> configure.Budget:
        return configure.GPU if self.gpus else configure.CPU

    @property
    def loader_workers(self) -> int:
        """The caller's own process makes batches fast enough for a few CPU workers, but not for a GPU."""
        if not self.gpus:
            return self.workers * self.threads // 8
        return max(1, min(4 * self.workers, usable_cores() - len(self.local)))

    def fastest_precision(self) -> str:
        if not self.gpus:
            return "bf16" if {"avx512_bf16", "amx_bf16"} & set(CPU_INFO.read_text().split()) else "fp32"
        with nvml() as library:
            handles = map(library.nvmlDeviceGetHandleByIndex, range(library.nvmlDeviceGetCount()))
            oldest = min(library.nvmlDeviceGetCudaComputeCapability(handle)[0] for handle in handles)
        return "bf16" if oldest >= 8 else "fp16" if oldest == 7 else "fp32"
