"""Checks the connection to Ray, and works out how many actors the cluster has room for."""

import os
import re
from collections.abc import Mapping
from typing import Any

ActorOptions = Mapping[str, Any]
_RESOURCE_NAMES = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}
_LABEL_CONDITION = re.compile(r"(!?)(?:in\((.*)\)|(.*))")
_ROUNDING = 1e-6


def require_connection() -> None:
    """Raise unless this process is connected to a cluster. Most of Ray's own functions would start one."""
    try:
        import ray
    except ImportError as error:
        fix = 'Run `pip install "memsafe[ray]"`, or leave that option out.'
        raise ImportError(f'executor="ray" needs Ray, which cannot be imported: {error}. {fix}') from error
    # `ray job submit` sets this variable. It is the only way to connect a script that has not been edited.
    if not ray.is_initialized() and (address := os.environ.get("RAY_ADDRESS", "")) not in ("", "local"):
        ray.init(address)
    if not ray.is_initialized():
        raise RuntimeError(
            'executor="ray" needs a Ray cluster, and this process is not connected to one. Call `ray.init("auto")` '
            "before the loop, or set RAY_ADDRESS. memsafe never starts a cluster itself."
        )
    if ray.util.client.ray.is_connected():
        raise RuntimeError(
            'executor="ray" does not work through Ray Client (a ray:// address), which would relay every batch. Run '
            "the script on a node of the cluster, as `ray job submit` does."
        )


def connection() -> tuple[str, str] | None:
    """Return the ids of this process's node and job, or None if it is not connected."""
    import ray

    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def demand(options: ActorOptions) -> dict[str, float]:
    """Return the resources that one actor holds, by Ray's names for them."""
    amounts = {"CPU": 1} | {name: options[key] for key, name in _RESOURCE_NAMES.items() if key in options}
    return {name: amount for name, amount in {**amounts, **options.get("resources", {})}.items() if amount}


def capacity(options: ActorOptions, most: int) -> int:
    """Return how many actors, up to `most`, the nodes could hold if nothing else ran on them."""
    import ray

    selector = options.get("label_selector", {})
    nodes = (node for node in ray.nodes() if node["Alive"] and _matches(node["Labels"], selector))
    return min(most, sum(_fitting(node["Resources"], options, most) for node in nodes))


def free_capacity(options: ActorOptions, most: int) -> int:
    """Return how many more actors the cluster's free resources would hold. Ray's figures are a moment old."""
    import ray

    return _fitting(ray.available_resources(), options, most)


def object_store_bytes() -> int:
    """Return the size of this node's object store, through which every batch passes."""
    import ray

    node_id = ray.get_runtime_context().get_node_id()
    return int(
        sum(node["Resources"].get("object_store_memory", 0) for node in ray.nodes() if node["NodeID"] == node_id)
    )


def describe_demand(options: ActorOptions) -> str:
    labels = options.get("label_selector")
    return f"each needs {demand(options) or 'no resources'}" + (
        f" on a node with the labels {labels}" if labels else ""
    )


def too_few_resources(what: str, options: ActorOptions) -> RuntimeError:
    return RuntimeError(
        f"{what}: {describe_demand(options)}. Lower num_workers, add nodes, or ask for less, as in "
        'ray_actor_options={"num_cpus": 0.5}. `ray status` shows what the cluster has and what is in use.'
    )


def _fitting(resources: Mapping[str, float], options: ActorOptions, most: int) -> int:
    counts = (int(resources.get(name, 0) / amount + _ROUNDING) for name, amount in demand(options).items())
    return min([most, *counts])


def _matches(labels: Mapping[str, str], selector: Mapping[str, str]) -> bool:
    """Apply a label selector, whose conditions are `a`, `!a`, `in(a,b)` and `!in(a,b)`."""
    for label, condition in selector.items():
        parts = _LABEL_CONDITION.match(condition)
        assert parts
        values = [parts[3]] if parts[2] is None else [value.strip() for value in parts[2].split(",")]
        if (labels.get(label) in values) == bool(parts[1]):
            return False
    return True
