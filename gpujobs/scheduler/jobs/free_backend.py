"""A pool on `free` cards. It takes them as jobs wait, and between jobs leaves them to others."""

import secrets
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from gpujobs.devices import MOST_WORKERS, Placement, place, thread_share
from gpujobs.devices.claims import Claim, PostedClaim, kind_of
from gpujobs.devices.gpus import nvml
from gpujobs.devices.reservations import (
    INTERVAL,
    LOOKING_SHARE,
    Waiter,
    obstacles,
    pause_after,
    release,
    wait_for_free,
)
from gpujobs.devices.survey import Survey, has_unlisted_user, strangers_on
from gpujobs.devices.turns import is_wanted
from gpujobs.scheduler.jobs.local_backend import LocalBackend
from gpujobs.scheduler.jobs.messages import Event, Joined, Left, Ready, Remark
from gpujobs.scheduler.workers.process import stop
from gpujobs.text import note

TENURE = 5.0
"""A busy worker keeps its card for so many times as long as it took to start, whoever waits for it."""


@dataclass(eq=False)
class _Group:
    """The workers on one reservation."""

    hold: PostedClaim
    name: int | str
    ranks: set[int]
    began: float = field(default_factory=time.monotonic)
    last_active: float = field(default_factory=time.monotonic)
    keep_until: float | None = None
    next_check: float = 0.0
    has_worked: bool = False
    leaving: bool = False
    suspects: bool = False
    """It leaves because of something on the card that may be its own."""


class FreeBackend(LocalBackend):
    """It begins once it has a card for one job."""

    def __init__(
        self,
        gpus: list[str],
        most: int | None,
        *,
        threads: int | None,
        per_device: int,
        gpus_per_job: int,
        **options: Any,
    ) -> None:
        self._options: dict[str, Any] = {"per_device": per_device, "gpus_per_job": gpus_per_job}
        first = place(range(min(len(gpus), gpus_per_job)), threads=threads, **self._options)
        capacity = min(len(gpus) // gpus_per_job * per_device, most or MOST_WORKERS)
        # The same for every worker, however many there are just then.
        self._options["threads"] = first[0].threads if threads else thread_share(capacity)
        self._cards = Survey().cards_of(gpus)
        self._wait = Claim(self._cards, gpus_per_job, party=secrets.token_hex(8))
        self._ranks: dict[tuple[int | str, int], int] = {}
        self._groups: list[_Group] = []
        self._waiter: Waiter | None = None
        self._next_look, self._sees_own = 0.0, True
        self._has_said_why = False
        self._told: list[tuple[int, Event]] = []
        with ExitStack() as stack:
            stack.enter_context(nvml())
            stack.callback(self._release_all)
            hold, _ = wait_for_free(gpus, gpus_per_job, gpus_per_job, self._wait.party)
            super().__init__(self._place(hold, capacity), **options)
            self.capacity = capacity
            self.on_close.push(stack.pop_all())

    def admits(self, rank: int) -> bool:
        group = next(group for group in self._groups if rank in group.ranks)
        if not group.leaving and (began := time.monotonic()) >= group.next_check:
            survey = Survey()
            is_due = group.has_worked and began >= (group.keep_until or began)
            wanted = is_due and is_wanted(group.hold.claim, survey.claims, time.time(), idle=False)
            group.leaving = wanted or any(self._is_taken(c, group, survey) for c in group.hold.claim.cards)
            group.next_check = began + min(INTERVAL, (time.monotonic() - began) / LOOKING_SHARE / 4)
        group.has_worked = True
        return not group.leaving

    def poll(self, unserved: int = 0, longest: float | None = None) -> list[tuple[int, Event]]:
        if time.monotonic() >= self._next_look:
            self._look(unserved)
        self._leave()
        if not self._told:
            events = super().poll(longest=max(0.0, self._next_look - time.monotonic()))
            for rank, event in events:
                self._follow(rank, event)
            self._told += events
        told, self._told = self._told, []
        return told

    def dismiss(self, rank: int) -> None:
        """The worker can't start, or its jobs keep failing: with the last of them, the card is given up."""
        super().dismiss(rank)
        if group := self._forget(rank):
            left = tuple(card for card in self._wait.cards if card not in group.hold.claim.cards)
            self._wait = replace(self._wait, cards=left)
            self._stop_waiting()

    def _follow(self, rank: int, event: Event) -> None:
        for group in (group for group in self._groups if rank in group.ranks):
            group.last_active = now = time.monotonic()
            if isinstance(event, Ready) and group.keep_until is None:
                group.keep_until = now + TENURE * (now - group.began)
        if isinstance(event, Left) and not self._workers:
            self._look(1)  # before the dispatcher takes the last worker's failure for the pool's

    def _look(self, unserved: int) -> None:
        began, survey = time.monotonic(), Survey()
        for group in self._groups:
            workers = [self._workers[rank] for rank in group.ranks]
            if began - group.last_active > INTERVAL and all(each.ready and not each.busy for each in workers):
                group.leaving |= is_wanted(group.hold.claim, survey.claims, time.time(), idle=not unserved)
        while (
            unserved > 0 and len(self._workers) < self.capacity and len(self._wait.cards) >= self._wait.count
        ):
            self._waiter = self._waiter or Waiter(self._wait)
            if not (hold := self._waiter.attempt(survey)):
                if not (self._workers or self._has_said_why):
                    self._has_said_why = self._say_why(self._waiter.wait, survey)
                break
            for placement in self._place(hold, self.capacity - len(self._workers)):
                self._add(placement)
                self._told.append((placement.rank, Joined(placement)))
                unserved -= 1
            self._waiter, survey = None, Survey()
        else:
            self._stop_waiting()
        self._next_look = time.monotonic() + pause_after(began)

    def _say_why(self, wait: Claim, survey: Survey) -> bool:
        """Once, since a sweep that takes turns may be without a card again and again."""
        if why := obstacles(wait, [*map(self._cards.index, wait.cards)], survey):
            note(f"waiting for a GPU again: {why}")
        return bool(why)

    def _place(self, hold: PostedClaim, most: int) -> list[Placement]:
        """A card that is taken again has the same ranks as before, so that summaries name it once."""
        self._groups.append(group := _Group(hold, "", set()))
        placements = []
        for each in place(map(self._cards.index, hold.claim.cards), **self._options)[:most]:
            rank = self._ranks.setdefault((each.device.id, each.rank), len(self._ranks))
            placements.append(replace(each, rank=rank, claim=hold.claim.name))
            group.name = each.device.id
            group.ranks.add(rank)
        return placements

    def _is_taken(self, card: str, group: _Group, survey: Survey) -> bool:
        if kind_of(card) != "gpu":
            return False
        state = survey.state(card)
        strangers = strangers_on(state)
        named = any(hold.name != group.hold.claim.name for hold in survey.holds.get(card, ()))
        if self._sees_own:
            group.suspects = not named and (bool(strangers) or has_unlisted_user(state))
            return named or group.suspects
        return named or len(strangers) > len(group.ranks)

    def _leave(self) -> None:
        for group in [group for group in self._groups if group.leaving]:
            for rank in [rank for rank in group.ranks if not self._workers[rank].busy]:
                stop(filter(None, [self._workers[rank].process]))
                super().dismiss(rank)
                self._forget(rank)
                self._told.append((rank, Left()))
            if not group.ranks and group.suspects:
                self._learn(group)

    def _learn(self, group: _Group) -> None:
        """In a container NVML doesn't give our own numbers, which shows when the stranger leaves with us."""
        survey = Survey()
        if busy := [card for card in group.hold.claim.cards if not survey.state(card).empty]:
            why = survey.occupants(busy[0])
            self._told.insert(0, (self._told[-1][0], Remark(f"leaving GPU {group.name}, which is now {why}")))
        else:
            self._sees_own = False

    def _forget(self, rank: int) -> _Group | None:
        """Return its group if that has now ended."""
        for group in self._groups:
            group.ranks.discard(rank)
            if not group.ranks:
                self._groups.remove(group)
                release(group.hold)
                return group
        return None

    def _stop_waiting(self) -> None:
        if self._waiter:
            self._waiter.close()
        self._waiter = None

    def _release_all(self) -> None:
        self._stop_waiting()
        while self._groups:
            release(self._groups.pop().hold)
