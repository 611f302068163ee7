"""Brings a loader state of an earlier format up to date."""

from typing import Any

_FIELDS_OF_VERSION_1 = (
    *("shape", "num_workers", "rank", "initial_seed", "members", "finished", "continues_pool", "base_seed"),
    *("datapipe_seed", "start", "first_pull", "first_index", "batches", "pulled", "exhausted", "pending", "next_lane"),
    *("lanes", "stream"),
)


def from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """Convert format 1 to format 2. Format 1 has no digests, so its streams are marked as impossible to check."""
    new = {name: state[name] for name in _FIELDS_OF_VERSION_1}
    shape, own_state = new["shape"], new.pop("stream")
    for name in ("start", "first_pull"):
        new[name] = new[name] and dict(zip(("random", "members"), new[name], strict=False))

    def stream(own_state: Any, batches: int, ended: bool, **randoms: Any) -> dict[str, Any] | None:
        if shape["num_workers"] is None:
            if own_state is not None:
                raise ValueError("`stream` does not belong to map-style data")
            return None
        position = {"trail": None, "batch_size": shape["batch_size"], "stateless": own_state is None}
        if own_state is not None:
            ended = ended or new["finished"] or own_state.get("between_epochs", False)
            position["own_state"] = {"value": {key: own_state[key] for key in own_state if key != "between_epochs"}}
        if ended or new["finished"]:
            batches = 0  # The state is then treated as the end of the previous epoch.
        return position | ({"fetches": batches, **randoms} if batches else {})

    new["lanes"] = [
        {
            "state": {
                "random": lane["random"],
                "stream": stream(
                    lane["stream"], lane["batches"], lane["ended"], random_at_start=lane["random_at_epoch_start"]
                ),
            },
            "batches": lane["batches"],
            "ended": lane["ended"],
        }
        for lane in new["lanes"]
    ]
    if new["num_workers"] == 0:
        first_pull = new["first_pull"] and new["first_pull"]["random"]
        new["without_workers"] = {"stream": stream(own_state, new["batches"], False, random_at_first_row=first_pull)}
    elif own_state is not None:
        raise ValueError("`stream` does not belong to a loader with workers")
    return new


def from_version_2(state: Any) -> Any:
    """Convert format 2 to format 3, marking its streams to be checked with the old digest, which calls row methods."""
    for lane in (*(each["state"] for each in state["lanes"]), state.get("without_workers", {})):
        _mark_old_digests(lane.get("stream"))
    return state


def _mark_old_digests(position: dict[str, Any] | None) -> None:
    if position:
        position["old_digests"] = position.get("fetches", 0)
        _mark_old_digests(position.get("previous"))
        _mark_old_digests(position.get("first_epoch"))
