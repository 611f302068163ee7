"""Calls into code that is not read: loaders and their wrappers, which are known by their names."""

import re

from memsafe._tools.guard import command_line, processes, standard, trainers
from memsafe._tools.guard.objects import call, contents, own_attribute, start_loader
from memsafe._tools.guard.values import (
    NONE,
    UNKNOWN,
    Arguments,
    Class,
    Const,
    Container,
    External,
    Function,
    Instance,
    Lazy,
    Member,
    Value,
    last_name,
    makers_of,
    sequence,
    text_of,
)
from memsafe._tools.guard.world import World

# Classes that take `num_workers` and default to none. Other names count only if the call passes it.
_LOADER_CLASS = re.compile(r"DataLoader$|^WebLoader$")
_LOADER_MAKER = re.compile(r"loader|datamodule$|^Lightning\w*Data", re.IGNORECASE)
_PROGRESS_BARS = {"tqdm", "tqdm_notebook", "track", "progress_bar", "progressbar", "alive_it"}
_PASS_THROUGH = {"prepare", "prepare_data_loader", "setup_dataloaders"}
_WEBDATASET_STAGES = {"unbatched", "batched", "shuffle", "with_epoch", "with_length", "repeat", "slice", "map"}
_RUNNERS = {"run", "Fire", "optimize", "timeit", "launch", "runcall", "agent"}


def call_library(world: World, callee: Value, arguments: Arguments) -> Value:
    if isinstance(callee, External):
        known = standard.call_function(world, callee.name, arguments)
    else:
        known = _call_method(world, callee.owner, callee.name, arguments) if isinstance(callee, Member) else None
    return (
        known
        or processes.call_function(world, callee, arguments)
        or command_line.call_function(world, callee, arguments)
        or _call_by_name(world, callee, arguments)
    )


def _call_method(world: World, owner: Value, name: str, arguments: Arguments) -> Value | None:
    if isinstance(owner, Const):
        return standard.call_text_method(owner, name, arguments)
    if isinstance(owner, Container):
        return standard.call_container_method(world, owner, name, arguments)
    if name == "__next__":
        return standard.call_function(world, "next", Arguments([owner]))
    if not isinstance(owner, Instance):
        return None
    if name == "__init__" and isinstance(owner.maker, Class):
        bases = [base for base in owner.maker.ancestors if isinstance(base, External)]
        _initialise(world, owner, next(filter(_is_loader_class, bases), bases[0] if bases else UNKNOWN), arguments)
        return NONE
    if name in ("__iter__", "_get_iterator") and owner.is_loader:
        start_loader(world, owner)
        return UNKNOWN
    if name == "save_hyperparameters":
        world.write(owner.cells, "hparams", trainers.saved_hyperparameters(world, arguments))
        return NONE
    if name == "get" and (found := owner.cells.get(text_of(arguments.get(0)))):  # A configuration, used as a dict.
        return found
    if name in ("model_dump", "dict", "_asdict") and isinstance(owner.maker, Class) and not arguments.all():
        return standard.call_function(world, "dataclasses.asdict", Arguments([owner]))
    if name == "start" and "Thread" in map(last_name, makers_of(owner)):
        if run := own_attribute(world, owner, "run"):
            return call(world, run)
        given = contents(world, owner.cells.get("args", sequence([])))
        return call(world, owner.cells.get("target", UNKNOWN), Arguments(given.elements()))
    if name == "submit" and last_name(owner.maker) == "ThreadPoolExecutor":
        call(world, arguments.get(0), arguments.without_first())
        return UNKNOWN
    processes.call_method(world, owner, name)
    if name.endswith("dataloader") or name in _WEBDATASET_STAGES:
        return Instance(Member(owner, name), held=[owner])
    return command_line.call_parser_method(world, owner, name, arguments)


def _call_by_name(world: World, callee: Value, arguments: Arguments) -> Value:
    name, first = last_name(callee), arguments.get(0, "iterable")
    if isinstance(callee, External) and name in ("__init__", "__iter__"):  # As in `DataLoader.__init__(self, ...)`.
        return _call_method(world, first, name, arguments.without_first()) or UNKNOWN
    if name in _PROGRESS_BARS:
        return Lazy(lambda: contents(world, first))
    if name in _PASS_THROUGH or callee == External("memsafe.wrap"):
        return first if len(arguments.positional) == 1 else sequence(arguments.positional)
    if name == "ArgumentParser":
        return command_line.new_parser(callee, arguments)
    if name in _RUNNERS and (functions := [each for each in arguments.all() if isinstance(each, Function)]):
        return call(world, functions[0])
    if trained := trainers.call_consumer(world, callee, arguments):
        return trained
    result = Instance(callee)
    _initialise(world, result, callee, arguments)
    return result


def _is_loader_class(maker: Value) -> bool:
    return bool(_LOADER_CLASS.search(last_name(maker)))


def _initialise(world: World, instance: Instance, maker: Value, arguments: Arguments) -> None:
    """Keywords become attributes, as they do in namespaces, dataclasses, configurations and loaders."""
    keywords = dict(arguments.keywords)
    name = last_name(maker)
    takes_mapping = isinstance(instance.maker, External) or name.lower().endswith("dict")
    if takes_mapping and isinstance(mapping := arguments.get(0), Container):
        # As `EasyDict({...})`, `OmegaConf.create({...})` and a subclass of dict do.
        keywords |= {key: value for key, value in mapping.cells.items() if isinstance(key, str)}
    if _is_loader_class(maker) or ("num_workers" in keywords and name.endswith("Loader")):
        instance.is_loader = True
        keywords |= _loader_settings(maker, arguments)
    elif "dataloader_num_workers" in keywords:  # The Hugging Face Trainer's arguments.
        instance.held.append(Instance(maker, {"num_workers": keywords["dataloader_num_workers"]}, is_loader=True))
    elif "num_workers" in keywords and _LOADER_MAKER.search(name):
        instance.held.append(Instance(maker, dict(_loader_settings(maker, arguments).items()), is_loader=True))
    if maker is not UNKNOWN or not isinstance(instance.maker, Class):
        instance.held += arguments.all()
    for keyword, value in keywords.items():
        world.write(instance.cells, keyword, value)


def _loader_settings(maker: Value, arguments: Arguments) -> dict[str, Value]:
    is_monai = isinstance(maker, External) and maker.name.startswith("monai.")
    position = None if not _is_loader_class(maker) else 1 if is_monai else 5
    workers = arguments.get(position, "num_workers", UNKNOWN if arguments.is_open else Const(0))
    uses_threads = arguments.get(None, "use_thread_workers") == Const(True)
    return {
        "dataset": arguments.get(0, "dataset"),
        "num_workers": Const(0) if uses_threads else workers,
        "multiprocessing_context": arguments.get(11, "multiprocessing_context", NONE),
    }
