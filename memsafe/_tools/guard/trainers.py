"""Installed code that iterates over the loaders it is given, as `trainer.fit` does. It is known by its verbs."""

import re

from memsafe._tools.guard.objects import call, own_attribute, reachable, start_loader, start_loaders
from memsafe._tools.guard.values import (
    NONE,
    UNKNOWN,
    Arguments,
    Cells,
    Const,
    Container,
    External,
    Instance,
    Member,
    Value,
    last_name,
    makers_of,
    text_of,
)
from memsafe._tools.guard.world import World

_CONSUMER = re.compile(
    r"^(fit|train|eval|evaluate|validate|test|predict|infer|inference|run|tune|fine_tune|finetune|calibrate)(_|$)"
    r"|^(lr_find|range_test|scale_batch_size|update_bn|first)$"
)
_TRAINER = re.compile(r"trainer|runner|learner|solver|engine|experiment", re.IGNORECASE)
_FITTING_HOOKS = ("train_dataloader", "val_dataloader")
# The methods that a trainer calls for its loaders: Lightning's, then those of the Hugging Face Trainer.
_HOOKS = {
    "fit": _FITTING_HOOKS,
    "lr_find": _FITTING_HOOKS,
    "scale_batch_size": _FITTING_HOOKS,
    "validate": ("val_dataloader",),
    "test": ("test_dataloader",),
    "predict": ("predict_dataloader", "get_test_dataloader"),
    "train": ("get_train_dataloader",),
    "evaluate": ("get_eval_dataloader",),
}


def call_consumer(world: World, callee: Value, arguments: Arguments) -> Value | None:
    """None if the callee's name is not that of something that reads data."""
    verb = last_name(callee)
    if not _CONSUMER.search(verb):
        return None
    owner = callee.owner if isinstance(callee, Member) else UNKNOWN
    if verb in ("train", "eval") and _sets_a_models_mode(owner, arguments):
        return owner
    if verb == "train" and _is_from_ultralytics(owner):
        start_loader(world, Instance(callee, {"num_workers": arguments.get(None, "workers")}))
    _consume(world, verb, [owner, *arguments.all()])
    return UNKNOWN


def _sets_a_models_mode(owner: Value, arguments: Arguments) -> bool:
    """`model.train()` reads no data, even if the model came from a call that was given a loader."""
    is_trainer = any(_TRAINER.search(last_name(maker)) for maker in makers_of(owner))
    return not is_trainer and all(isinstance(each, Const) for each in arguments.positional) and not arguments.keywords


def _is_from_ultralytics(model: Value) -> bool:
    """Its models build loaders of their own, which have workers by default."""
    return any(isinstance(maker, External) and maker.name.startswith("ultralytics.") for maker in makers_of(model))


def _consume(world: World, verb: str, values: list[Value]) -> None:
    """What `trainer.fit` and the like do: iterate over the loaders that they are given or can ask for."""
    start_loaders(world, values)
    for each in reachable(values):
        if isinstance(each, Instance):
            if text_of(each.cells.get("strategy", NONE)).endswith("_spawn"):
                world.start("worker processes", Const("spawn"))
            _start_skorch_loaders(world, verb, each)
        hooks = [hook for name in _HOOKS.get(verb, ()) if (hook := own_attribute(world, each, name))]
        if hooks and (setup := own_attribute(world, each, "setup")):
            call(world, setup, Arguments([Const("fit" if _HOOKS[verb] is _FITTING_HOOKS else verb)]))
        start_loaders(world, [call(world, hook) for hook in hooks])


def _start_skorch_loaders(world: World, verb: str, net: Instance) -> None:
    """A skorch net builds its loaders from keywords such as `iterator_train__num_workers`."""
    stages = ["train"] if verb == "fit" else []
    if verb != "fit" or net.cells.get("train_split") != NONE:
        stages.append("valid")
    for stage in stages:
        settings: Cells = {
            key: net.cells.get(f"iterator_{stage}__{key}", NONE) for key in ("num_workers", "multiprocessing_context")
        }
        start_loader(world, Instance(net.maker, settings))


def saved_hyperparameters(world: World, arguments: Arguments) -> Instance:
    """Lightning saves the constructor's arguments, with those in `**kwargs` or in a namespace that it is given."""
    saved = Instance(UNKNOWN)
    for each in [*world.scope.cells.values(), *arguments.positional]:
        if isinstance(each, Container) or (isinstance(each, Instance) and each in arguments.positional):
            saved.cells.update(each.cells)
    saved.cells.update(world.scope.cells)
    return saved
