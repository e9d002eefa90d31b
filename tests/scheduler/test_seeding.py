"""A continued run draws what its first attempt would have, so the seed for each key must never change."""

import random

import numpy as np

from gpujobs import task_parallel
from gpujobs.scheduler import seeding


def draws():
    return random.getrandbits(16), int(np.random.randint(1 << 16))


def test_each_key_gives_the_draws_of_the_first_release():
    with seeding.generators_restored():
        assert (seeding.seed_host(3, "loader", 1, 2), draws()) == (2442224636411696330, (26513, 15502))
    assert seeding.with_seeded_globals(draws, 3, 1, 2) == (55137, 51246)
    assert task_parallel(lambda _: draws(), [0], ["cpu"], seed=3) == [(17063, 33350)]
