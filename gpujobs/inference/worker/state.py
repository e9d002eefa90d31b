"""A worker's side of inference: its loaded model, and a pipeline for each volume that it works on."""

import gc

from gpujobs.devices import Device
from gpujobs.errors import InputError
from gpujobs.inference.worker.jobs import BlockJob, JobReport
from gpujobs.inference.worker.pipeline import Pipeline
from gpujobs.kernels.batch_runner import BatchRunner
from gpujobs.kernels.ensemble import Ensemble
from gpujobs.kernels.sources.resolve import ResolvedModel
from gpujobs.scheduler.jobs.worker_loop import current_rank
from gpujobs.scheduler.workers.startup import keep_heap, limit_threads


class WorkerState:
    """A worker's `state`. The model is loaded by the first job that needs it, so its errors are a job's."""

    def __init__(self, model: ResolvedModel, device: Device) -> None:
        self._model, self._device = model, device
        self._runner: BatchRunner | None = None
        self._threads = 0
        self.pipelines: dict[str, Pipeline] = {}
        keep_heap()

    def runner(self, threads: int) -> BatchRunner:
        """`threads` is the run's, which may have begun on another device list: the last bits depend on it."""
        if self._runner is None or threads != self._threads:
            self._runner = None
            gc.disable()  # a framework's import makes many objects that all stay, and needn't be searched
            try:
                ensemble = Ensemble(self._model, self._device, threads)
                self._runner = BatchRunner(ensemble, self._drain, self._spill)
            finally:
                gc.freeze()
                gc.enable()
            self._threads = threads
            limit_threads(threads)
        return self._runner

    def _drain(self) -> bool:
        return any(pipeline.drain() for pipeline in self.pipelines.values())

    def _spill(self) -> bool:
        return any(pipeline.spill() for pipeline in self.pipelines.values())


def load_model(threads: int, state: WorkerState) -> str:
    return state.runner(threads).ensemble.digest


def run_job(job: BlockJob, state: WorkerState) -> JobReport:
    context, assignment = job.context, job.assignment
    runner = state.runner(context.layout.threads)
    if runner.ensemble.digest != context.digest:
        raise InputError(
            "the model's function builds a different model each time; seed it, or give --weights"
        )
    is_addressee = current_rank() == assignment.worker
    if is_addressee and not assignment.serial:
        close_volume(context.token, state)
        state.pipelines[context.token] = Pipeline(runner)
    pipeline = state.pipelines.get(context.token)
    if is_addressee and pipeline and pipeline.serial == assignment.serial:
        report = pipeline.run(job)
    else:  # the pool runs a job again, anywhere, when its worker has died
        report = Pipeline(runner).run_alone(job)
    report.notes, runner.notes = runner.notes + report.notes, []
    return report


def close_volume(token: str, state: WorkerState) -> None:
    if pipeline := state.pipelines.pop(token, None):
        pipeline.close()
