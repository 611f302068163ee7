"""Judges the environment variables that size thread pools and steer torch's allocators."""

import difflib
import re
from collections.abc import Iterator

from memsafe._base.text import count
from memsafe._tools.doctor.facts import ALLOCATOR_VARIABLES, MPS_LIMIT, NO_CACHING, THREAD_VARIABLES, Facts, Finding

_OPTION = re.compile(r"(\w+):(\[[^\]]*\]|[\w.+-]+)")
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")
_SWITCH = (r"True|False", "True or False")
# The common options, with what torch accepts for each. It has more, and gains new ones.
_VALUES = {
    "expandable_segments": _SWITCH,
    "pinned_use_cuda_host_register": _SWITCH,
    "pinned_use_hip_host_register": _SWITCH,
    "pinned_use_background_threads": _SWITCH,
    "max_split_size_mb": (r"([2-9]\d|[1-9]\d{2,})[A-Za-z]*", "20 or more"),
    "garbage_collection_threshold": (r"0?\.\d*[1-9]\d*", "a number between 0 and 1"),
    "backend": (r"native|(cuda|hip)MallocAsync", "native or cudaMallocAsync"),
}
_TYPO_LIKENESS = 0.88


def threads(facts: Facts) -> Iterator[Finding]:
    cpus, ranks = facts.cpus_per_rank, facts.machine.local_ranks
    share = f"{f'each of the {ranks} ranks' if ranks > 1 else 'this process'} has {count(cpus, 'usable CPU')}"
    for name in THREAD_VARIABLES:
        value = facts.environment.get(name)
        if value is None:
            continue
        fix = f"Set {name} to {cpus} or less, and to 1 if workers do much work in NumPy."
        # OpenMP takes a list, with a count for each level of nesting.
        match = re.fullmatch(r"\s*\+?0*([1-9]\d{0,8})\s*(?:,.*)?", value, re.ASCII)
        if match is None:
            yield Finding("threads", f"{name} is {value!r}, which is not a positive number of threads.", fix)
        elif int(match[1]) > cpus:
            yield Finding("threads", f"{name} asks for {match[1]} threads, but {share}: they are oversubscribed.", fix)
    if "OMP_NUM_THREADS" not in facts.environment and facts.visible_cores > cpus:
        yield Finding(
            "threads",
            f"OMP_NUM_THREADS is not set, so torch and NumPy may start a thread for each of {facts.visible_cores} "
            f"cores, but {share}: they are oversubscribed.",
            f"Set OMP_NUM_THREADS={cpus}.",
        )


def allocator(facts: Facts) -> Iterator[Finding]:
    environment = facts.environment
    for message, fix in _allocator_configuration(facts):
        yield Finding("allocator", message, fix)
    if environment.get(NO_CACHING, "0") != "0":
        message = f"{NO_CACHING} is set, so every GPU tensor is a slow call to the driver."
        yield Finding("allocator", message, "Unset it, unless you are debugging.")
    if re.fullmatch(r"0*\.?0*", environment.get(MPS_LIMIT, "unset").strip()):
        message = f"{MPS_LIMIT} is 0, so Apple's GPU may take all memory and freeze the machine."
        yield Finding("allocator", message, "Unset it, and lower batch_size.")


def _allocator_configuration(facts: Facts) -> Iterator[tuple[str, str]]:
    names = [name for name in ALLOCATOR_VARIABLES if name in facts.environment]
    if not names:
        return
    name, *others = names
    for other in others:
        if facts.environment[other] != facts.environment[name]:
            yield (
                f"{other} is ignored, since {name} is set too.",
                "Put all options in one of them, and unset the other.",
            )
    for option in filter(None, _COMMA_OUTSIDE_BRACKETS.split("".join(facts.environment[name].split()))):
        if fault := _option_fault(option):
            yield f"{name} is malformed: {fault}.", "Write it as `max_split_size_mb:128,expandable_segments:True`."
        elif option == "expandable_segments:True" and facts.page_files:
            yield f"{name} has {option}, which Windows builds of torch ignore.", "Try max_split_size_mb:128 instead."
    if facts.machine.cuda_available is False and name != "PYTORCH_ALLOC_CONF":  # That one serves Intel's GPUs too.
        yield (
            f"{name} is set, but torch has no GPU here. It does nothing for a CPU allocation.",
            "Unset it. For a lack of main memory, raise the limit that binds, or use fewer workers.",
        )


def _option_fault(option: str) -> str | None:
    match = _OPTION.fullmatch(option)
    if match is None:
        return f"{option!r} is not of the form option:value"
    key, value = match.groups()
    if key in _VALUES:
        pattern, wanted = _VALUES[key]
        return None if re.fullmatch(pattern, value) else f"{key} must be {wanted}, not {value!r}"
    meant = difflib.get_close_matches(key.lower(), _VALUES, 1, _TYPO_LIKENESS)
    return f"there is no option {key!r}; {meant[0]} is probably meant" if meant else None
