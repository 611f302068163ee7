import random

import pytest

from memsafe._core.shares import Reservation, allowance_bytes, budget_left_bytes, descriptors_left
from memsafe._system import Limit, ProcessUsage


def reservation(held=0, planned=0, wanted=0, owner=0):
    return Reservation(owner, *(ProcessUsage(size, size) for size in (held, planned, wanted)))


def ram(headroom_bytes):
    return Limit("ram", 10_000, headroom_bytes)


def test_a_loader_gets_four_fifths_of_what_the_rest_of_the_machine_leaves():
    assert allowance_bytes(reservation(held=400), [], ram(600), 1) == 800


def test_what_another_loader_plans_to_hold_is_not_offered_again():
    assert allowance_bytes(reservation(), [reservation(held=100, planned=300, wanted=300)], ram(900), 1) == 500


def test_a_loader_makes_way_for_a_starved_one_up_to_an_equal_share():
    assert (
        allowance_bytes(reservation(held=700, planned=800, wanted=5000), [reservation(wanted=5000)], ram(300), 1) == 400
    )


def test_a_budget_is_shared_only_by_iterators_of_one_loader():
    assert budget_left_bytes(reservation(owner=1), [reservation(held=900), reservation(held=300, owner=1)], 1000) == 700


def test_descriptors_are_shared_like_memory():
    assert (
        descriptors_left([Reservation(descriptors=10, wanted_descriptors=500), Reservation(descriptors=30)], 400) == 170
    )


@pytest.mark.parametrize("seed", range(20))
def test_ranks_that_take_all_they_are_offered_stay_within_the_share_together(seed):
    rng = random.Random(seed)
    held = [0] * rng.randint(2, 8)
    for _ in range(30):
        limit = ram(10_000 - sum(held))
        for rank in rng.sample(range(len(held)), rng.randint(1, len(held))):
            held[rank] = allowance_bytes(reservation(held=held[rank]), [], limit, len(held), most_free_bytes=10_000)
        assert sum(held) <= 8000
    assert sum(held) > 7000
