"""The guard checker: finds code that would start workers while a spawned worker imports the script.

It reads the script as that worker would run it, with stand-ins in place of values, and never runs any of it.

`findings` is the entry. Below it, `statements` and `expressions` walk the syntax tree, `objects` gives the stand-ins
of `values` their behaviour, and `world` holds the state of one reading. `library` stands in for code that is not read,
with `standard`, `processes`, `trainers` and `command_line`. `fix` adds the guard where `placement` says, from the
uses of globals that `names` finds.
"""

from memsafe._tools.guard.findings import Finding, check_main_guard

__all__ = ["Finding", "check_main_guard"]
