import random

import pytest

from memsafe._core.ledger import Account, Ledger
from memsafe._system import Limit, ProcessUsage


def account(ledger, held=0, planned=0, wanted=0, owner=None):
    new = Account(owner or object())
    new.held, new.planned, new.wanted = (ProcessUsage(size, size) for size in (held, planned, wanted))
    ledger.accounts.append(new)
    return new


def ram(headroom_bytes):
    return Limit("ram", 10_000, headroom_bytes)


def test_a_loader_gets_four_fifths_of_what_the_rest_of_the_machine_leaves():
    ledger = Ledger()
    assert ledger.allowance_bytes(account(ledger, held=400), ram(600), 1) == 800


def test_what_another_loader_plans_to_hold_is_not_offered_again():
    ledger = Ledger()
    account(ledger, held=100, planned=300, wanted=300)
    assert ledger.allowance_bytes(account(ledger), ram(900), 1) == 500


def test_a_loader_makes_way_for_a_starved_one_up_to_an_equal_share():
    ledger = Ledger()
    first = account(ledger, held=700, planned=800, wanted=5000)
    account(ledger, wanted=5000)
    assert ledger.allowance_bytes(first, ram(300), 1) == 400


def test_a_budget_is_shared_only_by_iterators_of_one_loader():
    ledger, owner = Ledger(), object()
    account(ledger, held=900)
    account(ledger, held=300, owner=owner)
    assert ledger.budget_bytes(account(ledger, owner=owner), 1000) == 700


@pytest.mark.parametrize("seed", range(20))
def test_ranks_that_take_all_they_are_offered_stay_within_the_share_together(seed):
    rng = random.Random(seed)
    ledgers = [Ledger() for _ in range(rng.randint(2, 8))]
    accounts = [account(ledger) for ledger in ledgers]
    for ledger, each in zip(ledgers, accounts, strict=True):  # As a loader's constructor does.
        ledger.allowance_bytes(each, ram(10_000), len(ledgers))
    for _ in range(30):
        limit = ram(10_000 - sum(each.held.private_bytes for each in accounts))
        for rank in rng.sample(range(len(ledgers)), rng.randint(1, len(ledgers))):
            size = ledgers[rank].allowance_bytes(accounts[rank], limit, len(ledgers))
            accounts[rank].held = ProcessUsage(size, size)
        assert sum(each.held.private_bytes for each in accounts) <= 8000
    assert sum(each.held.private_bytes for each in accounts) > 7000
