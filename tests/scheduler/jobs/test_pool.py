import asyncio
import copy
import gc
import itertools
import os
import signal
import sys
import threading
import time
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed, wait
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from gpujobs import DevicePool, JobError
from gpujobs.scheduler.jobs.messages import RunJobs
from gpujobs.scheduler.jobs.worker_loop import _RunningBatch
from gpujobs.scheduler.shared_memory import mapping_at
from gpujobs.scheduler.workers.channel import Channel
from tests.support import eventually, gone, wait_until


@pytest.fixture(scope="module")
def pool():
    with DevicePool(["cpu", "cpu"]) as pool:
        yield pool


def hold(gate):
    wait_until(gate.exists)


def test_it_is_an_executor(pool):
    futures = [pool.submit(pow, index, exp=2) for index in range(20)]
    assert isinstance(pool, Executor) and not wait(futures).not_done
    assert sorted(future.result() for future in as_completed(futures)) == [i * i for i in range(20)]
    assert list(pool.map(divmod, range(5000), itertools.repeat(7), chunksize=3))[-1] == divmod(4999, 7)
    assert isinstance(pool.submit(int, "x").exception().__cause__, ValueError)

    async def through_asyncio():
        return await asyncio.wrap_future(pool.submit(lambda device: device))

    assert asyncio.run(through_asyncio()) == "cpu"


def test_map_starts_at_once_and_keeps_its_timeout(pool, tmp_path):
    pool.map(Path.touch, [tmp_path / "unasked"])
    wait_until((tmp_path / "unasked").exists)
    with pytest.raises(TimeoutError):
        next(pool.map(hold, [tmp_path / "gate"], timeout=0.01))
    (tmp_path / "gate").touch()


def test_a_waiting_job_can_be_cancelled_and_never_runs(pool, tmp_path):
    busy = [pool.submit(hold, tmp_path / "gate") for _ in range(2)]
    waiting = pool.submit(Path.touch, tmp_path / "ran")
    wait_until(lambda: all(future.running() for future in busy))
    assert waiting.cancel() and not busy[0].cancel()
    assert wait([waiting]).done == {waiting}
    (tmp_path / "gate").touch()
    wait([*busy, pool.submit(int)])
    assert not (tmp_path / "ran").exists()


def test_shutdown_finishes_or_cancels_what_waits_and_then_refuses_work(tmp_path):
    pool = DevicePool(["cpu"])
    pid = pool.submit(os.getpid).result()
    running, waiting = pool.submit(hold, tmp_path / "gate"), pool.submit(int)
    wait_until(running.running)
    pool.shutdown(wait=False, cancel_futures=True)
    wait([waiting])
    (tmp_path / "gate").touch()
    pool.shutdown()
    assert running.result() is None and waiting.cancelled() and gone(pid)
    with pytest.raises(RuntimeError, match="shut down"):
        pool.submit(int)


def test_a_pool_that_is_let_go_of_finishes_its_work_and_ends():
    pool = DevicePool(["cpu"])
    dispatcher, future = pool._dispatcher, pool.submit(os.getpid)
    del pool
    with pytest.raises(RuntimeError, match="shut down"):
        dispatcher.add(None)
    dispatcher._thread.join()
    assert gone(future.result())


def test_threads_may_share_a_pool(pool):
    with ThreadPoolExecutor(4) as threads:
        sums = threads.map(lambda n: sum(pool.imap(lambda i: i * n, range(3000))), range(8))
    assert list(sums) == [n * sum(range(3000)) for n in range(8)]


def test_imap_is_lazy_and_ordered_and_reads_a_bounded_way_past_a_slow_job(pool, tmp_path):
    read = []

    def endless():
        for index in itertools.count():
            read.append(index)
            if len(read) == 20_000:
                (tmp_path / "gate").touch()
            yield index

    results = pool.imap(lambda index: index or hold(tmp_path / "gate") or 0, endless())
    assert not read
    for index in range(50_000):
        assert next(results) == index and len(read) <= index + 20_000
    results.close()


def test_imap_raises_a_failure_in_its_turn_or_collects_it(pool):
    results = pool.imap(lambda i: 1 // (3 - i), range(100))
    assert list(itertools.islice(results, 3)) == [0, 0, 1]
    with pytest.raises(JobError, match="job 3"):
        next(results)
    assert [type(each) for each in pool.imap(int, ["1", "x"], on_error="collect")] == [int, JobError]


def test_an_idle_worker_gets_the_jobs_that_wait_behind_a_slow_one_in_a_batch(pool, tmp_path):
    def job(index):
        if index == 3000:  # ends only when its neighbour has run, and so elsewhere
            hold(tmp_path / "next")
        elif index == 3001:
            (tmp_path / "next").touch()
        return index

    assert list(pool.imap(job, range(6000))) == list(range(6000))


def backing(array):
    """The inode of the file or shared memory that holds an array."""
    return mapping_at(array.ctypes.data)[0]


def test_a_large_array_is_shared_once(pool):
    array = np.arange(1e6)
    seen = list(
        pool.imap(lambda a, i: (backing(a), a.flags.writeable, a[i]), [(array, i) for i in range(40)])
    )
    assert seen == [(seen[0][0], True, index) for index in range(40)] and seen[0][0]
    returned = pool.submit(lambda a: a, array).result()
    returned[0] = 5
    assert array[0] == 0 == pool.submit(lambda a: a[0], array).result()


@pytest.mark.parametrize("size", [100, 1_000_000])
def test_a_job_may_edit_its_argument_and_no_other_job_sees_that(pool, size):
    def job(array, index):
        before = array.sum()
        if index % 3 == 0:
            array[index] = 1
        return before, array.sum()

    array = np.zeros(size)
    assert list(pool.imap(job, [(array, i) for i in range(30)])) == [(0, i % 3 == 0) for i in range(30)]
    assert not array.any()


@pytest.mark.parametrize("size", [100, 1_000_000])
def test_a_job_that_only_fills_its_argument_is_told_once_that_this_is_lost(size, capsys):
    with DevicePool(["cpu"]) as pool:
        pool.submit(lambda out: out.sum() or None, np.zeros(size)).result()
        assert not capsys.readouterr().err
        list(pool.imap(np.ndarray.fill, [(np.zeros(size), 1)] * 3))
    assert capsys.readouterr().err.count("stays in its worker") == 1


def test_an_array_that_a_job_has_kept_is_not_edited_by_the_next():
    def job(array, state):
        state.append(array[:10])
        array[0] = len(state) - 1
        return [each[0] for each in state]

    with DevicePool(["cpu"], setup=lambda _: []) as pool:
        assert list(pool.imap(job, [np.zeros(1_000_000)] * 3))[-1] == [0, 1, 2]


@pytest.mark.parametrize("width", [10, 400_000])
def test_jobs_write_to_a_memory_map_or_fail_where_its_file_is_gone(pool, width):
    def fill(out, row):
        out[row] = row + 1
        out.flush()

    out = np.lib.format.open_memmap("out.npy", "w+", "f4", (4, width))
    list(pool.imap(fill, [(out, row) for row in range(3)]))
    pool.submit(np.ndarray.fill, np.asarray(out[3]), 4).result()
    assert out[:, -1].tolist() == [1, 2, 3, 4]
    os.remove("out.npy")
    with pytest.raises(ValueError, match="read-only"):
        pool.submit(fill, out, 0).result()


class Pruned(Exception):
    def __init__(self, *, step):
        super().__init__(f"at {step}")
        self.step = step


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("job", "kind", "name", "value"),
    [
        (lambda: int("x"), ValueError, "index", 0),
        (lambda: {}["k"], KeyError, "args", ("k",)),
        (lambda: Path("missing").read_text(), FileNotFoundError, "filename", "missing"),
        (lambda: b"\xff".decode(), UnicodeDecodeError, "start", 0),
        (lambda: throw(Pruned(step=3)), Pruned, "step", 3),
        (lambda: throw(ExceptionGroup("all", [ValueError()])), ExceptionGroup, "message", "all"),
    ],
)
def test_a_failure_is_a_job_error_and_the_jobs_own_exception(pool, job, kind, name, value):
    assert isinstance(pool.submit(job).exception(), kind)
    with pytest.raises(kind) as caught:
        list(pool.imap(job, [()]))
    for error in (caught.value, copy.copy(caught.value)):
        assert isinstance(error, JobError) and getattr(error, name) == value and "job 0 failed" in str(error)


def test_a_failure_never_poses_as_an_exit_or_the_end_of_a_loop(pool):
    for job in (sys.exit, lambda: next(iter(()))):
        assert type(pool.submit(job).exception()) is JobError


def test_a_job_gets_an_array_as_it_was_when_the_job_was_given(pool):
    buffer = np.zeros(300_000)

    def refilled():
        for value in range(6):
            buffer[-1] = value
            yield buffer

    assert list(pool.imap(lambda a: a[-1], refilled())) == list(range(6))
    futures = [pool.submit(lambda a: a[-1], array) for array in refilled()]
    assert [future.result() for future in futures] == list(range(6))


def test_results_do_not_change_when_a_worker_reuses_its_buffer(pool):
    buffer = bytearray(80_000)

    def job(index):
        array = np.frombuffer(buffer)
        array[:] = index
        return array

    assert [result[-1] for result in pool.imap(job, range(300))] == list(range(300))


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a.T,
        lambda a: a[::-1, ::2],
        lambda a: a.astype(">u4"),
        lambda a: a.astype("M8[s]"),
        lambda a: a.view([("x", "i4"), ("y", "i4")]),
        lambda a: a[:20].astype(object),
        lambda a: np.ma.masked_less(a, 5),
        lambda a: a[:0],
    ],
)
def test_arrays_of_any_layout_travel_both_ways(pool, view):
    array = view(np.arange(600_000).reshape(1000, 600))
    back = pool.submit(lambda a: a, array).result()
    assert type(back) is type(array) and back.dtype == array.dtype and np.array_equal(back, array)
    assert back.flags.writeable


def test_a_memory_map_is_mapped_by_the_worker_unless_its_file_was_replaced(pool):
    np.save("big.npy", np.arange(1e6).reshape(1000, 1000))
    view = np.load("big.npy", mmap_mode="r")[900:100:-1, 5:]
    inode, back = pool.submit(lambda a: (backing(a), a), view).result()
    assert inode == os.stat("big.npy").st_ino and np.array_equal(back, view) and back.flags.writeable
    np.save("other.npy", np.zeros((1000, 1000)))
    os.replace("other.npy", "big.npy")
    assert pool.submit(np.sum, view).result() == view.sum()


def test_a_worker_killed_while_idle_or_busy_is_replaced():
    with DevicePool(["cpu"]) as pool:
        os.kill(pool.submit(os.getpid).result(), signal.SIGKILL)
        second = pool.submit(os.getpid).result()
        future = pool.submit(lambda: Path("busy").exists() or (Path("busy").touch(), time.sleep(1000)))
        wait_until(Path("busy").exists)
        os.kill(second, signal.SIGKILL)
        assert future.result() is True


def test_a_worker_killed_while_sending_200_mb_is_replaced():
    def kill_once_it_writes():
        def sending():
            links = [Path(f"/proc/self/fd/{fd}") for fd in range(64)]
            return any(
                link.exists() and link.stat().st_size >= 200e6 and link.stat().st_blocks for link in links
            )

        wait_until(sending)
        os.kill(os.getpid(), signal.SIGKILL)

    def job():
        if not Path("tried").exists():
            Path("tried").touch()
            Channel._send_packet = lambda *_: time.sleep(1000)  # so that the kill can't come too late
            threading.Thread(target=kill_once_it_writes).start()
        return np.full(25_000_000, 3.0)

    with DevicePool(["cpu"]) as pool:
        first = pool.submit(os.getpid).result()
        assert (pool.submit(job).result() == 3).all() and gone(first)


def test_closed_pools_leave_no_descriptor_or_thread():
    def use():
        with DevicePool(["cpu"]) as pool:
            pool.submit(np.sum, np.ones(200_000)).result()
        del pool
        gc.collect()
        return psutil.Process().num_fds(), sum("gpujobs" in each.name for each in threading.enumerate())

    first = use()
    assert all(later <= before for _ in range(3) for later, before in zip(use(), first, strict=True))


def test_an_idle_pool_lets_go_of_a_shared_array_when_the_caller_does():
    array = np.arange(5_000_001.0)  # many huge pages, and part of one
    with DevicePool(["cpu"]) as pool:
        job = pool.submit(lambda a: (os.getpid(), backing(a), np.array_equal(a, np.arange(len(a)))), array)
        pid, inode, equal = job.result()
        assert equal and f" {inode} " in Path(f"/proc/{pid}/maps").read_text()
        del array
        assert eventually(lambda: f" {inode} " not in Path(f"/proc/{pid}/maps").read_text())


def test_a_report_that_cannot_be_sent_loses_and_misplaces_nothing():
    sent = []

    def send(report):
        sent.append(report)
        if len(sent) == 1:
            raise OSError("too many open files")

    batch = _RunningBatch(SimpleNamespace(send=send), RunJobs(None, [0, 1, 2, 3], [*"abcd"], None, None))
    batch.values.append(batch.jobs.popleft())
    with pytest.raises(OSError, match="too many"):
        batch.report(give_back=True)
    batch.values.append(batch.jobs.popleft())
    batch.report(give_back=True, last=True)
    assert (sent[-1].values, sent[-1].returned) == (["a", "b"], 2)


def test_a_jobs_own_fork_exits_with_its_own_code(pool):
    def job():
        return os.waitstatus_to_exitcode(os.waitpid(os.fork() or sys.exit(5), 0)[1])

    assert pool.submit(job).result() == 5
