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
from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate
from typing import Any

import cloudpickle

from gpujobs.scheduler.pickling import dump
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
        self._sending = threading.RLock()  # a finalizer may log in the middle of a send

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
        return not readable([self.fileno()], seconds)

    def send(self, message: Any) -> None:
        """Send anything that cloudpickle takes. It waits only if many earlier messages lie unread."""
        data, buffers = dump(message, cloudpickle.Pickler)
        header = struct.pack(f"{len(buffers) + 2}q", len(buffers) + 1, len(data), *map(len, buffers))
        parts: list[bytes | memoryview] = [header, data, *buffers]
        *offsets, size = _offsets(map(len, parts))
        if size <= PACKET:
            packet = bytearray(size)
            for offset, part in zip(offsets, parts, strict=True):
                packet[offset : offset + len(part)] = part
            self._send_packet(packet, [])
            return
        with open(os.memfd_create("gpujobs"), "wb", buffering=0) as file:
            file.truncate(size)
            for offset, part in zip(offsets, parts, strict=True):
                write_all(file.fileno(), part, offset)
            self._send_packet(b"m", [file.fileno()])

    def recv(self) -> Any:
        """The next message, whose arrays are writable and the receiver's own."""
        packet, fds = self._recv_packet()
        body = memoryview(_read_memfd(fds[0]) if fds else bytearray(packet))
        (count,) = struct.unpack_from("q", body)
        sizes = struct.unpack_from(f"{count}q", body, 8)
        offsets = _offsets([8 * (count + 1), *sizes])[1:]
        data, *buffers = (body[offset : offset + size] for offset, size in zip(offsets, sizes, strict=False))
        return pickle.loads(data, buffers=buffers)

    def send_connection(self, end: socket.socket) -> None:
        """Pass one end of a `pair` to the other process, and close it here."""
        with end:
            self._send_packet(b"c", [end.fileno()])

    def recv_connection(self) -> "Channel":
        (fd,) = self._recv_packet()[1]
        os.set_inheritable(fd, False)
        return Channel(socket.socket(fileno=fd))

    def _recv_packet(self) -> tuple[bytes, list[int]]:
        try:
            packet, fds, flags, _ = socket.recv_fds(self._socket, PACKET, 1)
        except ConnectionResetError:
            # The other end died with messages unread. What it had sent before is still queued.
            return self._recv_packet()
        if flags & socket.MSG_CTRUNC:
            raise OSError("too many open files to receive a message; raise the limit with ulimit -n")
        if not packet:
            raise EOFError
        return packet, fds

    def _send_packet(self, packet: bytes | bytearray, fds: list[int]) -> None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", fd)) for fd in fds]
        try:
            with self._sending:
                self._socket.sendmsg([packet], rights, socket.MSG_NOSIGNAL)
        except (BrokenPipeError, ConnectionResetError):
            raise EOFError from None


def readable(fds: Iterable[int], timeout: float | None) -> set[int]:
    """The descriptors that are ready, after waiting up to `timeout` seconds for the first."""
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    return {fd for fd, _ in poller.poll(None if timeout is None else min(max(timeout, 0.0), 1e6) * 1000)}


def _offsets(sizes: Iterable[int]) -> list[int]:
    """Where each part starts, aligned for any dtype; and last, the total."""
    return list(accumulate([size + -size % ALIGNMENT for size in sizes], initial=0))


def _read_memfd(fd: int) -> mmap.mmap | bytearray:
    with open(fd, "rb") as file:
        size = os.fstat(fd).st_size
        if size >= MAP_FROM and len(_mappings) < MOST_MAPPINGS:
            memory = map_fd(fd, size, private=True)
            _mappings.add(memory)
            return memory
        content = bytearray(size)
        file.readinto(content)
        return content
