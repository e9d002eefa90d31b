"""One look at the machine's cards: who has claimed them, and what NVML finds on them."""

import os
import time
from collections.abc import Iterable, Sequence
from functools import cache

from gpujobs.devices.claims import Claim, kind_of, read_claims
from gpujobs.devices.gpus import IDLE_BYTES, GpuState, gpu_state, gpu_uuid
from gpujobs.devices.processes import is_ours, who
from gpujobs.devices.turns import Room, holds_by_card, takes_turns
from gpujobs.text import size

SETTLING = 3.0
"""For so many seconds after a reservation ends, what NVML shows may still be that job's."""

_last_held: dict[str, float] = {}


class Survey:
    """NVML is asked only about the cards that matter, and once."""

    def __init__(self, claims: Sequence[Claim] | None = None) -> None:
        self.claims = read_claims() if claims is None else claims
        self.holds = holds_by_card(self.claims)
        self.state = cache(gpu_state)
        mark_held(self.holds)

    def card(self, uuid: str) -> str:
        """How claims name a GPU here. Inside a job, its own card can be had again, by one call at a time."""
        inherited = os.environ.get("GPUJOBS_RESERVED")
        covers = (card.split()[0] == uuid for c in self.claims if c.name == inherited for card in c.cards)
        return f"{uuid} {inherited}" if any(covers) else uuid

    def cards_of(self, gpus: Iterable[str]) -> tuple[str, ...]:
        return tuple(self.card(gpu_uuid(gpu)) for gpu in gpus)

    def room(self, card: str) -> Room:
        holds = self.holds.get(card, [])
        if kind_of(card) != "gpu" or not all(hold.memory for hold in holds):
            return Room(not holds, 0)
        state = self.state(card)
        if holds:  # a share may have outgrown its promise
            return Room(False, (state.total or 0) - max(state.used or 0, sum(hold.memory for hold in holds)))
        idle = state.empty if _is_settling(card) else state.free
        return Room(idle, (state.total or 0) * idle)

    def will_be_free(self, card: str) -> bool:
        """Whether whoever has it takes turns. Others may keep it for weeks, or take it again at once."""
        if holds := self.holds.get(card):
            return all(takes_turns(hold, self.claims) for hold in holds)
        return _is_settling(card) or self.room(card).whole

    def occupants(self, card: str, *, commands: bool = True) -> str:
        """As "reserved by alice (python t.py)", or nothing if it is free."""
        if holds := self.holds.get(card):
            return f"reserved by {holders(holds, commands=commands)}"
        return "" if self.room(card).whole else usage(self.state(card), commands=commands)


def strangers_on(state: GpuState) -> tuple[int, ...]:
    return tuple(pid for pid in state.pids or () if not is_ours(pid))


def has_unlisted_user(state: GpuState) -> bool:
    """NVML lists no process of another container, but counts its memory."""
    return not (state.pids or state.has_caller) and (state.used or 0) > IDLE_BYTES


def mark_held(cards: Iterable[str]) -> None:
    _last_held.update(dict.fromkeys(cards, time.monotonic()))


def _is_settling(card: str) -> bool:
    return time.monotonic() - _last_held.get(card, -SETTLING) < SETTLING


def holders(claims: Iterable[Claim], *, commands: bool = True) -> str:
    return ", ".join(dict.fromkeys(who(claim.pid, claim.user, commands) for claim in claims))


def usage(state: GpuState, *, commands: bool = True) -> str:
    if state.pids:
        return f"in use by {', '.join(dict.fromkeys(who(pid, None, commands) for pid in state.pids))}"
    if state.used is None:
        return "not answering"
    return f"in use ({size(state.used)}, load {state.load or 0}%)"
