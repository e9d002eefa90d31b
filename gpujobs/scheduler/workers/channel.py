"""Messages between the parent and one worker.

Each message is one packet, so a sender that dies can't leave half of one. What doesn't fit a packet
goes into a memfd that travels with it, and the receiver's arrays are views of that memory.
"""

import mmap
import os
import pickle
import select
import socket
import struct
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import cloudpickle

from gpujobs.scheduler.shared_memory import map_fd, write_all

PACKET = 32 * 1024
ALIGNMENT = 64
MAP_FROM = 256 * 1024
MOST_MAPPINGS = 20_000
"""Linux allows a process 65,530 mappings. Past this many live ones, messages are copied instead."""

_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class Channel:
    """One end of a two-way connection. Raises `EOFError` once the other end is gone."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._sending = threading.Lock()

    @staticmethod
    def pair() -> tuple[socket.socket, socket.socket]:
        ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        for end in ends:
            end.setblocking(True)  # whatever socket.setdefaulttimeout() says
        return ends

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def hang_up(self) -> None:
        """Close, and let the other end know even if a fork of this process holds a copy of ours."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.close()

    def stays_quiet(self, seconds: float) -> bool:
        """Wait, and say whether nothing has come meanwhile."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return not poller.poll(seconds * 1000)

    def send(self, message: Any) -> None:
        """Send anything that cloudpickle takes. It waits only if many earlier messages lie unread."""
        buffers: list[memoryview] = []

        def keep_inline(buffer: pickle.PickleBuffer) -> bool:
            if small := buffer.raw().nbytes < PACKET:
                return small
            buffers.append(buffer.raw())
            return False

        data = cloudpickle.dumps(message, protocol=5, buffer_callback=keep_inline)
        self.send_frames([data, *buffers])

    def recv(self) -> Any:
        data, *buffers = self.recv_frames()
        return pickle.loads(data, buffers=buffers)

    def send_frames(self, frames: Sequence[bytes | memoryview]) -> None:
        """Send flat byte buffers as one message."""
        header = struct.pack(f"{len(frames) + 1}q", len(frames), *map(len, frames))
        offsets = _offsets([len(header), *map(len, frames)])
        if offsets[-1] <= PACKET:
            packet = bytearray(offsets[-1])
            for offset, part in zip(offsets, [header, *frames], strict=False):
                packet[offset : offset + len(part)] = part
            self._send_packet(packet, [])
            return
        fd = os.memfd_create("gpujobs")
        try:
            os.ftruncate(fd, offsets[-1])
            for offset, part in zip(offsets, [header, *frames], strict=False):
                write_all(fd, part, offset)
            self._send_packet(b"m", [fd])
        finally:
            os.close(fd)

    def recv_frames(self) -> list[memoryview]:
        """Receive one message's buffers, which are writable and the receiver's own."""
        try:
            packet, fds, flags, _ = socket.recv_fds(self._socket, PACKET, 1)
        except ConnectionResetError:
            # The other end died with messages unread. What it had sent before is still queued.
            return self.recv_frames()
        if flags & socket.MSG_CTRUNC:
            raise OSError("too many open files to receive a message; raise the limit with ulimit -n")
        if not packet:
            raise EOFError
        body = memoryview(_take(fds[0]) if fds else bytearray(packet))
        (count,) = struct.unpack_from("q", body)
        sizes = struct.unpack_from(f"{count}q", body, 8)
        offsets = _offsets([8 * (count + 1), *sizes])[1:]
        return [body[offset : offset + size] for offset, size in zip(offsets, sizes, strict=False)]

    def _send_packet(self, packet: bytes | bytearray, fds: list[int]) -> None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", fd)) for fd in fds]
        try:
            with self._sending:
                self._socket.sendmsg([packet], rights, socket.MSG_NOSIGNAL)
        except (BrokenPipeError, ConnectionResetError):
            raise EOFError from None


def _offsets(sizes: list[int]) -> list[int]:
    """Where each part starts, aligned for any dtype; and last, the total."""
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + size + -size % ALIGNMENT)
    return offsets


def _take(fd: int) -> mmap.mmap | bytearray:
    with open(fd, "rb") as file:
        size = os.fstat(fd).st_size
        if size >= MAP_FROM and len(_mappings) < MOST_MAPPINGS:
            memory = map_fd(fd, size, private=True)
            _mappings.add(memory)
            return memory
        content = bytearray(size)
        file.readinto(content)
        return content
