"""Command-line libraries. A parser of argparse or optparse is an instance whose cells are its defaults.

click and typer pass the defaults to a function, and their groups hold the commands that were added to them.
absl keeps its defaults in one global object, and tyro and Hugging Face take them from a dataclass.
"""

from collections.abc import Callable, Sequence
from functools import partial

from memsafe._tools.guard.folding import fold, truth
from memsafe._tools.guard.objects import call
from memsafe._tools.guard.values import (
    NONE,
    UNKNOWN,
    UNSET,
    Arguments,
    Cells,
    Const,
    Container,
    External,
    Function,
    Instance,
    Member,
    Value,
    either,
    last_name,
    makers_of,
    sequence,
    text_of,
)
from memsafe._tools.guard.world import World

_GROUPS = {"add_argument_group", "add_mutually_exclusive_group", "add_subparsers", "add_option_group"}
_COMMAND_GROUP = External("click.Group")
_SWITCHES = {"store_true": Const(False), "store_false": Const(True)}


def new_parser(maker: Value, arguments: Arguments) -> Instance:
    parents = arguments.get(None, "parents")
    parser = Instance(maker, held=list(arguments.positional))
    for parent in parents.elements() if isinstance(parents, Container) else []:
        parser.cells.update(parent.cells if isinstance(parent, Instance) else {})
    return parser


def call_parser_method(world: World, parser: Instance, name: str, arguments: Arguments) -> Value | None:
    """None if it is not a parser's method."""
    if name in _GROUPS:
        return parser
    if name == "add_parser":
        command = new_parser(parser.maker, arguments)
        world.write(parser.cells, ("command", command), command)
        return command
    if name in ("add_argument", "add_option"):
        _add(world, parser, arguments)
        return UNKNOWN
    if name == "set_defaults":
        for destination, default in arguments.keywords.items():
            world.write(parser.cells, destination, default)
        return UNKNOWN
    if name in ("parse_args", "parse_known_args", "parse_intermixed_args"):
        parsed = _parse(parser, arguments.get(0, "args"))
        gives_pair = name == "parse_known_args" or last_name(parser.maker) == "OptionParser"
        return sequence([parsed, UNKNOWN]) if gives_pair else parsed
    if name == "parse_args_into_dataclasses" and parser.held:
        kinds = parser.held[0]
        return sequence(call(world, each) for each in (kinds.elements() if isinstance(kinds, Container) else [kinds]))
    return None


def _add(world: World, parser: Instance, arguments: Arguments) -> None:
    flags = [text_of(flag) for flag in arguments.positional]
    destination = text_of(arguments.get(None, "dest")) or _destination(flags)
    is_optional = text_of(arguments.get(0)).startswith("-") or arguments.get(None, "nargs") == Const("?")
    absent = UNSET if is_optional and not arguments.is_open else UNKNOWN
    implied = parser.cells.get(destination) or _SWITCHES.get(text_of(arguments.get(None, "action")), absent)
    default = arguments.get(None, "default", implied)
    if text_of(default) and arguments.get(None, "type") == External("int"):
        default = fold(int, [default])
    world.write(parser.cells, destination, UNKNOWN if arguments.get(None, "required") == Const(True) else default)
    for flag in flags:
        world.write(parser.cells, ("flag", flag), Const(destination))


def _destination(flags: Sequence[str]) -> str:
    main_flag = min(flags, key=lambda flag: not flag.startswith("--"), default="")
    return main_flag.lstrip("-").replace("-", "_")


def _defaults(parser: Instance) -> Cells:
    """Any of its subcommands may be chosen, and their defaults replace its own."""
    entries = parser.cells.items()
    commands = [_defaults(value) for key, value in entries if key == ("command", value) and isinstance(value, Instance)]
    own: Cells = {key: value for key, value in entries if not isinstance(key, tuple)}
    return own | {key: either(each[key] for each in commands if key in each) for command in commands for key in command}


def _parse(parser: Instance, words: Value) -> Instance:
    """The defaults, but for what the script itself passes, as in `parse_args(["--workers", "2"])`."""
    parsed = Instance(External("argparse.Namespace"), _defaults(parser))
    texts = [text_of(word) for word in words.elements()] if isinstance(words, Container) else []
    for word, following in zip(texts, [*texts[1:], ""], strict=False):
        flag, _, attached = word.partition("=")
        if destination := parser.cells.get(("flag", flag)):
            parsed.cells[text_of(destination)] = fold(int, [Const(attached or following)])
    return parsed


def call_function(world: World, callee: Value, arguments: Arguments) -> Value | None:
    """None if the callee is not from absl, tyro, click or typer."""
    match callee:
        case External(name) if name.startswith("absl.flags.DEFINE_"):
            default = arguments.get(1, "default")
            default = UNSET if default == NONE else default
            world.write(world.settings, f"absl.flags.FLAGS.{text_of(arguments.get(0, 'name'))}", default)
            return Instance(callee, {"value": default})
        case External("tyro.cli"):
            return arguments.keywords.get("default") or call(world, arguments.get(0))
        case External("click.option"):
            return _decorator(partial(_with_option, world, arguments))
        case External("click.group"):
            return _decorator(lambda function: Instance(_COMMAND_GROUP, held=[function]))
        case External("typer.Typer"):
            return Instance(_COMMAND_GROUP)
        case External("typer.Option" | "typer.Argument"):
            default = arguments.get(0, "default")
            return UNKNOWN if default == Const(...) else default
        case Member(Instance(maker=maker) as group, "command") if maker == _COMMAND_GROUP:
            return _decorator(partial(_add_command, group))
        case Member(Instance(maker=maker) as group, "add_command") if maker == _COMMAND_GROUP:
            return _add_command(group, arguments.get(0))
        case Member(command, "main") if isinstance(command, Function) or _COMMAND_GROUP in makers_of(command):
            return call(world, command)
        case Instance(maker=maker) if maker == _COMMAND_GROUP:
            return call(world, either(each for each in callee.held if isinstance(each, Function)))
    return None


def _decorator(change: Callable[[Value], Value]) -> Function:
    return Function(lambda arguments: change(arguments.get(0)))


def _add_command(group: Instance, command: Value) -> Value:
    group.held.append(command)
    return command


def _with_option(world: World, option: Arguments, command: Value) -> Function:
    flags = [text_of(flag).partition("/")[0] for flag in option.positional]
    name = next(filter(str.isidentifier, flags), _destination(flags))
    is_supplied = option.is_open or any(truth(option.get(None, key, NONE)) for key in ("required", "prompt"))
    default = {name: option.get(None, "default", UNKNOWN if is_supplied else UNSET)}
    return Function(lambda given: call(world, command, Arguments(given.positional, default | given.keywords)))
