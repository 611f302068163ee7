"""Chooses the root cause among the signs that were seen."""

import re
from collections.abc import Sequence
from dataclasses import replace

from memsafe._tools.explainer import advice, figures
from memsafe._tools.explainer.advice import Advice
from memsafe._tools.explainer.phrases import unwrapped
from memsafe._tools.explainer.scan import Sighting, quote
from memsafe._tools.explainer.signs import Rank

_REFUSED_BY_THE_SYSTEM = ("cpu_allocator", "numpy_memory", "fork_failed")
_LAST_FRAME_LENGTH, _SENTENCE_LENGTH = 300, 160
_REPLACED = re.compile("Anewonewillredo")
_PINNING = re.compile(r"pin_memory(?:\(|\.py)|inpinmemorythread|HostAllocator")
_FRAME = re.compile(r",line\d+,in")
_STARTS_A_PROCESS = re.compile(r"fork|popen|spawn|process|start\(|system\(", re.IGNORECASE)
# Windows' words, and it has no fork; or the name of a file.
_NOT_FROM_A_FORK = re.compile(r"Notenoughspace|allocatememory:['\"\\]")
# Tables of a fixed size, which no amount of memory or descriptors enlarges.
_FIXED_TABLE = re.compile(r"instaticTLSblock|inotifyinstancelimit")
# torch.save, torch.load and deepcopy pickle with no worker in sight.
_PICKLES_FOR_ITSELF = re.compile(r"serialization\.py|indeepcopy")
# What TLS, MySQL and LMDB say when several processes use one connection.
_GARBLED = re.compile(r"bad_?record_?mac|Commandsoutofsync|Packetsequencenumberwrong|MDB_BAD_RSLOT", re.IGNORECASE)
_EXCEPTION_LINE = re.compile(r"^(?:\w+\.)*(\w*(?:Error|Exception))(?::.*)?$", re.MULTILINE)
# What a process sees when its peer has gone.
_BROKEN_CONNECTION = re.compile(r"EOFError|BrokenPipe|Connection|\[Errno 2\] No such file or directory\s*$")


def decide(sightings: Sequence[Sighting]) -> tuple[Advice, Sighting | None]:
    if not sightings:
        return advice.NOTHING_FOUND, None
    # The words before "A new one will redo its batches" say more than it does.
    root = _root([each for each in sightings if not _ends_a_report(each, sightings)])
    found = _in_context(root)
    if found != advice.WORKER_REPLACED and _REPLACED.search(unwrapped(root.after[:_SENTENCE_LENGTH])):
        found = replace(found, cause=f"{found.cause} {advice.WORKER_REPLACED.cause}")
    return found, root


def _ends_a_report(sighting: Sighting, sightings: Sequence[Sighting]) -> bool:
    return sighting.sign.advice is advice.WORKER_REPLACED and any(
        0 < sighting.position - other.position < _SENTENCE_LENGTH for other in sightings
    )


def _root(sightings: Sequence[Sighting]) -> Sighting:
    rank = max(sighting.rank for sighting in sightings)
    rivals = [sighting for sighting in sightings if sighting.rank == rank]
    # The first failure brings on the others. A mention was survived, unless nothing came after it.
    choose = max if rank == Rank.MENTION else min
    kind = _in_context(choose(rivals, key=lambda sighting: sighting.position)).kind
    kinds = [_in_context(sighting).kind for sighting in rivals]
    if kind in _REFUSED_BY_THE_SYSTEM and "windows_commit" in kinds:
        kind = "windows_commit"  # Processes meet that limit together, and only some of them name it.
    alike = [sighting for sighting, its_kind in zip(rivals, kinds, strict=True) if its_kind == kind]
    sized = [sighting for sighting in alike if sighting.size_bytes is not None]
    return choose(sized or alike, key=lambda sighting: sighting.position)


def _in_context(sighting: Sighting) -> Advice:
    """The same words mean different things, depending on the call that failed."""
    given = sighting.sign.advice
    frames = unwrapped(sighting.before.rpartition("Traceback")[2])
    last_frame, message = frames[-_LAST_FRAME_LENGTH:], unwrapped(sighting.after[:_LAST_FRAME_LENGTH])
    match given:
        case advice.HOST_ALLOCATION | advice.OPEN_FILES if _FIXED_TABLE.search(message):
            return advice.OTHER_ERROR
        case advice.HOST_ALLOCATION | advice.GPU_RUNTIME if "notpinning:thedriverrefused" in last_frame[-60:]:
            return advice.PINNING
        case advice.HOST_ALLOCATION if _is_about_a_gpu(sighting, message):
            return advice.GPU_RUNTIME
        case advice.GPU_ALLOCATOR:
            return figures.with_gpu_figures(given, sighting.size_bytes, sighting.after)
        case advice.GPU_RUNTIME if _PINNING.search(frames + message):
            return advice.PINNING
        case advice.MAPPED_FILE if re.search(r"</torch_|<filenamenotspecified>|triedtommap0GB", message):
            return advice.MANY_MAPPINGS
        case advice.FORK_WITHOUT_MEMORY if "mmap" in last_frame and "fork" not in last_frame:
            return advice.MAPPED_FILE
        case advice.FORK_WITHOUT_MEMORY if _is_no_fork(last_frame, message):
            return advice.HOST_ALLOCATION
        case advice.UNPICKLABLE | advice.NOT_IMPORTABLE if _PICKLES_FOR_ITSELF.search(frames):
            return given if "multiproc" in frames else advice.OTHER_ERROR
        case advice.DATASET_ERROR if _GARBLED.search(unwrapped(sighting.after)):
            return advice.SHARED_CONNECTION
        case advice.FORK_UNSAFE if sighting.rank == Rank.MENTION:
            return advice.FORK_WARNING
        case advice.WORKER_STOPPED if earlier := _earlier_error(sighting):
            return replace(
                advice.OTHER_ERROR, cause=f"{advice.OTHER_ERROR.cause} The worker was stopped after this: {earlier}"
            )
        case advice.WORKER_EXITED if earlier := _earlier_error(sighting):
            cause = f"A worker ended. The reason is probably the error before that: {earlier}"
            return replace(given, cause=cause, fixes=("Fix that error.", *given.fixes), causes=())
    return given


def _is_about_a_gpu(sighting: Sighting, message: str) -> bool:
    if sighting.rank == Rank.CAUSE:
        return message.startswith(
            ("std::bad_alloc:out_of_memory", "std::bad_alloc:temporary_buffer")
        )  # RAPIDS, Thrust.
    return bool(re.search(r"\b(?:CUDA|GPU)\b", sighting.evidence))


def _is_no_fork(last_frame: str, message: str) -> bool:
    """Without a traceback, a fork is the most likely call to have failed."""
    is_other_call = _FRAME.search(last_frame) and not _STARTS_A_PROCESS.search(last_frame)
    return bool(is_other_call or "MemoryError:" in last_frame[-20:] or _NOT_FROM_A_FORK.search(message))


def _earlier_error(sighting: Sighting) -> str | None:
    lines = (match[0] for match in _EXCEPTION_LINE.finditer(sighting.before.rpartition("\n")[0]))
    return next((quote(line) for line in reversed(list(lines)) if not _BROKEN_CONNECTION.search(line)), None)
