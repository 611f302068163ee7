"""Lets the pools of this process see each other's reserved memory, and ask each other to free some.

Each pool has one account. No pool calls another: it sets a flag in the other's account and wakes its thread.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from memsafe._core import shares
from memsafe._core.events import Limits
from memsafe._core.shares import Reservation
from memsafe._system import forks
from memsafe._system.limits import Limit


@dataclass(eq=False)
class Account:
    reservation: Reservation = field(default_factory=Reservation)
    wake: Callable[[], None] = lambda: None
    """Makes the pool's background thread run now."""
    asked_for_memory: bool | None = None
    """Set by a pool that needs memory (True) or descriptors (False). This pool clears it once it has answered."""


class MemoryAccounts:
    def __init__(
        self, read_limits: Callable[[], tuple[Limit, ...]], free_descriptors: Callable[[], int | None]
    ) -> None:
        self._read_limits, self._free_descriptors = read_limits, free_descriptors
        self._accounts: list[Account] = []
        self._most_free_bytes: dict[str, int] = {}
        self._descriptors = sys.maxsize

    def open(self) -> Account:
        forks.abandon_in_children(self)
        if (free := self._free_descriptors()) is not None:
            ours = sum(account.reservation.descriptors for account in self._accounts[:])
            self._descriptors = int(shares.SHARE_OF_HEADROOM * (free + ours))
        self._accounts.append(account := Account())
        return account

    def close(self, account: Account) -> None:
        if account in self._accounts:
            self._accounts.remove(account)

    def abandon(self) -> None:
        self._accounts = []

    def read(self, own: Account | None) -> Limits:
        limits, accounts = self._read_limits(), self._accounts[:]
        reservations = [account.reservation for account in accounts]
        for limit in limits:
            free_bytes = limit.headroom_bytes + shares.held_bytes(reservations, limit)
            self._most_free_bytes[limit.name] = max(free_bytes, self._most_free_bytes.get(limit.name, 0))
        others = [account for account in accounts if account is not own]
        return Limits(
            limits=limits,
            others=tuple(account.reservation for account in others),
            most_free_bytes=dict(self._most_free_bytes),
            descriptors=self._descriptors if own else sys.maxsize,
            others_are_releasing=any(account.asked_for_memory is not None for account in others),
        )

    def ask_others_to_release(self, own: Account, needs_memory: bool) -> None:
        for account in self._accounts[:]:
            if account is not own and account.reservation.can_release:
                account.asked_for_memory = bool(account.asked_for_memory or needs_memory)
                account.wake()
