"""The ranks of one group. Each collective opens with notices, which show that all have made the same call."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gpujobs.comm import arrays, sum_order
from gpujobs.comm.mailbox import Mailbox, RankGone
from gpujobs.comm.nccl import NcclTransport
from gpujobs.comm.transport import UFUNCS, Transport
from gpujobs.devices import Device
from gpujobs.errors import CollectiveError

INLINE = 8 << 10
"""An array of up to this many bytes travels within its notice."""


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
    host_carrier: Callable[["Group"], Transport]
    _teams: dict[tuple[int, ...], "Group"] = field(default_factory=dict)

    def team(self, members: tuple[int, ...] | None = None) -> "Group":
        members = members or tuple(range(self.mailbox.size))
        if members not in self._teams:
            self._teams[members] = Group(self, members)
        return self._teams[members]

    def close(self) -> None:
        """For ranks that live on. NCCL must be ended by all together, not whenever each collects it."""
        for members in sorted(self._teams):
            if carrier := vars(self._teams[members]).pop("_nccl", None):
                carrier.close()


class Group:
    """Ranks are counted within the team, except in `members` and in messages, which use the world's."""

    def __init__(self, world: World, members: tuple[int, ...]) -> None:
        self.world, self.members, self.device = world, members, world.device
        self.rank, self.size = members.index(world.mailbox.rank), len(members)
        self.has_nccl = on_separate_gpus([world.gpus[member] for member in members])
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        self._suffix = "" if members == tuple(range(world.mailbox.size)) else f" in group {list(members)}"

    def carrier(self, on_gpu: bool) -> Transport:
        """The first use of each is itself a collective."""
        return self._nccl if on_gpu else self._host

    @cached_property
    def _host(self) -> Transport:
        return self.world.host_carrier(self)

    @cached_property
    def _nccl(self) -> Transport:
        return NcclTransport(self.rank, self.size, self.exchange, self.device)

    def exchange(self, call: str, value: Any) -> list[Any]:
        """Every rank's small, plainly picklable value. It is also a barrier."""
        notice = pickle.dumps((call + self._suffix, value))
        return self._meet(call, dict.fromkeys(self._others, notice), value)

    def deliver(self, call: str, outgoing: Mapping[int, Any]) -> dict[int, Any]:
        """Send a value to each of some ranks, and return copies of what was sent here, by sender."""
        wrapped = {key: self._wrap(value) for key, value in {id(v): v for v in outgoing.values()}.items()}
        parcels = {rank: wrapped[id(value)] for rank, value in outgoing.items()}
        cargo = [(rank, raw) for rank, (_, raw) in parcels.items() if raw is not None]
        routes = {not isinstance(raw, np.ndarray) for rank, raw in cargo if rank != self.rank}
        notes = [(routes, parcels[rank][0] if rank in parcels else None) for rank in range(self.size)]
        notices = {rank: pickle.dumps((call + self._suffix, notes[rank])) for rank in self._others}
        heard = self._meet(call, notices, notes[self.rank])
        labels = {sender: label for sender, (_, label) in enumerate(heard) if label}
        landed = {rank: raw.copy() for rank, raw in cargo if rank == self.rank}
        for on_gpu in sorted(set().union(*(used for used, _ in heard))):
            carrier = self.carrier(on_gpu)
            incoming = {
                sender: carrier.xp.empty(spec.nbytes, np.uint8)
                for sender, (spec, inline) in labels.items()
                if inline is None and sender != self.rank and self._by_nccl(spec) == on_gpu
            }
            sent = [(r, raw) for r, raw in cargo if r != self.rank and isinstance(raw, carrier.xp.ndarray)]
            carrier.swap(sent, list(incoming.items()))
            landed |= incoming
        return {sender: self._unwrap(label, landed.get(sender)) for sender, label in labels.items()}

    def allreduce(self, call: str, x: Any, spec: arrays.Spec, op: str) -> Any:
        small = spec.nbytes <= INLINE or self.size == 1
        inline = arrays.to_bytes(x, spec, on_gpu=False).tobytes() if small else None
        heard = self.exchange(call, (spec.shape, spec.dtype, spec.on_gpu, inline))
        if all(shape == () for shape, *_ in heard):  # a sum of nothing is 0, where others have a float
            spec = spec.as_type(np.result_type(*(dtype for _, dtype, *_ in heard)))
        elif any(theirs[:2] != (spec.shape, spec.dtype) for theirs in heard):
            held = self._by_rank([f"{dtype} {shape}" for shape, dtype, *_ in heard], "has")
            raise CollectiveError(f"{call} needs one shape and dtype on all ranks, but {held}")
        if small:
            terms = {(i, i + 1): np.frombuffer(theirs[3], theirs[1]) for i, theirs in enumerate(heard)}
            total = sum_order.fold(terms, getattr(np, UFUNCS[op])).astype(spec.dtype)
        else:
            on_gpu = self.has_nccl and all(theirs[2] for theirs in heard)
            flat = arrays.to_bytes(x, spec, on_gpu=on_gpu).view(spec.dtype)
            total = self.carrier(on_gpu).allreduce(flat, op)
        return arrays.from_bytes(total.view(np.uint8), spec, self.device)

    def _meet(self, call: str, notices: Mapping[int, bytes], own: Any) -> list[Any]:
        mailbox, call = self.world.mailbox, call + self._suffix
        try:
            for rank, notice in notices.items():
                mailbox.post(self.members[rank], notice)
            # Waits can form a circle only among groups: any other call posts to every rank first.
            partial = self.size < mailbox.size
            heard = [pickle.loads(mailbox.take(self.members[rank], probe=partial)) for rank in self._others]
        except RankGone as error:
            raise RankGone(f"{error}, while rank {mailbox.rank} waits for it in {call}") from None
        heard.insert(self.rank, (call, own))
        if any(theirs != call for theirs, _ in heard):
            calls = self._by_rank([theirs for theirs, _ in heard], "called")
            raise CollectiveError(f"all ranks must make the same call, but {calls}")
        return [value for _, value in heard]

    def _by_rank(self, descriptions: list[str], verb: str) -> str:
        """Names the first rank with each description."""
        firsts = {text: self.members[descriptions.index(text)] for text in descriptions}
        return ", ".join(f"rank {member} {verb} {text}" for text, member in firsts.items())

    def _by_nccl(self, spec: arrays.Spec) -> bool:
        return self.has_nccl and spec.on_gpu

    def _wrap(self, value: Any) -> tuple[tuple[arrays.Spec, bytes | None], Any]:
        """A label for the notice, and the bytes that a carrier must move, if any."""
        if (spec := arrays.describe(value)) is None:
            value, spec = arrays.pickled(value)
        if spec.nbytes <= INLINE:
            return (spec, arrays.to_bytes(value, spec, on_gpu=False).tobytes()), None
        return (spec, None), arrays.to_bytes(value, spec, on_gpu=self._by_nccl(spec))

    def _unwrap(self, label: tuple[arrays.Spec, Any], raw: Any) -> Any:
        spec, inline = label
        raw = np.frombuffer(inline, np.uint8).copy() if raw is None else raw
        return arrays.from_bytes(raw, spec, self.device)
