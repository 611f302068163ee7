"""argparse and optparse: a parser is an instance whose cells are its defaults."""

from memsafe._diagnose.guard.folding import fold
from memsafe._diagnose.guard.values import (
    UNKNOWN,
    Arguments,
    Const,
    Container,
    External,
    Instance,
    Value,
    last_name,
    sequence,
    text_of,
)
from memsafe._diagnose.guard.world import World

_GROUPS = {"add_argument_group", "add_mutually_exclusive_group", "add_subparsers", "add_parser", "add_option_group"}
_SWITCHES = {"store_true": Const(False), "store_false": Const(True)}


def new_parser(maker: Value, arguments: Arguments) -> Instance:
    parents = arguments.get(None, "parents")
    parser = Instance(maker)
    for parent in parents.elements() if isinstance(parents, Container) else []:
        parser.cells.update(parent.cells if isinstance(parent, Instance) else {})
    return parser


def call_parser_method(world: World, parser: Instance, name: str, arguments: Arguments) -> Value | None:
    """None if it is not a parser's method."""
    if name in _GROUPS:
        return parser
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
    return None


def _add(world: World, parser: Instance, arguments: Arguments) -> None:
    flags = [text_of(flag) for flag in arguments.positional]
    main_flag = min(flags, key=lambda flag: not flag.startswith("--"), default="")
    destination = text_of(arguments.get(None, "dest")) or main_flag.lstrip("-").replace("-", "_")
    implied = parser.cells.get(destination) or _SWITCHES.get(text_of(arguments.get(None, "action")), UNKNOWN)
    default = arguments.get(None, "default", implied)
    if text_of(default) and arguments.get(None, "type") == External("int"):
        default = fold(int, [default])
    world.write(parser.cells, destination, UNKNOWN if arguments.get(None, "required") == Const(True) else default)
    for flag in flags:
        world.write(parser.cells, ("flag", flag), Const(destination))


def _parse(parser: Instance, words: Value) -> Instance:
    """The defaults, but for what the script itself passes, as in `parse_args(["--workers", "2"])`."""
    defaults = {key: value for key, value in parser.cells.items() if not isinstance(key, tuple)}
    parsed = Instance(External("argparse.Namespace"), defaults)
    texts = [text_of(word) for word in words.elements()] if isinstance(words, Container) else []
    for word, following in zip(texts, [*texts[1:], ""], strict=False):
        flag, _, attached = word.partition("=")
        if destination := parser.cells.get(("flag", flag)):
            parsed.cells[text_of(destination)] = fold(int, [Const(attached or following)])
    return parsed
