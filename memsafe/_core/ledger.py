"""Shares the headroom among the loaders of a process, and among the ranks of a node."""

import weakref
from collections.abc import Callable

from memsafe._core.estimate import NOTHING, counted
from memsafe._system import Limit

SHARE_OF_HEADROOM = 0.8


class Account:
    """One pool of workers, as the others see it."""

    def __init__(self, owner: object, give_way: Callable[[], None] | None = None) -> None:
        self.owner = owner
        self.give_way = give_way and weakref.WeakMethod(give_way)
        self.held = NOTHING
        self.mapped_bytes = 0
        """The part of that which the caller's own process has mapped."""
        self.planned = NOTHING
        """What it may come to hold under its present plan. Nothing while it is idle."""
        self.wanted = NOTHING
        """What it would hold with no limit. Nothing while it is idle."""

    def claim_bytes(self, commit: bool, fair_share_bytes: float) -> float:
        wanted_bytes = min(counted(self.wanted, commit), fair_share_bytes)
        return max(counted(self.held, commit), counted(self.planned, commit), wanted_bytes)


class Ledger:
    def __init__(self) -> None:
        self.accounts: list[Account] = []
        self._most_free_bytes: dict[str, int] = {}

    def allowance_bytes(self, account: Account, limit: Limit, ranks: int, unseen_bytes: int = 0) -> int:
        """What `account` may hold in all under a limit, if it holds `unseen_bytes` more than it has reported."""
        if limit.per_process:
            return int(SHARE_OF_HEADROOM * (limit.headroom_bytes + account.mapped_bytes))
        others = [other for other in self.accounts[:] if other is not account]
        held_bytes = unseen_bytes + sum(counted(each.held, limit.counts_commit) for each in (account, *others))
        total_bytes = limit.headroom_bytes / ranks + held_bytes
        if ranks > 1:
            # A rank that starts first must leave the others their part of what was ever free.
            free_bytes = limit.headroom_bytes + held_bytes - unseen_bytes
            most_bytes = self._most_free_bytes[limit.name] = max(free_bytes, self._most_free_bytes.get(limit.name, 0))
            total_bytes = min(total_bytes, most_bytes / ranks)
        return _remainder(SHARE_OF_HEADROOM * total_bytes, others, limit.counts_commit)

    def budget_bytes(self, account: Account, budget_bytes: int) -> int:
        """What is left of a loader's budget after its other live iterators."""
        others = [other for other in self.accounts[:] if other is not account and other.owner is account.owner]
        return _remainder(budget_bytes, others, False)

    def is_overdrawn(self, limit: Limit, ranks: int) -> bool:
        """Whether the loaders together already hold more than their share."""
        held_bytes = sum(counted(account.held, limit.counts_commit) for account in self.accounts[:])
        return held_bytes > SHARE_OF_HEADROOM * (limit.headroom_bytes / ranks + held_bytes)

    def make_room(self, account: Account) -> None:
        """Ask every other pool to let go of what it is not using."""
        for other in self.accounts[:]:
            if other is not account and other.give_way and (give_way := other.give_way()):
                give_way()


def _remainder(total_bytes: float, others: list[Account], commit: bool) -> int:
    fair_share_bytes = total_bytes / (1 + sum(other.wanted != NOTHING for other in others))
    return max(0, int(total_bytes - sum(other.claim_bytes(commit, fair_share_bytes) for other in others)))


ledger = Ledger()
