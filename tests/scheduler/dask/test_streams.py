"""A stream must close when either of its ends can't go on, or the other would wait for ever."""

import asyncio

import pytest

from gpujobs.scheduler.dask import remote_worker
from gpujobs.scheduler.dask.streams import pieces


class _Comm:
    """It brings one question, and then nothing until it is aborted."""

    def __init__(self):
        self._unread, self._aborted = [[*pieces(1, ("look", ([],)))]], asyncio.Event()
        self.abort = self._aborted.set

    async def read(self):
        if self._unread:
            return self._unread.pop()
        await self._aborted.wait()
        raise ConnectionError

    async def write(self, items):
        raise MemoryError


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("step", ["pickling", "writing"])
def test_a_worker_hangs_up_if_it_cannot_send(monkeypatch, step):
    def without_memory(*_):
        raise MemoryError

    if step == "pickling":
        monkeypatch.setattr(remote_worker, "pieces", without_memory)
    asyncio.run(asyncio.wait_for(remote_worker._serve_stream(_Comm(), 1), 20))
