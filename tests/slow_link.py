"""A relay on 127.0.0.1 that delays each direction's bytes.

As a script it prints its own port, and ends when its stdin is closed. Many kernels lack `tc`'s netem.
"""

import asyncio
import subprocess
import sys
from contextlib import contextmanager, suppress


@contextmanager
def slow_link(address, round_trip):
    """The address at which a Dask scheduler answers so many seconds later."""
    words = [sys.executable, __file__, *address.removeprefix("tcp://").split(":"), str(round_trip / 2)]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as relay:
        yield f"tcp://127.0.0.1:{int(relay.stdout.readline())}"


async def _carry(reader, writer, seconds):
    loop, on_the_way = asyncio.get_running_loop(), asyncio.Queue()

    async def deliver():
        while (item := await on_the_way.get())[1]:
            await asyncio.sleep(item[0] - loop.time())
            writer.write(item[1])
        writer.close()

    delivering = asyncio.create_task(deliver())
    with suppress(OSError):
        while data := await reader.read(1 << 20):
            on_the_way.put_nowait((loop.time() + seconds, data))
    on_the_way.put_nowait((0, b""))
    await delivering


async def _serve(host, port, seconds):
    async def connected(reader, writer):
        their_reader, their_writer = await asyncio.open_connection(host, port)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(_carry(reader, their_writer, seconds), _carry(their_reader, writer, seconds))

    server = await asyncio.start_server(connected, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1], int(sys.argv[2]), float(sys.argv[3])))
