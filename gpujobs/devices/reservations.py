"""Taking cards, and waiting for them.

Whoever wants a free card first posts its claim, and then looks for others. Of two who do so at once, at least
one sees the other and steps back, so no card is held twice and nobody can block the rest by stopping halfway.
"""

import gc
import os
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from gpujobs.devices import DeviceList, Placement, device_words, free_count, place
from gpujobs.devices.claims import Claim, PostedClaim, kind_of, read_claims
from gpujobs.devices.gpus import gpu_state, gpu_states, gpu_uuid, nvml, visible_gpus
from gpujobs.devices.survey import Survey, has_unlisted_user, holders, mark_held, strangers_on, usage
from gpujobs.devices.turns import Room, ahead_of, choose, holds_by_card, is_collecting
from gpujobs.errors import DeviceError
from gpujobs.text import counted, inflected, note

INTERVAL = 0.05
"""The least time between two looks at the cards, for one who waits."""
LOOKING_SHARE = 0.05
"""Looks are so far apart that they take at most this share of a core."""

_note_once = cache(note)
_kept: dict[str, tuple[Claim, threading.Thread]] = {}
"""By name, what this process holds until a call ends or a pool is closed, and the thread that took it."""
os.register_at_fork(after_in_child=_kept.clear)


class Waiter:
    """A place in the line for some cards. It is posted only once a first attempt has failed."""

    def __init__(self, wait: Claim) -> None:
        self.wait = replace(wait, since=time.time())
        self._posted: PostedClaim | None = None

    def attempt(self, survey: Survey, *, most: int | None = None) -> PostedClaim | None:
        """Take the cards if it is our turn, and up to `most` if more are to be had."""
        rooms = {card: survey.room(card) for card in self.wait.cards}
        counts = range(most or self.wait.count, self.wait.count - 1, -1)
        choices = (choose(replace(self.wait, count=count), survey.claims, rooms) for count in counts)
        if (cards := next(filter(None, choices), None)) and (hold := self._take(cards, survey)):
            self.close()
            return hold
        self._stay_in_line(survey, rooms)
        return None

    def _stay_in_line(self, survey: Survey, rooms: dict[str, Room]) -> None:
        wait, in_hand = self.wait, _kept_cards()
        coming = (card not in in_hand and survey.will_be_free(card) for card in wait.cards)
        if wait.count > 1 and sum(coming) < wait.count:
            self.close()  # it keeps no card idle while it depends on somebody who doesn't take turns
            return
        collects = wait.collects or is_collecting(wait, survey.claims, rooms)
        wait = replace(wait, holds_more=bool(in_hand), collects=collects)
        if not (self._posted and self._posted.claim == wait and self._posted.renew()):
            posted = PostedClaim(wait)  # before the old one goes, so that nobody slips through
            self.close()
            self._posted, self.wait = posted, posted.claim

    @property
    def is_in_line(self) -> bool:
        return self._posted is not None

    def close(self) -> None:
        if self._posted:
            self._posted.withdraw()
        self._posted = None

    def _take(self, cards: list[str], survey: Survey) -> PostedClaim | None:
        hold = PostedClaim(replace(self.wait, cards=tuple(cards), count=0, holds_more=False, collects=False))
        now = holds_by_card(claim for claim in read_claims() if claim.name != hold.claim.name)
        if all(each in survey.holds.get(card, ()) for card in cards for each in now.get(card, ())):
            return hold
        hold.withdraw()
        return None


def release(hold: PostedClaim) -> None:
    _kept.pop(hold.claim.name, None)
    mark_held(hold.claim.cards)
    hold.withdraw()


def expect_release(placements: Collection[Placement]) -> None:
    """Their pool is closing, so its cards will come free without anything more from the caller."""
    for placement in placements:
        _kept.pop(placement.claim, None)


def _keep(hold: PostedClaim) -> None:
    _kept[hold.claim.name] = hold.claim, threading.current_thread()


def _kept_cards(thread: threading.Thread | None = None) -> set[str]:
    return {card for claim, taker in _kept.copy().values() if thread in (None, taker) for card in claim.cards}


def pause_after(look_began: float) -> float:
    return max(INTERVAL, min(1.0, (time.monotonic() - look_began) / LOOKING_SHARE))


def obstacles(wait: Claim, labels: Sequence[object], survey: Survey, *, commands: bool = True) -> str:
    """Why it can't be served, as "0 1 reserved by ann; 2 in use by bo". `labels` are its cards' numbers."""
    groups: dict[str, list[str]] = {}
    ahead = [other for other in ahead_of(wait, survey.claims) if other.party != wait.party]
    for label, card in zip(labels, wait.cards, strict=True):
        first = [other for other in ahead if card in other.cards][:1]
        kept = f"kept for {holders(first, commands=commands)}" if first else ""
        is_own = {hold.party for hold in survey.holds.get(card, ())} == {wait.party} and not commands
        text = "taken by your jobs" if is_own else survey.occupants(card, commands=commands) or kept
        groups.setdefault(text, []).append(str(label))
    return "; ".join(f"{' '.join(dict.fromkeys(numbers))} {text}" for text, numbers in groups.items() if text)


@contextmanager
def reserved(device_list: DeviceList, **options: Any) -> Iterator[list[Placement]]:
    """The placements that `place` gives, with their GPUs reserved until the block ends."""
    words = words_to_reserve(device_list)
    count = free_count(words)
    with ExitStack() as stack:
        if count is not None and (gpus := visible_gpus()):
            size = options.get("gpus_per_job", 1)
            place(range(min(len(gpus), count or size, size)), **options)  # bad options needn't wait
            hold, numbers = wait_for_free(gpus, count or size, count or len(gpus))
            stack.callback(release, hold)
            _keep(hold)
            note(f"using the free {inflected(len(numbers), 'GPUs')} {' '.join(map(str, numbers))}")
            yield [replace(each, claim=hold.claim.name) for each in place(numbers, **options)]
        else:
            placements = place(words, **options)
            note_occupants(placements)
            yield stack.enter_context(held_as_named(placements))


def words_to_reserve(device_list: DeviceList) -> list[str] | None:
    """Where the caller's own open pools have every card, `free` means those that they leave idle."""
    words = device_words(device_list)
    if free_count(words) == 0 and (kept := _kept_cards(threading.current_thread())):
        states, survey = gpu_states(), Survey()
        if all(survey.card(state.uuid) in kept for state in states):
            return [str(state.index) for state in states if state.free] or words
    return words


def wait_for_free(gpus: list[str], least: int, most: int, party: str = "") -> tuple[PostedClaim, list[int]]:
    """A reservation of some of the visible `gpus`, and their numbers."""
    with nvml():
        cards, told = Survey().cards_of(gpus), False
        if len(set(cards)) < least:
            raise DeviceError(f"{least} free GPUs are needed, but only {len(set(cards))} can be seen")
        _refuse_waiting_for_caller(cards, least)
        with closing(Waiter(Claim(cards, least, party=party or str(os.getpid())))) as waiter:
            while True:
                began, survey = time.monotonic(), Survey()
                if hold := waiter.attempt(survey, most=most):
                    return hold, [cards.index(card) for card in hold.claim.cards]
                if not told and (told := bool(why := obstacles(waiter.wait, range(len(cards)), survey))):
                    note(f"waiting for {'a GPU' if least == 1 else counted(least, 'GPUs')}: {why}")
                time.sleep(pause_after(began))


def _refuse_waiting_for_caller(cards: Sequence[str], least: int) -> None:
    """As when a notebook's cell makes a pool for the second time, and the first is still open."""

    def own_cards() -> set[str]:
        states = {card: gpu_state(card) for card in cards if kind_of(card) == "gpu"}
        filled = {card for card, s in states.items() if s.has_caller and not s.pids and not s.empty}
        return filled | _kept_cards(threading.current_thread())

    if len(set(cards) - own_cards()) < least:
        gc.collect()  # a pool that nobody refers to any more closes
        if len(set(cards) - (own := own_cards())) < least:
            numbers = [str(number) for number, card in enumerate(cards) if card in own]
            raise DeviceError(
                f"waiting for {counted(least, 'free GPUs')} would never end, as this program itself has "
                f"{inflected(len(numbers), 'GPUs')} {' '.join(numbers)}; close its pool or free its memory "
                "there first, or name the GPUs by number"
            )


@contextmanager
def held_as_named(placements: list[Placement]) -> Iterator[list[Placement]]:
    """Keep those who wait for free cards off these, whoever else may be on them."""
    hold = None
    if gpus := _numbered_gpus(placements):
        try:
            cards = Survey().cards_of(gpus)
            # A step of a call that has waited for these cards names them too, as in `gpujobs train`.
            waited = {card for claim, _ in _kept.copy().values() if not claim.named for card in claim.cards}
            hold = PostedClaim(Claim(cards, named=not waited.issuperset(cards)))
            _keep(hold)
        except DeviceError as error:
            _note_once(f"the GPUs are not reserved, as we {error}")
    try:
        yield [replace(each, claim=hold.claim.name) for each in placements] if hold else placements
    finally:
        if hold:
            release(hold)


def note_occupants(placements: list[Placement]) -> None:
    """One note on those of the GPUs that somebody else has."""
    if not (gpus := _numbered_gpus(placements)):
        return
    try:
        survey = Survey()
    except DeviceError:
        survey = Survey([])
    with nvml():
        found = [(number, _others_on(survey.card(gpu_uuid(gpu)), survey)) for gpu, number in gpus.items()]
    if busy := [f"GPU {number} is {text}" for number, text in found if text]:
        _note_once(f"{'; '.join(busy)}; going on as told (--devices free would wait)")


def _others_on(card: str, survey: Survey) -> str:
    if kind_of(card) != "gpu":
        return ""
    if holds := survey.holds.get(card):
        others = [hold for hold in holds if hold.pid != os.getpid()]
        if others:
            return f"reserved by {holders(others)}"
    state = survey.state(card)
    if strangers := strangers_on(state):
        return usage(replace(state, pids=strangers))
    return usage(state) if not holds and has_unlisted_user(state) else ""


def _numbered_gpus(placements: list[Placement]) -> dict[str, str]:
    on_gpus = (each for each in placements if each.gpu)
    pairs = (zip(each.gpu.split(","), str(each.device.id).split(","), strict=True) for each in on_gpus)
    return {gpu: number for each in pairs for gpu, number in each}
