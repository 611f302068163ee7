"""multiprocessing and its relatives: start methods, pools and the ways in which a process asks who it is."""

from memsafe._tools.guard.objects import start_method
from memsafe._tools.guard.values import (
    NONE,
    UNKNOWN,
    Arguments,
    Const,
    External,
    Instance,
    Member,
    Value,
    last_name,
    makers_of,
)
from memsafe._tools.guard.world import World


def call_function(world: World, callee: Value, arguments: Arguments) -> Value | None:
    """None if the callee is not from multiprocessing or one of its contexts."""
    if isinstance(callee, Member) and isinstance(callee.owner, Instance) and "start_method" in callee.owner.cells:
        method = start_method(callee.owner)
    elif _is_from_multiprocessing(callee) or callee == External("tqdm.contrib.concurrent.process_map"):
        method = NONE
    else:
        return None
    match last_name(callee):
        case "set_start_method":
            world.write(world.settings, "start_method", arguments.get(0, "method"))
        case "get_start_method":
            return UNKNOWN if arguments.all() else world.settings["start_method"]
        case "get_context":
            return Instance(callee, {"start_method": arguments.get(0, "method", NONE)})
        case "current_process":
            name = "Process-1" if world.in_worker else "MainProcess"
            return Instance(callee, {"name": Const(name), "_inheriting": Const(world.in_worker)})
        case "parent_process":
            return NONE  # Even in a worker, until the script has been imported. So it is no guard.
        case "Process":
            return Instance(External("multiprocessing.Process"), {"context": method})
        case "Pool" | "Manager" | "process_map":
            world.start("worker processes", method)
        case "spawn" | "start_processes":
            world.start("worker processes", arguments.get(5, "start_method", Const("spawn")))
        case _:
            return None
    return UNKNOWN


def call_method(world: World, owner: Instance, name: str) -> None:
    makers = makers_of(owner)
    if name == "start" and any(_is_from_multiprocessing(each) and last_name(each) == "Process" for each in makers):
        world.start("a process", owner.cells.get("context", NONE))
    if name in ("submit", "map") and "ProcessPoolExecutor" in map(last_name, makers):
        world.start("worker processes", start_method(owner.cells.get("mp_context", NONE)))


def _is_from_multiprocessing(value: Value) -> bool:
    parts = value.name.split(".") if isinstance(value, External) else []
    return "multiprocessing" in parts[:2] and "dummy" not in parts  # `dummy` runs threads.
