"""Whose turn it is, and which cards they get. Every process works that out alike. No file or clock is here.

Those who hold the fewest cards come first, and of those whoever has waited longest. One who can't be served
yet keeps later ones off all the cards that it could use, so a job for many cards collects them without
holding any. Once it has begun to, it counts as holding none: or else one whose small jobs have just ended for
its sake would come first again, every time.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpujobs.devices.claims import Claim, kind_of


class Room(NamedTuple):
    """What a card has to give."""

    whole: bool
    memory: int


def holds_by_card(claims: Iterable[Claim]) -> dict[str, list[Claim]]:
    holds: dict[str, list[Claim]] = {}
    for claim in claims:
        for card in () if claim.count else claim.cards:
            holds.setdefault(card, []).append(claim)
    return holds


def ahead_of(wait: Claim, claims: Sequence[Claim]) -> list[Claim]:
    """The other waits whose turn comes first, in order."""
    place = _place_in_line(claims)
    others = (claim for claim in claims if claim.count and claim.name != wait.name)
    return sorted((other for other in others if place(other) < place(wait)), key=place)


def choose(wait: Claim, claims: Sequence[Claim], rooms: Mapping[str, Room]) -> list[str]:
    """The cards that it may take now: all that it needs, or none."""
    left = dict(rooms)
    for other in ahead_of(wait, claims):
        picked = _pick(other, left)
        for card in picked or other.cards:
            if picked and other.memory:
                left[card] = Room(False, left[card].memory - other.memory)
            else:
                left.pop(card, None)
    return _pick(wait, left)


def is_collecting(wait: Claim, claims: Sequence[Claim], rooms: Mapping[str, Room]) -> bool:
    """Whether a card stands idle for it, and it needs none of those that its own user holds."""
    cards = set(wait.cards)
    own = {card for claim in claims if not claim.count and claim.user == wait.user for card in claim.cards}
    is_first = all(cards.isdisjoint(other.cards) for other in ahead_of(wait, claims))
    return is_first and any(rooms[card].whole for card in cards) and 1 < wait.count <= len(cards - own)


def takes_turns(hold: Claim, claims: Sequence[Claim]) -> bool:
    """Not if its cards were named, nor while their holder waits for more: that may be for those kept idle."""
    waiting = {(claim.user, str(claim.pid)) for claim in claims if claim.holds_more}
    return not hold.named and (hold.user, hold.party) not in waiting


def is_wanted(hold: Claim, claims: Sequence[Claim], now: float, *, idle: bool) -> bool:
    """Whether another would come before its holder, if that gave its cards back and asked for them again."""
    rest = [claim for claim in claims if claim.name != hold.name]
    waits = [c for c in rest if c.count] if idle else ahead_of(replace(hold, count=1, since=now), rest)
    return any(wait.party != hold.party and not set(hold.cards).isdisjoint(wait.cards) for wait in waits)


def _place_in_line(claims: Sequence[Claim]) -> Callable[[Claim], tuple[object, ...]]:
    held: Counter[object] = Counter()
    for card, holds in holds_by_card(claims).items():
        held.update({(kind_of(card), hold.user, party) for hold in holds for party in (None, hold.party)})

    def place(wait: Claim) -> tuple[object, ...]:
        counts = [held[kind_of(wait.cards[0]), wait.user, party] for party in (None, wait.party)]
        return [0, 0] if wait.collects else counts, wait.since, wait.name

    return place


def _pick(wait: Claim, rooms: Mapping[str, Room]) -> list[str]:
    cards = [card for card in dict.fromkeys(wait.cards) if card in rooms]
    if wait.memory:  # the tightest fit, which leaves whole cards for those who need them
        fitting = sorted((c for c in cards if rooms[c].memory >= wait.memory), key=rooms.__getitem__)
    else:
        fitting = [card for card in cards if rooms[card].whole]
    return fitting[: wait.count] if len(fitting) >= wait.count else []
