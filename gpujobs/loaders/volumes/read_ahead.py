"""Many small reads of one volume. Behind a URL they overlap, since each would wait for a reply."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from gpujobs.loaders.volumes.boxes import Box
from gpujobs.loaders.volumes.volume import Volume

T = TypeVar("T")
AHEAD = 8


def read_each(volume: Volume, read: Callable[[Box], T], boxes: Iterable[Box]) -> Iterator[T]:
    """What `read` gives for each box, in order."""
    if volume.url is None:
        yield from map(read, boxes)
        return
    with ThreadPoolExecutor(AHEAD, "gpujobs-fetch") as threads:
        coming: deque[Future[T]] = deque()
        for box in boxes:
            coming.append(threads.submit(read, box))
            if len(coming) == AHEAD:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
