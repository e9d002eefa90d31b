"""The ranks of one group. A collective opens with small messages, which show that all made the same call."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpujobs.comm import arrays, sum_order
from gpujobs.comm.mailbox import Mailbox, RankGone
from gpujobs.comm.nccl import NcclTransport
from gpujobs.comm.transport import UFUNCS, Transport
from gpujobs.devices import Device
from gpujobs.errors import CollectiveError

INLINE = 8 << 10
"""An array of up to this many bytes travels within the opening message."""


def on_separate_gpus(gpus: Sequence[str]) -> bool:
    """Whether NCCL can join these ranks: it refuses two on one GPU, and MIG instances."""
    whole = all(gpu and "MIG-" not in gpu for gpu in gpus)
    return len(gpus) > 1 and whole and len(set(gpus)) == len(gpus)


@dataclass
class World:
    """One rank's connection to all the others."""

    mailbox: Mailbox
    device: Device
    gpus: Sequence[str]
    """For each rank, what identifies its GPU; empty for a CPU."""
    host_transport: Callable[["Group"], Transport]
    _groups: dict[tuple[int, ...], "Group"] = field(default_factory=dict)

    def group(self, members: tuple[int, ...] | None = None) -> "Group":
        members = members or tuple(range(self.mailbox.size))
        if members not in self._groups:
            self._groups[members] = Group(self, members)
        return self._groups[members]

    def close(self) -> None:
        """For ranks that outlive the call: all must end NCCL together, and not at garbage collection."""
        for members in sorted(self._groups):
            group = self._groups.pop(members)
            for transport in filter(None, (group.nccl_transport, group.torch_transport)):
                transport.close()


class Group:
    """Ranks are counted within the group, except in `members` and in errors, which use the world's."""

    def __init__(self, world: World, members: tuple[int, ...]) -> None:
        self.world, self.members, self.device = world, members, world.device
        self.rank, self.size = members.index(world.mailbox.rank), len(members)
        self.has_nccl = on_separate_gpus([world.gpus[member] for member in members])
        self.nccl_transport: NcclTransport | None = None
        self.torch_transport: Any = None
        self._host: Transport | None = None
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        self._suffix = "" if members == tuple(range(world.mailbox.size)) else f" in group {list(members)}"

    def transport(self, on_gpu: bool) -> Transport:
        """The first use of each transport sets it up, and so all ranks must make it together."""
        if on_gpu:
            self.nccl_transport = self.nccl_transport or NcclTransport(
                self.rank, self.size, self.exchange, self.device
            )
            return self.nccl_transport
        self._host = self._host or self.world.host_transport(self)
        return self._host

    def tensor_transport(self) -> Transport:
        """Likewise, for PyTorch's tensors on separate GPUs. It needs no CuPy."""
        from gpujobs.comm.torch_nccl import TorchNcclTransport

        self.torch_transport = self.torch_transport or TorchNcclTransport(self.rank, self.size, self.exchange)
        return self.torch_transport

    def exchange(self, call: str, value: Any) -> list[Any]:
        """Every rank's small, plainly picklable value. It is also a barrier."""
        message = pickle.dumps((call + self._suffix, value))
        return self._all_to_all(call, dict.fromkeys(self._others, message), value)

    def deliver(self, call: str, outgoing: Mapping[int, Any]) -> dict[int, Any]:
        """Send a value to each of some ranks, and return copies of what was sent here, by sender."""
        encoded = {key: self._encode(value) for key, value in {id(v): v for v in outgoing.values()}.items()}
        headers = {rank: encoded[id(value)][0] for rank, value in outgoing.items()}
        large = {rank: raw for rank, value in outgoing.items() if (raw := encoded[id(value)][1]) is not None}
        received = {self.rank: large.pop(self.rank).copy()} if self.rank in large else {}
        # Every rank must take part in each transport that any rank uses, so all are told which those are.
        routes, name = {not isinstance(raw, np.ndarray) for raw in large.values()}, call + self._suffix
        messages = {rank: pickle.dumps((name, (routes, headers.get(rank)))) for rank in self._others}
        theirs = self._all_to_all(call, messages, (routes, headers.get(self.rank)))
        announced = {sender: header for sender, (_, header) in enumerate(theirs) if header}
        for on_gpu in sorted(set().union(*(used for used, _ in theirs))):
            transport = self.transport(on_gpu)
            incoming = {
                sender: transport.xp.empty(spec.nbytes, np.uint8)
                for sender, (spec, inline) in announced.items()
                if inline is None and sender != self.rank and self._by_nccl(spec) == on_gpu
            }
            sent = [(rank, raw) for rank, raw in large.items() if isinstance(raw, transport.xp.ndarray)]
            transport.swap(sent, list(incoming.items()))
            received |= incoming
        return {sender: self._decode(header, received.get(sender)) for sender, header in announced.items()}

    def allreduce(self, call: str, x: Any, spec: arrays.Spec, op: str) -> Any:
        small = spec.nbytes <= INLINE or self.size == 1
        inline = arrays.to_bytes(x, spec, on_gpu=False).tobytes() if small else None
        gathered = self.exchange(call, (spec.shape, spec.dtype, spec.on_gpu, inline))
        if all(shape == () for shape, *_ in gathered):  # one rank may have the int 0 and the others floats
            spec = spec.as_type(np.result_type(*(dtype for _, dtype, *_ in gathered)))
        elif any(theirs[:2] != (spec.shape, spec.dtype) for theirs in gathered):
            held = self._by_rank([f"{dtype} {shape}" for shape, dtype, *_ in gathered], "has")
            raise CollectiveError(f"{call} needs one shape and dtype on all ranks, but {held}")
        if small:
            terms = {(i, i + 1): np.frombuffer(theirs[3], theirs[1]) for i, theirs in enumerate(gathered)}
            total = sum_order.fold(terms, getattr(np, UFUNCS[op])).astype(spec.dtype)
        else:
            on_gpu = self.has_nccl and all(theirs[2] for theirs in gathered)
            flat = arrays.to_bytes(x, spec, on_gpu=on_gpu).view(spec.dtype)
            total = self.transport(on_gpu).allreduce(flat, op)
        return arrays.from_bytes(total.view(np.uint8), spec, self.device)

    def _all_to_all(self, call: str, messages: Mapping[int, bytes], own: Any) -> list[Any]:
        mailbox, call = self.world.mailbox, call + self._suffix
        try:
            for rank, message in messages.items():
                mailbox.post(self.members[rank], message)
            # Waits can form a cycle only among groups: any other call posts to every rank first.
            partial = self.size < mailbox.size
            gathered = [
                pickle.loads(mailbox.take(self.members[rank], probe=partial)) for rank in self._others
            ]
        except RankGone as error:
            raise RankGone(f"{error}, while rank {mailbox.rank} waits for it in {call}") from None
        gathered.insert(self.rank, (call, own))
        if any(theirs != call for theirs, _ in gathered):
            calls = self._by_rank([theirs for theirs, _ in gathered], "called")
            raise CollectiveError(f"all ranks must make the same call, but {calls}")
        return [value for _, value in gathered]

    def _by_rank(self, descriptions: list[str], verb: str) -> str:
        """Names the first rank with each description."""
        firsts = {text: self.members[descriptions.index(text)] for text in descriptions}
        return ", ".join(f"rank {member} {verb} {text}" for text, member in firsts.items())

    def _by_nccl(self, spec: arrays.Spec) -> bool:
        return self.has_nccl and spec.on_gpu

    def _encode(self, value: Any) -> tuple[tuple[arrays.Spec, bytes | None], Any]:
        """A header for the opening message, and the bytes that a transport must move, if any."""
        if (spec := arrays.describe(value)) is None:
            value, spec = arrays.pickled(value)
        if spec.nbytes <= INLINE:
            return (spec, arrays.to_bytes(value, spec, on_gpu=False).tobytes()), None
        return (spec, None), arrays.to_bytes(value, spec, on_gpu=self._by_nccl(spec))

    def _decode(self, header: tuple[arrays.Spec, Any], raw: Any) -> Any:
        spec, inline = header
        raw = np.frombuffer(inline, np.uint8).copy() if raw is None else raw
        return arrays.from_bytes(raw, spec, self.device)
