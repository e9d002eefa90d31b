"""The joblib backend "gpujobs", which gives each of joblib's workers a device."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from joblib.parallel import FallbackToBackend, ParallelBackendBase, SequentialBackend

from gpujobs.devices import DeviceList, device_words, free_count
from gpujobs.devices.gpus import visible_gpus
from gpujobs.devices.limits import usable_cores
from gpujobs.errors import InputError, whole_number
from gpujobs.scheduler.jobs.engine import Engine, open_engine
from gpujobs.scheduler.jobs.submission import JobOptions
from gpujobs.scheduler.workers.preload import frameworks_in
from gpujobs.scheduler.workers.script_state import ScriptState


class JoblibBackend(ParallelBackendBase):
    """Its workers start with the first task, and end with the last `Parallel` that uses them."""

    default_n_jobs = -1
    supports_retrieve_callback = supports_inner_max_num_threads = True

    def __init__(
        self,
        nesting_level: int | None = None,
        inner_max_num_threads: int | None = None,
        device_list: DeviceList = None,
        per_device: int = 1,
        retries: int = 0,
    ) -> None:
        super().__init__(nesting_level=nesting_level, inner_max_num_threads=inner_max_num_threads)
        self._words, self._per_device = device_words(device_list), whole_number("per_device", per_device)
        self._options = JobOptions.checked(None, retries)
        self._engine: Engine | None = None
        self._script: ScriptState | None = None
        self._lock = threading.Lock()
        self._users = self._workers = 0

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """Told of one worker, joblib would run the tasks in the caller, on whatever GPU that has."""
        return 1 if n_jobs == 1 else max(2, self._count(n_jobs))

    def _count(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise InputError("n_jobs can't be 0")
        free = free_count(self._words)
        devices = len(self._words) if self._words and free is None else free or len(visible_gpus())
        wanted, most = n_jobs or -1, (devices or usable_cores()) * self._per_device
        return max(1, most + 1 + wanted) if wanted < 0 else min(wanted, most) if devices else wanted

    def configure(self, n_jobs: int = 1, parallel: Any = None, **options: Any) -> int:
        if n_jobs == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        if "device_list" in options:
            self._words = device_words(options["device_list"])
        self._per_device = whole_number("per_device", options.get("per_device", self._per_device))
        self._options = JobOptions.checked(None, options.get("retries", self._options.retries))
        self._workers = self._count(n_jobs)
        self._users += 1
        return self.effective_n_jobs(n_jobs)

    def start_call(self) -> None:
        self._script = None

    def submit(self, func: Callable[[], Any], callback: Any = None) -> Future[Any]:
        with self._lock:
            engine = self._engine = self._engine or open_engine(
                self._words,
                threads=self.inner_max_num_threads,
                per_device=self._per_device,
                preload=frameworks_in(func),
                elastic=True,
                most_workers=self._workers,
            )
            # Later tasks are submitted by another thread, which lacks the caller's own settings.
            script = self._script = self._script or engine.script.now()
        future = engine.submit(func, (), self._options, script=script)
        if callback:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self._close(kill=True)

    def terminate(self) -> None:
        self._users = max(0, self._users - 1)
        if not self._users:
            self._close(kill=False)

    def _close(self, kill: bool) -> None:
        engine, self._engine = self._engine, None
        if engine:
            engine.dispatcher.close(kill=kill)
