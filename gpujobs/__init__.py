"""Put all your GPUs to work with one call: jobs, a model over a volume, or training."""

from typing import TYPE_CHECKING

from gpujobs._lazy import lazy_exports
from gpujobs.kernels.frameworks.chainer import repairs
from gpujobs.scheduler import joblib_hook as _joblib_hook

if TYPE_CHECKING:
    from gpujobs.comm.communicator import Communicator as Communicator
    from gpujobs.comm.copying import copy as copy
    from gpujobs.comm.launching import launch as launch
    from gpujobs.devices import Device as Device
    from gpujobs.devices import current_device as current_device
    from gpujobs.errors import CollectiveError as CollectiveError
    from gpujobs.errors import GpujobsError as GpujobsError
    from gpujobs.errors import InputError as InputError
    from gpujobs.errors import JobError as JobError
    from gpujobs.grouping import groupby as groupby
    from gpujobs.inference.api import infer as infer
    from gpujobs.inference.api import multi_inference as multi_inference
    from gpujobs.inference.objects.api import find_peaks as find_peaks
    from gpujobs.inference.objects.api import label_objects as label_objects
    from gpujobs.inference.rows.api import map_batches as map_batches
    from gpujobs.inference.tiling import Points as Points
    from gpujobs.inference.tiling import Tiles as Tiles
    from gpujobs.inference.tiling import Windows as Windows
    from gpujobs.kernels.model import Model as Model
    from gpujobs.scheduler.dask.slurm_settings import Slurm as Slurm
    from gpujobs.scheduler.jobs.parallel import task_parallel as task_parallel
    from gpujobs.scheduler.jobs.pool import DevicePool as DevicePool
    from gpujobs.training.asynchronous.parameter_server import ParameterServer as ParameterServer
    from gpujobs.training.history import History as History
    from gpujobs.training.schedules import Plateau as Plateau
    from gpujobs.training.train import train_multi as train_multi
    from gpujobs.training.trained_weights import load_weights as load_weights

__version__ = "0.1.0"

__all__, __getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "comm.communicator": ["Communicator"],
        "comm.copying": ["copy"],
        "comm.launching": ["launch"],
        "devices": ["Device", "current_device"],
        "errors": ["CollectiveError", "GpujobsError", "InputError", "JobError"],
        "grouping": ["groupby"],
        "inference.api": ["infer", "multi_inference"],
        "inference.objects.api": ["find_peaks", "label_objects"],
        "inference.rows.api": ["map_batches"],
        "inference.tiling": ["Points", "Tiles", "Windows"],
        "kernels.model": ["Model"],
        "scheduler.dask.slurm_settings": ["Slurm"],
        "scheduler.jobs.parallel": ["task_parallel"],
        "scheduler.jobs.pool": ["DevicePool"],
        "training.asynchronous.parameter_server": ["ParameterServer"],
        "training.history": ["History"],
        "training.schedules": ["Plateau"],
        "training.train": ["train_multi"],
        "training.trained_weights": ["load_weights"],
    },
    submodules=["kernels", "loaders"],
)

# Every worker imports this package before it unpickles anything, so a Link finds Chainer repaired.
repairs.apply_on_import()
_joblib_hook.register_on_import()
