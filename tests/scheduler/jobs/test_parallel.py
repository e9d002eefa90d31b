import itertools
import json
import os
import random
import signal
import threading
import time
from collections import namedtuple
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import gpujobs
from gpujobs import InputError, JobError, task_parallel
from gpujobs.scheduler.workers.channel import Channel
from tests.support import eventually, gone, wait_until

CPUS = ["cpu", "cpu"]


def count_call(name):
    """Count a call, across processes, and return how many there have been."""
    with open(f"{name}.calls", "ab", buffering=0) as file:
        file.write(b"x")
        return file.tell()


def calls(name):
    return len(Path(f"{name}.calls").read_bytes())


def test_a_job_is_arguments_keywords_or_one_value():
    point = namedtuple("Point", "x y")(1, 2)
    jobs = [(1, 2), [3], {"a": 4}, "text", None, point, ([5, 6],), ()]
    assert task_parallel(lambda *args, **kwargs: (args, kwargs), iter(jobs), CPUS) == [
        ((1, 2), {}),
        ((3,), {}),
        ((), {"a": 4}),
        (("text",), {}),
        ((None,), {}),
        ((point,), {}),
        (([5, 6],), {}),
        ((), {}),
    ]
    assert task_parallel(abs, [], CPUS) == []


@pytest.mark.parametrize(
    "f",
    [
        lambda x, device, state: (x, device, state),
        lambda device, state, x: (x, device, state),
        lambda x, *, state, device=None: (x, device, state),
        partial(lambda _, x, device, **rest: (x, device, rest["state"]), 0),
    ],
)
def test_device_and_state_are_passed_wherever_their_parameters_stand(f):
    assert task_parallel(f, [7], [3], setup=lambda device: device.id) == [(7, "cpu", 3)]


def test_setup_runs_once_in_each_worker_and_per_device_adds_workers():
    def meet(index, state):
        count_call("here")
        wait_until(lambda: calls("here") >= 4)
        return state

    states = task_parallel(meet, range(40), [0, 1], per_device=2, setup=lambda d: (d.id, count_call("setup")))
    assert calls("setup") == 4 and sorted(device for device, _ in set(states)) == [0, 0, 1, 1]


def test_a_setup_that_always_fails_is_started_a_bounded_number_of_times():
    def setup(device):
        count_call("setup")
        raise OSError("no weights")

    with pytest.raises(JobError, match="setup raised: OSError: no weights") as caught:
        task_parallel(abs, range(9), CPUS, setup=setup, on_error="collect")
    assert calls("setup") == 6 and 'raise OSError("no weights")' in caught.value.traceback


def test_raising_aborting_and_killed_jobs_give_different_errors_and_the_rest_finish():
    def job(index):
        faults = {100: lambda: {}["key"], 200: os.abort, 300: lambda: os.kill(os.getpid(), signal.SIGKILL)}
        faults |= {400: lambda: os._exit(7), 450: lambda: exit(3)}
        return faults.get(index, lambda: index)()

    results = task_parallel(job, range(500), CPUS, on_error="collect")
    words = {100: "KeyError", 200: "SIGABRT", 300: "SIGKILL", 400: "code 7", 450: "SystemExit"}
    for index, result in enumerate(results):
        if index in words:
            assert result.index == index and "(cpu)" in result.device and words[index] in str(result)
        else:
            assert result == index
    assert '{}["key"]' in results[100].traceback and isinstance(results[100].__cause__, KeyError)


def test_what_cannot_be_pickled_fails_alone_with_its_type_and_text():
    class AwkwardError(Exception):
        def __init__(self, code, place):
            super().__init__(f"{code} at {place}")

    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    def job(value):
        if value == "raise":
            raise AwkwardError(5, "home")
        return {"lock": threading.Lock, "unloadable": Unloadable}.get(value, lambda: value)()

    jobs = [1, "raise", "lock", threading.Lock(), "unloadable", Unloadable(), 2]
    first, raised, result, argument, coming, going, last = task_parallel(job, jobs, CPUS, on_error="collect")
    assert (first, last) == (1, 2)
    assert isinstance(raised.__cause__, AwkwardError) and "AwkwardError: 5 at home" in str(raised)
    assert "result could not be pickled: TypeError" in str(result) and "lock" in str(result)
    assert "arguments could not be pickled: TypeError" in str(argument) and argument.index == 3
    assert "result could not be unpickled" in str(coming) and "arguments could not be unpickled" in str(going)


def test_retries_count_reruns_after_exceptions_and_deaths_do_not_use_them_up():
    def job(name, script):
        return {"r": lambda: 1 / 0, "d": os.abort, "k": lambda: name}[script[count_call(name) - 1]]()

    jobs = [("a", "rk"), ("b", "rrk"), ("c", "drdk")]
    a, b, c = task_parallel(job, jobs, CPUS, retries=1, on_error="collect")
    assert (a, c) == ("a", "c") and isinstance(b, JobError)
    assert [calls(name) for name in "abc"] == [2, 2, 4]


def test_a_job_that_breaks_its_cuda_context_fails_alone_and_the_worker_is_replaced():
    def job(index):
        if index == 30:
            os.environ["BROKEN"] = "1"
        if "BROKEN" in os.environ:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return os.getpid()

    results = task_parallel(job, range(60), ["cpu"], on_error="collect")
    assert [index for index, result in enumerate(results) if isinstance(result, JobError)] == [30]
    assert results[29] != results[31]


def test_one_job_that_sleeps_for_ever_times_out_alone():
    results = task_parallel(
        lambda i: time.sleep(1000) if i == 7 else i, range(20), CPUS, timeout=1, on_error="collect"
    )
    assert "timed out after 1 s" in str(results[7]) and isinstance(results[7].__cause__, TimeoutError)
    assert results[:7] + results[8:] == [*range(7), *range(8, 20)]


def test_the_first_failure_is_raised_without_waiting_for_earlier_jobs():
    def job(index):
        if index == 0:
            Path("pid").write_text(str(os.getpid()))
            count_call("stalled")
            time.sleep(1000)
        wait_until(Path("stalled.calls").exists)
        return 6 // (3 - index)

    with pytest.raises(JobError) as caught:
        task_parallel(job, range(4), CPUS)
    assert caught.value.index == 3 and caught.value.results == {1: 3, 2: 6}
    assert gone(int(Path("pid").read_text()))


@pytest.mark.parametrize("fault", ["dies", "raises", "reports a GPU fault", "fails in setup"])
def test_a_gpu_that_keeps_failing_is_retired_and_the_others_finish(fault, capsys):
    def setup(device):
        if device.id == 1 and fault == "fails in setup":
            count_call("bad")
            raise RuntimeError("broken")

    def job(index, device):
        if device.id == 1:
            count_call("bad")
            if fault == "dies":
                os.abort()
            raise RuntimeError("odd" if fault == "raises" else "CUDA error: uncorrectable ECC error")
        wait_until(lambda: Path("bad.calls").exists() and calls("bad") >= 3)
        return index

    said = []

    def jobs():
        while "worker 1 (cpu) is retired" not in "".join(said):
            said.append(capsys.readouterr().err)
            yield len(said) - 1

    results = task_parallel(job, jobs(), [0, 1], setup=setup, retries=int(fault == "raises"))
    assert results == list(range(len(said)))


def test_jobs_that_fail_everywhere_retire_no_gpu(capsys):
    results = task_parallel(lambda i: 1 // (i % 2), range(40), [0, 1], retries=2, on_error="collect")
    assert results[1::2] == [1] * 20 and "retired" not in capsys.readouterr().err


def test_seeded_streams_follow_the_index_and_not_the_workers():
    def draw(_):
        import numpy as np

        return random.random(), np.random.rand()

    one = task_parallel(draw, range(30), ["cpu"], seed=1)
    assert one == task_parallel(draw, range(30), ["cpu"] * 3, seed=1)
    assert len({x for pair in one + task_parallel(draw, range(30), CPUS, seed=2) for x in pair}) == 120


def test_without_a_seed_workers_draw_different_streams():
    def first_draws(_):
        count_call("here")
        wait_until(lambda: calls("here") == 2)
        return random.random(), np.random.rand()

    assert len({x for pair in task_parallel(first_draws, range(2), CPUS) for x in pair}) == 4


def test_threads_limit_numpy_and_a_call_inside_a_job_sees_only_that_jobs_share():
    def job(_):
        from threadpoolctl import threadpool_info

        inner = gpujobs.task_parallel(lambda _: os.getpid(), range(20))
        return {pool["num_threads"] for pool in threadpool_info()}, len(set(inner))

    assert task_parallel(job, [0], ["cpu"], threads=1) == [({1}, 1)]


def test_with_a_run_directory_a_repeat_does_only_the_rest(capsys):
    def job(index):
        count_call("job")
        if index == 2 and not Path("fixed").exists():
            raise ValueError
        return np.full(50_000, index)

    task_parallel(job, range(4), ["cpu"], run_dir="run", on_error="collect")
    Path("fixed").touch()
    results = task_parallel(job, (index for index in [4, 3, 2, 1, 0]), CPUS, run_dir="run")
    assert [result[-1] for result in results] == [4, 3, 2, 1, 0] and calls("job") == 6
    assert all(result.flags.writeable for result in results)
    assert "reusing 3 finished jobs" in capsys.readouterr().err
    status = json.loads(Path("run/status.json").read_text())
    assert (status["state"], status["done"]) == ("done", 5)


def test_kept_results_are_not_reused_after_a_change_of_code_closure_argument_or_seed():
    def scaled(factor):
        return lambda array: (count_call("job"), array.sum() * factor)[1]

    def runs(f, array, **options):
        return task_parallel(f, [array], ["cpu"], run_dir="run", **options)[0], calls("job")

    assert runs(scaled(2), np.ones(3)) == runs(scaled(2), np.ones(3)) == (6, 1)
    assert runs(scaled(3), np.ones(3)) == (9, 2)
    assert runs(scaled(2), np.arange(3.0) * 2) == (12, 3)
    assert runs(scaled(2), np.ones(3), seed=1) == (6, 4)
    assert runs(lambda array: (count_call("job"), array.max())[1], np.ones(3)) == (1, 5)


@pytest.mark.parametrize("damage", [lambda data: data[:-5], lambda data: data[:-3] + b"bad"])
def test_a_damaged_kept_result_is_computed_again(damage):
    call = partial(
        task_parallel, lambda i: (count_call("job"), str(i) * 9)[1], range(3), ["cpu"], run_dir="run"
    )
    first, path = call(), Path("run/results.bin")
    path.write_bytes(damage(path.read_bytes()))
    assert call() == call() == first and calls("job") == 4


def test_an_error_while_reading_the_jobs_comes_after_those_before_it_are_kept():
    def jobs():
        yield from range(3)
        raise KeyError("reading")

    with pytest.raises(KeyError):
        task_parallel(count_call, jobs(), CPUS, run_dir="run")
    assert task_parallel(count_call, range(3), CPUS, run_dir="run") == [1, 1, 1]


def test_it_is_quiet_unless_progress_is_asked_for(capfd):
    task_parallel(print, ["from a job"], CPUS)
    assert capfd.readouterr() == ("from a job\n", "")
    task_parallel(abs, range(5), CPUS, progress=True)
    assert "5/5 jobs" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"f": 3}, "f must be a function, not 3"),
        ({"f": partial(print, threading.Lock())}, "the function can't be sent to the workers: .*lock"),
        ({"jobs": "abc"}, "jobs must be a list .*, not str"),
        ({"jobs": 5}, "jobs must be a list .*, not int"),
        ({"setup": "x"}, "setup must be a function, not 'x'"),
        ({"timeout": 0}, "timeout must be a number .*above 0, not 0"),
        ({"timeout": float("nan")}, "timeout must be a number .*above 0, not nan"),
        ({"retries": -1}, "retries must be a whole number of at least 0, not -1"),
        ({"on_error": "ignore"}, "on_error must be 'raise' or 'collect', not 'ignore'"),
        ({"per_device": 0}, "per_device must be a whole number of at least 1, not 0"),
        ({"seed": 1.5}, "seed must be a whole number of at least 0, not 1.5"),
        ({"run_dir": True}, "the run directory must be a path, not True"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        task_parallel(**{"f": abs, "jobs": [1], "device_list": CPUS, **options})


def test_workers_that_always_die_between_jobs_end_in_an_error_and_not_a_hang():
    def setup(device):
        Channel.recv = lambda _: os.abort()

    with pytest.raises(JobError, match="SIGABRT"):
        task_parallel(abs, [1], ["cpu"], setup=setup)


def test_a_compiled_function_with_code_but_no_globals_works():
    class Compiled:  # as Numba's are
        __code__ = count_call.__code__

        def __call__(self, x):
            return x

    assert task_parallel(Compiled(), [1], ["cpu"]) == [1]


def test_with_a_seed_every_workers_setup_draws_the_same():
    def weights(seed):
        options = {"seed": seed, "setup": lambda _: (random.random(), np.random.rand())}
        return set(task_parallel(lambda _, state: state, range(4), CPUS, **options))

    assert len(first := weights(1)) == 1 and first == weights(1) != weights(2)


def test_reuse_is_told_of_also_when_a_failure_ends_the_reading_of_the_jobs(capsys):
    task_parallel(int, ["1"], ["cpu"], run_dir="run")
    with pytest.raises(JobError) as caught:
        task_parallel(int, itertools.chain(["1"], itertools.repeat("x")), ["cpu"], run_dir="run")
    assert caught.value.results == {0: 1} and "reusing 1 finished job " in capsys.readouterr().err


@pytest.mark.parametrize("name", ["gpujobs-dispatcher", "gpujobs-tracker"])
def test_an_interrupt_just_as_a_thread_starts_leaves_it_not_running(name, monkeypatch):
    start, interrupted = threading.Thread.start, []

    def start_and_interrupt(thread):
        start(thread)
        if thread.name == name:
            interrupted.append(thread)
            raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", start_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        task_parallel(abs, [1], ["cpu"], run_dir="run")
    assert eventually(lambda: not interrupted[0].is_alive())
