"""Prepares a checkpoint's lanes for their restore, and tells the user what that will cost or has left out."""

from typing import Any

from torch.utils.data import DataLoader

from memsafe._base import notices
from memsafe._checkpoint.checkpoint import Checkpoint
from memsafe._lanes import positions
from memsafe._lanes.state import LaneState
from memsafe._lanes.streams.rebuild import STARTED_AGAIN
from memsafe._runtime.reporter import Reporter

_TOPIC_LENGTH = 40  # Notices of one kind start with the same words, so a prefix identifies the kind.
_REPLAY_WARNING = (
    "resuming reads the first {} batches of this iterable dataset again and throws them away. To seek instead, give "
    "the dataset or its iterator `state_dict` and `load_state_dict`, and load each rank's own state."
)
_EPOCH_REPLAY_WARNING = (
    "resuming reads the last epoch of this iterable dataset again and throws it away, since reading changes the "
    "dataset. To seek instead, give it `state_dict` and `load_state_dict`, and load each rank's own state."
)
_UNCHECKED_WARNING = (
    "the rows of this iterable dataset cannot be checked against the loaded state, which is from another rank or from "
    "memsafe 0.2. If its order is not repeatable, rows are lost and others are repeated: seed its shuffles. If its own "
    '`state_dict` leaves out a shuffle buffer, pass stream_resume="replay".'
)


def report(state: LaneState, reporter: Reporter) -> None:
    """Warn the user of anything that went wrong while the lane's stream was restored."""
    if state.notice:
        reporter.warn_once(state.notice[:_TOPIC_LENGTH], state.notice)


def resumed(state: LaneState) -> LaneState:
    return state.without_notice(is_loaded=True)


def warn_of_lost_dataset_state(saved: Checkpoint, loader: DataLoader[Any]) -> None:
    states = [state.dataset_state for state in (saved.without_workers, *(lane.state for lane in saved.lanes))]
    if lost := next((each for each in states if each and not positions.may_load(loader.dataset, each)), None):
        why = lost.error or "loading it could write over the dataset's files or shared memory"
        notices.warn(
            f"the dataset's own `state_dict` is not restored: {why}. The indices are right, but whatever the dataset "
            "counts or draws by itself starts afresh. Have `state_dict` return only that, as plain values."
        )


def _seeks(loader: DataLoader[Any]) -> bool:
    return getattr(loader, "stream_resume", "auto") != "replay"


def warn_of_replay(states: list[LaneState], saved: Checkpoint, loader: DataLoader[Any], reporter: Reporter) -> None:
    streams = [state.stream for state in states if state.stream and state.stream.fetches]
    was_chosen, messages = not _seeks(loader), []
    if not was_chosen and not all(stream.can_seek or stream.lossy for stream in streams):
        messages.append(_REPLAY_WARNING.format(saved.batches))
    if any(stream.digest_history is None and (was_chosen or not stream.restore_points) for stream in streams):
        messages.append("Also, " * bool(messages) + _UNCHECKED_WARNING)
    if messages:
        reporter.warn_once("replay", " ".join(messages))


def warn_of_epoch_replay(states: list[LaneState], loader: DataLoader[Any]) -> None:
    if not all(state.for_next_epoch().can_seek for state in states) and _seeks(loader):
        notices.warn(_EPOCH_REPLAY_WARNING)


def warn_of_new_start(error: Exception, reporter: Reporter) -> None:
    """`error` is a `StartEpochAgain`. One from a worker has that worker's traceback before its own text."""
    reporter.warn_once("started again", STARTED_AGAIN.format(str(error).rpartition("StartEpochAgain: ")[2].strip()))
