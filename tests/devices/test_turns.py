"""Turns without files or clocks: seeded runs of users who each always have a job waiting."""

import random
from dataclasses import replace

import pytest

from gpujobs.devices.claims import Claim
from gpujobs.devices.turns import Room, choose, holds_by_card, is_collecting, is_wanted, takes_turns

CARDS = tuple(f"GPU-{n}" for n in range(8))
MEMORY = 16


def wait(user, count=1, since=0.0, cards=CARDS, **fields):
    return Claim(cards, count, since=since, user=user, party=str(user), name=f"{user} {since}", **fields)


def hold(user, *numbers, **fields):
    return Claim(tuple(CARDS[n] for n in numbers), user=user, party=str(user), name=f"{numbers}", **fields)


def rooms(claims):
    holds = holds_by_card(claims)
    used = {card: sum(each.memory or MEMORY for each in holds.get(card, ())) for card in CARDS}
    return {card: Room(not used[card], MEMORY - used[card]) for card in CARDS}


def chosen(claim, *claims):
    return [CARDS.index(card) for card in choose(claim, claims, rooms(claims))]


def collects(claim, *claims):
    return is_collecting(claim, claims, rooms(claims))


@pytest.mark.parametrize("seed", range(40))
def test_no_card_is_overbooked_and_nobody_is_starved(seed):
    rng = random.Random(seed)

    def request(user, now):
        cards = tuple(rng.sample(CARDS, rng.choice([8, 8, 3, 1])))
        if rng.random() < 0.4:
            return wait(user, 1, now, cards, memory=rng.choice([2, 5, 16]))
        return wait(user, min(len(cards), rng.choice([1, 1, 1, 2, 8])), now, cards)

    waits, ends = {user: request(user, 0.0) for user in range(5)}, {}
    for now in map(float, range(1, 300)):
        ends = {claim: end for claim, end in ends.items() if end > now}
        for user in rng.sample(sorted(waits), len(waits)):
            claims = [*ends, *waits.values()]
            if cards := choose(waits[user], claims, rooms(claims)):
                assert len(cards) == waits[user].count and set(cards) <= set(waits[user].cards)
                ends[replace(waits[user], cards=tuple(cards), count=0)] = now + rng.randint(1, 5)
                waits[user] = request(user, now)
        assert min(room.memory for room in rooms(ends).values()) >= 0
        assert all(now - each.since <= 6 * (len(waits) + 1) for each in waits.values())


def test_whoever_holds_fewer_cards_comes_first():
    claims = hold(1, 0, 1, 2, 3, 4, 5, 6), wait(1, since=1.0), wait(2, since=2.0)
    assert chosen(claims[1], *claims) == [] and chosen(claims[2], *claims) == [7]


def test_an_earlier_wait_takes_only_what_it_needs_or_could_use():
    assert chosen(wait(2, since=1.0), wait(1, 3)) == [3]
    assert chosen(wait(2, since=1.0), wait(1, 4, cards=CARDS[:4]), hold(3, 0)) == [4]


def test_shares_pack_onto_the_fullest_card_that_fits():
    claims = hold(1, 2, memory=4), hold(1, 5, memory=10)
    assert [chosen(wait(2, memory=size), *claims) for size in (6, 7, 13)] == [[5], [2], [0]]


def test_a_card_is_not_counted_on_while_its_holder_waits_for_more():
    more = wait(1, holds_more=True, pid=1)
    assert takes_turns(hold(1, 0), [wait(1, pid=1)]) and not takes_turns(hold(1, 0), [more])
    assert takes_turns(hold(2, 1), [more])


def test_a_large_job_whose_user_holds_cards_keeps_those_that_it_has_collected():
    large, small = wait(1, 5), wait(2, since=1.0)
    assert not collects(large, hold(1, 0, 1, 2), hold(2, 3, 4), small)
    assert not collects(large, hold(1, 0, 1, 2), hold(2, 3, 4, 5, 6, 7), small)
    assert collects(large, hold(1, 0, 1, 2), hold(2, 3, 4, 5), small)
    claims = hold(1, 0, 1, 2), hold(2, 3, 4), replace(large, collects=True)
    assert chosen(small, *claims) == []


def test_a_job_that_waits_for_its_own_users_cards_does_not_shut_out_a_colleague():
    assert not collects(wait(1, 8), hold(1, 0))


def test_a_sweep_gives_way_to_one_who_has_less_and_when_idle_to_anybody():
    mine, theirs = hold(1, 0), [hold(2, 1), hold(2, 2), wait(2)]
    assert not is_wanted(mine, [mine, *theirs], 9.0, idle=False)
    assert is_wanted(mine, [mine, *theirs], 9.0, idle=True)
    assert is_wanted(mine, [mine, hold(1, 3, 4, 5), *theirs], 9.0, idle=False)
    assert not is_wanted(mine, [mine, wait(2, cards=CARDS[1:])], 9.0, idle=True)
