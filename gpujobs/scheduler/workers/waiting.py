"""Waits for futures that Ctrl-C and SIGTERM always end.

The kernel may give a signal to any thread, and mostly does when a suspended process continues. Python runs
the handler in the main thread, but doesn't wake that. So no wait of a caller may last long at a time.
"""

from collections.abc import Collection, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")
LONGEST_WAIT = 0.25


def result_of(future: Future[T]) -> T:
    while not future.done():
        with suppress(TimeoutError):
            future.exception(LONGEST_WAIT)
    return future.result()


def first_ended(futures: Collection[Future[T]]) -> set[Future[T]]:
    while not (ended := wait(futures, LONGEST_WAIT, FIRST_COMPLETED).done) and futures:
        pass
    return ended


def as_they_end(futures: Collection[Future[T]]) -> Iterator[Future[T]]:
    ended, left = SimpleQueue[Future[T]](), len(futures)
    for future in futures:
        future.add_done_callback(ended.put)
    while left:
        try:
            future = ended.get(timeout=LONGEST_WAIT)
        except Empty:
            continue
        left -= 1
        yield future
