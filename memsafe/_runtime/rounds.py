"""What a pool does by the clock: review the plan, and look for workers that have died or are only waiting."""

import time

from memsafe._executors.processes import Crew
from memsafe._runtime.dispatch import Dispatcher
from memsafe._runtime.governor import Governor
from memsafe._runtime.intake import Intake
from memsafe._system.processes import is_waiting

REVIEW_SECONDS = 0.05
_TIGHT_REVIEW_SECONDS, _RAREST_REVIEW_SECONDS = 0.01, 0.5
_FASTEST_BYTES_PER_SECOND = 20e9
_ROLL_CALL_SECONDS = 0.5
_LOOK_SECONDS = 0.02


class Rounds:
    def __init__(self, crew: Crew, governor: Governor, dispatcher: Dispatcher, intake: Intake) -> None:
        self._crew, self._governor, self._dispatcher, self._intake = crew, governor, dispatcher, intake
        self.replied_at = self._reviewed_at = self._roll_called_at = self._looked_at = time.perf_counter()
        self._seen_waiting = False

    def note_reply(self, now: float) -> None:
        self.replied_at = self._looked_at = now
        self._seen_waiting = False

    def make(self, now: float) -> None:
        intake, decision = self._intake, self._governor.decision
        if now - self._roll_called_at > _ROLL_CALL_SECONDS:
            self._roll_called_at = now
            for worker in self._crew.find_dead():
                intake.handle(worker, None)
        # Looks grow rarer as a silence lasts.
        if now - self._looked_at > max(_LOOK_SECONDS, (now - self.replied_at) / 8):
            self._looked_at = now
            self._look_for_waiting(now)
        # Until the next review, nothing that fills memory at a plausible speed can use up the slack.
        pause_seconds = min(
            _RAREST_REVIEW_SECONDS, max(REVIEW_SECONDS, decision.slack_bytes / _FASTEST_BYTES_PER_SECOND)
        )
        if decision.frugal or decision.warning:
            pause_seconds = _TIGHT_REVIEW_SECONDS
        if intake.has_news or now - self._reviewed_at > pause_seconds:
            intake.has_news, self._reviewed_at = False, now
            self._dispatcher.review()

    def _look_for_waiting(self, now: float) -> None:
        running = [worker for worker in self._crew.workers if worker.orders]
        if not running or len(running) >= self._governor.processes or not self._dispatcher.schedule.unsent:
            return
        waiting = all(worker.ready and is_waiting(worker.pid) for worker in running)
        if waiting and self._seen_waiting:
            self._governor.note_waiting(running, now - self.replied_at)
            self._intake.has_news = True
        self._seen_waiting = waiting and not self._seen_waiting
